"""The real gateway in front of fake workers."""

import os
import signal
import time
from collections import Counter
from pathlib import Path

import grpc
import pytest
from api import NOT_SERVING, SERVING, Code, fails, join, pb, user
from fake_worker import decline, hold
from programs import wait_for

MIB = 1 << 20


def served_by(gateway, **fields):
    return gateway.Generate(**fields).fingerprint


def home_of(gateway, workers, session_id):
    address = served_by(gateway, session_id=session_id)
    return next(worker for worker in workers if worker.address == address)


def states(gateway):
    return {replica.address: replica.state for replica in gateway.replicas()}


def wait_for_state(gateway, worker, state):
    wait_for(lambda: states(gateway).get(worker.address) == state, f"state {state}")


def die_at(worker, *tokens):
    worker.on_token = lambda token, context: worker.die(context) if token in tokens else None


def declining(code, message="declined"):
    return lambda name, request, context: decline(context, code, message)


# Routing


def test_gateways_agree_on_a_sessions_replica_and_a_fork_shares_it(programs, fake):
    workers = [fake() for _ in range(3)]
    one, other = programs.gateway(workers), programs.gateway(workers[::-1])
    homes = [served_by(one, session_id=f"s{i}") for i in range(60)]
    assert homes == [served_by(other, session_id=f"s{i}") for i in range(60)]
    assert homes == [served_by(one, session_id=f"s{i}~fork") for i in range(60)]
    assert len(set(homes)) == 3


def test_ids_are_fixed_before_dispatch(programs, fake):
    worker = fake()
    gateway = programs.gateway([worker])
    ids = {gateway.CreateSession().session_id for _ in range(2)}
    assert len(ids) == 2 and "" not in ids
    gateway.Generate(request_id="mine")
    gateway.Generate()
    list(gateway.GenerateStream())
    gateway.AppendMessages(session_id="s")
    gateway.ForkSession(session_id="s")
    request_ids = [request.request_id for _, request in worker.calls]
    assert "mine" in request_ids and "" not in request_ids and len(set(request_ids)) == 7


def test_a_session_spills_when_its_replica_refuses_or_has_no_slot(programs, fake):
    workers = [fake(), fake()]
    gateway = programs.gateway(workers)
    home = home_of(gateway, workers, "s")
    (other,) = set(workers) - {home}

    home.report.load.running_requests = 8
    gateway.GetStatus()
    assert home_of(gateway, workers, "s") is other
    home.report.load.running_requests = 7
    gateway.GetStatus()
    assert home_of(gateway, workers, "s") is home

    home.on_call = declining(Code.RESOURCE_EXHAUSTED, "the queue is full")
    assert home_of(gateway, workers, "s") is other
    other.on_call = home.on_call
    fails(Code.RESOURCE_EXHAUSTED, lambda: gateway.Generate(session_id="s"), "the queue is full")


def test_prompts_with_one_start_stay_together_until_load_is_uneven(programs, fake):
    workers = [fake() for _ in range(3)]
    gateway = programs.gateway(workers)
    document = "A long document. " * 100
    assert len({served_by(gateway, prompt=f"{document} {i}?") for i in range(10)}) == 1
    assert len({served_by(gateway, prompt=f"{i} {document}") for i in range(30)}) > 1
    opening = user("Tell me a story. " * 20)
    assert len({served_by(gateway, messages=opening + user("On.") * i) for i in range(10)}) == 1

    for worker in workers:
        worker.on_token = lambda token, context: hold(context)
    streams = [gateway.GenerateStream(prompt=document, max_new_tokens=1) for _ in range(15)]
    wait_for(lambda: sum(len(w.requests("GenerateStream")) for w in workers) == 15, "the streams")
    loads = [len(worker.requests("GenerateStream")) for worker in workers]
    assert max(loads) - min(loads) <= 4
    for stream in streams:
        stream.cancel()


