"""Metrics, the log of calls, and trace context."""

import json

import pytest
from api import Code, fails, join, user
from credentials import ALICE, BOB, TOKENS, connect, scrape, write
from programs import TINY_CHAT, wait_for

TRACE, SPAN = "0123456789abcdef0123456789abcdef", "00000000000000a7"
FLAGS = ["--metrics=127.0.0.1:0", "--log-format=json"]
MODEL = 'tiny "chat"'


@pytest.fixture(scope="module")
def pair(module_programs):
    worker = module_programs.worker(TINY_CHAT, "--model-name", MODEL, "--quantization=int4", *FLAGS)
    tokens = write(module_programs.folder / "tokens", TOKENS)
    gateway = module_programs.gateway([worker], "--tokens-file", tokens, *FLAGS, wait=False)
    wait_for(lambda: scrape(gateway)("parley_gateway_replica_state", state="ready"), "the worker")
    return {"gateway": gateway, "worker": worker}


def logged(server, request_id):
    def find():
        lines = [line for line in server.log().split("\n")[:-1] if line.startswith("{")]
        return next((e for e in map(json.loads, lines) if e.get("request_id") == request_id), None)

    return wait_for(find, f"the line of {request_id}")


def test_metrics_add_up_to_what_the_client_saw(pair):
    alice = connect(pair["gateway"], ALICE)
    request = {"prompt": "One two three. " * 30, "max_new_tokens": 9, "ignore_eos": True}
    before = {name: scrape(server) for name, server in pair.items()}
    pieces = list(alice.GenerateStream(**request))
    replies = [join(pieces), alice.Generate(**request)]
    fails(Code.NOT_FOUND, lambda: alice.GetSession(session_id="none"))
    assert replies[1].usage.cached_tokens > 0

    for name, server in pair.items():
        now = scrape(server)

        def rise(metric, name=name, now=now, **labels):
            metric = f"parley_{name}_{metric}"
            return now(metric, **labels) - (before[name](metric, **labels) or 0)

        for count in ("prompt_tokens", "cached_tokens", "generated_tokens"):
            assert rise(f"{count}_total") == sum(getattr(r.usage, count) for r in replies)
        assert rise("calls_total", code="OK") == 2
        assert rise("calls_total", method="GetSession", code="NOT_FOUND") == 1
        assert rise("call_seconds_count", method="GenerateStream") == 1
        # A gateway cannot see the tokens of a unary reply come.
        assert rise("first_token_seconds_count") == {"gateway": 1, "worker": 2}[name]
        gaps = {"gateway": 9 - len(pieces[0].token_ids), "worker": 16}
        assert rise("inter_token_seconds_count") == gaps[name]
        assert now(f"parley_{name}_model_info", quantization="int4", model='tiny \\"chat\\"') == 1
        assert now(f"parley_{name}_kv_capacity_tokens") == 16384
        wait_for(lambda s=server, n=name: scrape(s)(f"parley_{n}_steps_total"), "steps")
        wait_for(lambda s=server: scrape(s)("vllm:num_requests_waiting") == 0, "an empty queue")
        assert 0 <= now("vllm:kv_cache_usage_perc") < 1
    assert scrape(pair["gateway"])("parley_gateway_generated_tokens_total", tenant="alice") == 18
    wait_for(lambda: scrape(pair["worker"])("parley_worker_kv_tokens", tier="device"), "idle KV")


def test_a_call_has_a_line_on_both_servers_with_its_trace(pair):
    bob = connect(pair["gateway"], BOB, traceparent=f"00-{TRACE}-{SPAN}-01", x_request_id="edge-7")
    session_id = bob.CreateSession().session_id
    request_id = 'a "quoted" é'
    bob.Generate(session_id=session_id, request_id=request_id, prompt="Hi", max_new_tokens=1)
    for server in pair.values():
        line = logged(server, request_id)
        wanted = {"method": "Generate", "code": "OK", "tenant": "bob", "session_id": session_id}
        wanted |= {"trace_id": TRACE, "span_id": SPAN, "model": MODEL, "generated_tokens": 1}
        assert wanted.items() <= line.items()
    line = logged(pair["gateway"], request_id)
    assert (line["replica"], line["x_request_id"]) == (pair["worker"].address, "edge-7")


def test_the_log_is_json_and_has_no_prompt_or_token(pair):
    bob = connect(pair["gateway"], BOB, traceparent="00-PRIVATE-01")
    bob.Generate(messages=user("PRIVATE"), stop=["PRIVATE"], max_new_tokens=2)
    wrong = {"messages": [{"role": "PRIVATE", "content": "PRIVATE"}], "request_id": "wrong"}
    fails(Code.INVALID_ARGUMENT, lambda: bob.Generate(**wrong), "PRIVATE")
    fails(
        Code.UNAUTHENTICATED, lambda: connect(pair["gateway"], "PRIVATE").Generate(request_id="x")
    )
    assert logged(pair["gateway"], "x")["peer"].startswith("ipv")
    for server in pair.values():
        assert logged(server, "wrong")["code"] == "INVALID_ARGUMENT"
        assert "PRIVATE" not in server.log() and BOB not in server.log()
        for line in server.log().splitlines():
            if not line.startswith(("listening ", "http ")):  # These are standard output.
                assert {"time", "level", "message"} <= json.loads(line).keys()


def test_grpcs_own_lines_are_json_too(programs, fake):
    gateway = programs.gateway([fake()], *FLAGS, env={"GRPC_VERBOSITY": "debug"})
    assert gateway.stop() == 0
    lines = [line for line in gateway.log().splitlines() if "gRPC: " in line]
    assert lines and all(json.loads(line)["message"].startswith("gRPC: ") for line in lines)


def test_a_failover_is_counted_and_keeps_the_tenant_and_the_trace(programs, fake, tmp_path):
    workers = [fake(), fake()]
    tokens = write(tmp_path / "tokens", TOKENS)
    gateway = programs.gateway(workers, "--tokens-file", tokens, *FLAGS, wait=False)
    wait_for(lambda: scrape(gateway)("parley_gateway_replica_state", state="ready") == 2, "both")
    headers = []

    def first_dies(worker, context):
        headers.append(dict(context.invocation_metadata()))
        if len(headers) == 1:
            worker.die(context)

    for worker in workers:
        worker.on_call = lambda name, request, context, w=worker: first_dies(w, context)
    trace = {"traceparent": f"00-{TRACE}-{SPAN}-01", "tracestate": "ours=1"}
    connect(gateway, ALICE, **trace).Generate(request_id="moved", max_new_tokens=2)
    assert len(headers) == 2
    for sent in headers:
        assert (trace | {"parley-tenant": "alice"}).items() <= sent.items()
        assert "authorization" not in sent
    assert scrape(gateway)("parley_gateway_failovers_total") == 1
    assert logged(gateway, "moved")["failovers"] == 1