def test_several_models(programs, fake):
    red, blue = fake(model="red"), fake(model="blue")
    for worker in (red, blue):
        worker.on_call = lambda name, request, context: (
            pb.Session(model=request.session_id.split("-")[0]) if name == "GetSession" else None
        )
    gateway = programs.gateway([red, blue])
    assert served_by(gateway, model="blue") == blue.address
    fails(Code.INVALID_ARGUMENT, gateway.Generate, "model", "blue, red")
    fails(Code.NOT_FOUND, lambda: gateway.Tokenize(model="green"), "green", "blue, red")
    for i in range(8):
        assert served_by(gateway, session_id=f"red-{i}") == red.address
        assert join(gateway.GenerateStream(session_id=f"blue-{i}")).fingerprint == blue.address

    blue.stop()
    wait_for_state(gateway, blue, pb.REPLICA_STATE_UNREACHABLE)
    fails(Code.UNAVAILABLE, lambda: gateway.Generate(session_id="blue-0"), "unreachable")
    gateway.DeleteSession(session_id="blue-0")
    assert red.requests("DeleteSession")


def test_readiness_follows_the_replicas_health(programs, fake):
    worker = fake()
    worker.stop()
    gateway = programs.gateway([worker], wait=False)
    assert (gateway.health(""), gateway.health()) == (SERVING, NOT_SERVING)
    fails(Code.UNAVAILABLE, lambda: gateway.Generate(model="m"), "no replica")
    worker.start()
    gateway.wait_ready()
    worker.serving = False
    wait_for(lambda: gateway.health() == NOT_SERVING, "readiness to drop")
    fails(Code.UNAVAILABLE, gateway.Generate, "1 draining")
    assert not worker.calls


def test_replicas_added_to_a_name_get_traffic(programs, fake, tmp_path):
    library = next(Path("/usr/lib").glob("*/libnss_wrapper.so"), None)
    if library is None:
        pytest.skip("nss_wrapper, which stands in for DNS, is not installed")
    first = fake()
    port = first.address.rpartition(":")[2]
    workers = [first, fake(listen=f"127.0.0.2:{port}"), fake(listen=f"127.0.0.3:{port}")]
    hosts = tmp_path / "hosts"

    def publish(*numbers):
        new = tmp_path / "new"
        new.write_text("".join(f"127.0.0.{n} replicas.test\n" for n in numbers))
        os.utime(new, (0, sum(numbers)))  # nss_wrapper looks at whole seconds.
        new.replace(hosts)

    publish(1, 2)
    gateway = programs.gateway(
        [],
        f"--replica-dns=replicas.test:{port}",
        "--dns-refresh=100ms",
        env={"LD_PRELOAD": str(library), "NSS_WRAPPER_HOSTS": str(hosts)},
    ).wait_ready(2)
    released = []
    for worker in workers:
        worker.on_token = lambda token, context: hold(context, lambda: token == 0 or released)
    stream = gateway.GenerateStream(max_new_tokens=3)
    pieces = [next(stream)]
    before = [served_by(gateway, session_id=f"s{i}") for i in range(60)]

    publish(1, 2, 3)
    gateway.wait_ready(3)
    after = [served_by(gateway, session_id=f"s{i}") for i in range(60)]
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {
        workers[2].address
    }

    publish(3)
    wait_for(lambda: len(gateway.replicas()) == 1, "two replicas to go")
    released.append(True)
    assert join([*pieces, *stream]).token_ids == [0, 1, 2]
    assert sum(len(worker.requests("GenerateStream")) for worker in workers) == 1


# Stores


def test_a_replica_on_another_store_gets_nothing(programs, fake):
    workers, stray = [fake(store="store-z"), fake(store="store-z")], fake(store="store-a")
    gateway = programs.gateway([stray, *workers], wait=False).wait_ready(2)
    (excluded,) = [r for r in gateway.replicas() if r.state == pb.REPLICA_STATE_EXCLUDED]
    assert excluded.address == stray.address and "--store" in excluded.detail
    for i in range(20):
        gateway.Generate(session_id=f"s{i}")
    for worker in workers:
        worker.stop()
        wait_for_state(gateway, worker, pb.REPLICA_STATE_UNREACHABLE)
    fails(Code.UNAVAILABLE, lambda: gateway.GetSession(session_id="s0"), "another session store")
    assert not stray.calls


def test_the_gateway_follows_when_every_replica_moves_to_a_new_store(programs, fake):
    worker = fake()
    gateway = programs.gateway([worker])
    worker.report.store_id = "store-b"
    assert states(gateway) == {worker.address: pb.REPLICA_STATE_READY}
    assert served_by(gateway, session_id="s") == worker.address


def test_a_replica_with_no_store_serves_only_requests_with_no_session(programs, fake):
    worker = fake(store="")
    gateway = programs.gateway([worker])
    assert served_by(gateway, prompt="Hello") == worker.address
    fails(Code.UNAVAILABLE, gateway.CreateSession, "session store")


def test_a_store_outage_is_not_taken_for_deaths(programs, fake):
    workers = [fake() for _ in range(4)]
    for worker in workers:
        worker.on_call = declining(Code.UNAVAILABLE, "the store is down")
    gateway = programs.gateway(workers)
    fails(Code.UNAVAILABLE, lambda: gateway.Generate(session_id="s"), "the store is down")


def test_stop_turn_finds_the_replica_that_runs_the_turn(programs, fake):
    workers = [fake() for _ in range(3)]
    gateway = programs.gateway(workers)
    home = home_of(gateway, workers, "s")
    running = next(worker for worker in workers if worker is not home)
    for worker in set(workers) - {running}:
        worker.on_call = declining(Code.NOT_FOUND, "no such turn")
    running.serving = False
    wait_for_state(gateway, running, pb.REPLICA_STATE_DRAINING)
    assert gateway.StopTurn(session_id="s", request_id="r").session_id == "s"
    running.on_call = home.on_call
    fails(Code.NOT_FOUND, lambda: gateway.StopTurn(session_id="s", request_id="r"), "no such turn")


# Failover


def test_a_stream_resumes_twice_without_a_repeat_or_a_gap(programs, fake):
    workers = [fake() for _ in range(3)]
    deaths = [3, 7]

    def dying(worker):
        def on_token(token, context):
            if deaths and token == deaths[0]:
                deaths.pop(0)
                worker.die(context)

        return on_token

    for worker in workers:
        worker.on_token = dying(worker)
    reply = join(programs.gateway(workers).GenerateStream(prompt="Hi", max_new_tokens=10))
    assert reply.token_ids == list(range(10)) and reply.text == "0 1 2 3 4 5 6 7 8 9 "

    requests = [request for worker in workers for request in worker.requests("GenerateStream")]
    first, second, third = sorted(requests, key=lambda request: len(request.resume.token_ids))
    assert second.resume == pb.Resume(
        token_ids=[0, 1, 2], logprobs=[0, -1, -2], model_fingerprint="w"
    )
    assert third.resume.token_ids == list(range(7))
    third.ClearField("resume")
    assert third == first


@pytest.mark.parametrize("streams", [True, False])
def test_a_request_that_kills_workers_stops_at_three(programs, fake, streams):
    workers = [fake() for _ in range(5)]
    for worker in workers:
        die_at(worker, 1)
    gateway = programs.gateway(workers)
    call = (lambda **f: list(gateway.GenerateStream(**f))) if streams else gateway.Generate
    fails(Code.INTERNAL, lambda: call(max_new_tokens=2), "3 workers died")
    assert sum(len(worker.calls) for worker in workers) == 3
    assert Counter(states(gateway).values())[pb.REPLICA_STATE_READY] == 2


def test_replicas_that_drain_under_a_request_do_not_make_it_internal(programs, fake):
    workers = [fake() for _ in range(3)]
    gateway = programs.gateway(workers)

    def draining(worker):
        def on_token(token, context):
            worker.serving = False
            wait_for_state(gateway, worker, pb.REPLICA_STATE_DRAINING)
            worker.die(context)

        return on_token

    for worker in workers:
        worker.on_token = draining(worker)
    fails(Code.UNAVAILABLE, lambda: gateway.Generate(max_new_tokens=1), "3 replicas")


def test_replicas_that_report_their_crash_count_as_dead(programs, fake):
    workers = [fake() for _ in range(4)]
    gateway = programs.gateway(workers)

    def crashing(worker):
        def on_token(token, context):
            worker.serving = False
            wait_for_state(gateway, worker, pb.REPLICA_STATE_DRAINING)
            context.set_trailing_metadata([("parley-answered", "1"), ("parley-crashed", "1")])
            context.abort(Code.UNAVAILABLE, "the replica has failed")

        return on_token

    for worker in workers:
        worker.on_token = crashing(worker)
    fails(Code.INTERNAL, lambda: gateway.Generate(max_new_tokens=1), "3 workers died")


def test_a_replica_that_has_failed_is_named_as_such(programs, fake):
    worker = fake()
    gateway = programs.gateway([worker])
    worker.report.state = pb.REPLICA_STATE_EXCLUDED
    wait_for_state(gateway, worker, pb.REPLICA_STATE_EXCLUDED)
    fails(Code.UNAVAILABLE, lambda: gateway.Generate(max_new_tokens=1), "1 failed")


def test_a_stream_waits_for_the_only_replica_to_come_back(programs, fake):
    worker = fake()
    die_at(worker, 2)
    gateway = programs.gateway([worker])
    stream = gateway.GenerateStream(max_new_tokens=4)
    pieces = [next(stream), next(stream)]
    wait_for_state(gateway, worker, pb.REPLICA_STATE_UNREACHABLE)
    die_at(worker)
    worker.stop()
    worker.start()
    assert join([*pieces, *stream]).token_ids == [0, 1, 2, 3]


def test_a_stream_never_resumes_on_other_weights(programs, fake):
    workers = [fake(weights="old"), fake(weights="new")]
    for worker in workers:
        die_at(worker, 2)
    gateway = programs.gateway(workers, "--failover-timeout=200ms")
    fails(Code.UNAVAILABLE, lambda: list(gateway.GenerateStream(max_new_tokens=4)), "other weights")
    assert sum(len(worker.calls) for worker in workers) == 1


def test_a_delete_whose_answer_was_lost_succeeds(programs, fake):
    workers = [fake(), fake()]
    gateway = programs.gateway(workers)
    home = home_of(gateway, workers, "s")
    for worker in workers:
        worker.on_call = declining(Code.NOT_FOUND)
    fails(Code.NOT_FOUND, lambda: gateway.DeleteSession(session_id="s"))
    home.on_call = lambda name, request, context: home.die(context)
    gateway.DeleteSession(session_id="s")


@pytest.mark.parametrize("code", [Code.INVALID_ARGUMENT, Code.ABORTED, Code.INTERNAL])
def test_a_workers_refusal_is_passed_on_and_not_retried(programs, fake, code):
    workers = [fake(), fake()]
    for worker in workers:
        worker.on_call = declining(code, "top_p is 7 — not allowed")
    fails(code, programs.gateway(workers).Generate, "top_p is 7 — not allowed")
    assert sum(len(worker.calls) for worker in workers) == 1


# Transport


def test_deadlines_and_cancels_reach_the_worker(programs, fake):
    worker = fake()
    remaining = []
    worker.on_call = lambda name, request, context: remaining.append(context.time_remaining())
    worker.on_token = lambda token, context: hold(context, lambda: token == 0)
    gateway = programs.gateway([worker])
    fails(Code.DEADLINE_EXCEEDED, lambda: gateway.Generate(max_new_tokens=2, timeout=0.5))
    assert remaining[0] < 0.6
    for _ in range(20):
        stream = gateway.GenerateStream(max_new_tokens=2)
        next(stream)
        stream.cancel()
    wait_for(lambda: worker.ended == 21, "the worker's calls to end")
    assert len(worker.calls) == 21
    assert gateway.stop() == 0 and "cutting off" not in gateway.log()


def test_a_slow_reader_holds_up_only_its_own_stream(programs, fake):
    worker = fake()
    worker.text_of = lambda token: "x" * 100_000
    gateway = programs.gateway([worker])
    stalled = gateway.GenerateStream(max_new_tokens=2000)
    pieces = [next(stalled)]

    def settled():
        before = worker.sent
        time.sleep(0.3)
        return worker.sent == before

    wait_for(settled, "the stream to stall")
    assert worker.sent < 400  # The test's own client buffers most of these.
    assert len(join(gateway.GenerateStream(max_new_tokens=50)).token_ids) == 50
    tokens = [token for piece in [*pieces, *stalled] for token in piece.token_ids]
    assert tokens == list(range(2000))


def test_a_long_silence_keeps_its_connection(programs, fake):
    worker = fake()
    worker.on_token = lambda token, context: time.sleep(2.5)
    gateway = programs.gateway([worker], "--keepalive=500ms")
    assert join(gateway.GenerateStream(max_new_tokens=1)).token_ids == [0]
    gateway.Generate()
    assert len(worker.calls) == 2 and len(worker.peers) == 1


def test_a_client_that_pings_often_is_not_sent_away(programs, fake):
    worker = fake()
    worker.on_token = lambda token, context: time.sleep(1.5)
    gateway = programs.gateway([worker])
    options = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(
        gateway.address, [*options, ("grpc.enable_http_proxy", 0)]
    ) as channel:
        call = channel.unary_unary("/parley.v1.Inference/Generate")
        reply = call(pb.GenerateRequest(max_new_tokens=1).SerializeToString(), timeout=60)
    assert pb.GenerateResponse.FromString(reply).token_ids == [0]


def test_message_limits_hold_both_ways(programs, fake):
    worker = fake()
    gateway = programs.gateway([worker], "--max-message-mib=8")
    worker.text_of = lambda token: "x" * (9 * MIB)
    fails(Code.RESOURCE_EXHAUSTED, lambda: gateway.Generate(max_new_tokens=1))
    fails(Code.RESOURCE_EXHAUSTED, lambda: list(gateway.GenerateStream(max_new_tokens=1)))
    fails(Code.RESOURCE_EXHAUSTED, lambda: gateway.Generate(prompt="x" * (9 * MIB)))
    assert len(worker.calls) == 2
    worker.text_of = lambda token: "x" * (5 * MIB)
    assert len(gateway.Generate(prompt="y" * (5 * MIB), max_new_tokens=1).text) == 5 * MIB
    assert len(worker.calls[-1][1].prompt) == 5 * MIB


def test_sigterm_lets_short_streams_finish_and_cuts_the_rest(programs, fake):
    worker = fake()
    released = []
    worker.text_of = lambda token: "x" * 50_000
    worker.on_token = lambda token, context: hold(
        context, lambda: token == 0 or released and token != 3
    )
    gateway = programs.gateway([worker], "--drain-timeout=2s")
    short, long = (gateway.GenerateStream(max_new_tokens=n) for n in (3, 5))
    unread = gateway.GenerateStream(max_new_tokens=10_000, resume={"token_ids": [0] * 4})
    pieces = [next(short)]
    wait_for(lambda: len(worker.calls) == 3, "the streams")

    gateway.signal(signal.SIGTERM)
    wait_for(lambda: gateway.health() == NOT_SERVING, "readiness to drop")
    assert gateway.health("") == SERVING
    fails(Code.UNAVAILABLE, gateway.Generate, "shutting down")
    released.append(True)
    assert join([*pieces, *short]).token_ids == [0, 1, 2]
    assert gateway.process.wait(30) == 0
    for stream in (long, unread):
        fails(Code.UNAVAILABLE, lambda stream=stream: list(stream))


def test_calls_that_meet_a_shutdown_get_a_status_that_clients_retry(programs, fake):
    worker = fake()
    codes = set()
    for _ in range(8):
        gateway = programs.gateway([worker])
        gateway.signal(signal.SIGTERM)
        while gateway.process.poll() is None:
            calls = [gateway.rpc["Tokenize"].future(pb.TokenizeRequest(), 60) for _ in range(8)]
            codes |= {call.code() for call in calls}
    assert codes - {Code.OK} == {Code.UNAVAILABLE}


def test_a_proxy_in_the_environment_is_not_used_for_replicas(programs, fake):
    worker, not_a_proxy = fake(), fake()
    proxy = {"grpc_proxy": f"http://{not_a_proxy.address}", "no_proxy": "", "no_grpc_proxy": ""}
    gateway = programs.gateway([worker], env=proxy)
    assert programs.run("status", "--server", gateway.address, env=proxy).returncode == 0


def test_reflection_describes_every_service_that_it_lists(programs, fake):
    reflection = pytest.importorskip("grpc_reflection.v1alpha.proto_reflection_descriptor_database")
    database = reflection.ProtoReflectionDescriptorDatabase(programs.gateway([fake()]).channel)
    assert {"parley.v1.Inference", "grpc.health.v1.Health"} <= set(database.get_services())
    for service in database.get_services():
        assert database.FindFileContainingSymbol(service).service


def test_a_port_in_use_is_refused(programs, fake):
    worker = fake()
    taken = programs.gateway([worker]).address
    result = programs.run(
        f"--replica={worker.address}", f"--listen={taken}", program="parley-gateway"
    )
    assert result.returncode == 1 and f"cannot listen on {taken}" in result.stderr
