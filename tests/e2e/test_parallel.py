"""Replicas of several ranks, as real processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
from statistics import fmean

import pytest
from api import NOT_SERVING, ROOT, SERVING, Code, fails, join, pb, user
from programs import BIN, DEVICE, TINY_CHAT, running, wait_for
from test_adapters import TUNED, TUNED_REPLY
from test_failover import LONG_TURN, begin_session
from test_kv_cache import GREEDY, POOL, blocks, fill_the_pool, load, start_session, turn

FORMATS = ROOT / "tests/fixtures/formats"
SECRET = "what only these ranks know"


def ranks(size):
    return [f"--tensor-parallel={size}", "--threads=1", f"--ranks-share-gpu={DEVICE == 'cuda'}"]


def pids(server):
    return [rank.pid for rank in server.replicas()[0].ranks]


@pytest.fixture
def eight_heads(tmp_path):
    """The tiny model's tensors as eight narrow heads on four KV heads, which talk nonsense."""
    folder = shutil.copytree(TINY_CHAT, tmp_path / "eight heads")
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 16}
    (folder / "config.json").write_text(json.dumps(config))
    return [folder, "--skip-quality-check"]


@pytest.fixture
def apart(programs, tmp_path):
    """Starts a worker of rank 1 or more, for a rank 0 that is given `apart.flags` too."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    secret = tmp_path / "rank secret"
    secret.write_bytes(f"\ufeff{SECRET}\r\n".encode())
    started = []

    def start(*flags, env=None):
        command = [BIN / "parley-worker", *start.flags, *map(str, flags)]
        environment = programs.environment(env)
        started.append(subprocess.Popen(command, stderr=subprocess.PIPE, env=environment))
        return started[-1]

    start.flags = [f"--leader=127.0.0.1:{port}", f"--rank-secret-file={secret}"]
    yield start
    for process in started:
        process.kill()
        print(process.communicate()[1].decode())


def test_serve_holds_a_conversation_on_two_ranks_as_on_one(programs):
    def converse(server):
        session_id = server.CreateSession().session_id
        said = {"max_new_tokens": 8, **GREEDY}
        server.Generate(session_id=session_id, messages=user("Hello there, " * 20), **said)
        fork = server.ForkSession(session_id=session_id).session_id
        replies = [
            server.Generate(session_id=i, messages=user("Go on."), **said)
            for i in (session_id, fork)
        ]
        assert replies[0].logprobs == replies[1].logprobs
        return replies[0]

    one = programs.worker(TINY_CHAT, "--quantization=llm-int8")
    two = programs.serve(TINY_CHAT, "--quantization=llm-int8", *ranks(2))
    expected, reply = converse(one), converse(two)
    assert reply.token_ids == expected.token_ids
    assert reply.logprobs == pytest.approx(expected.logprobs, abs=0.05)
    assert reply.usage.cached_tokens == expected.usage.cached_tokens > 0
    assert reply.fingerprint != expected.fingerprint
    assert two.replicas()[0].quality.passed

    first = pids(two)
    assert len(set(first)) == 2
    os.kill(first[1], signal.SIGKILL)
    wait_for(lambda: "starting it again" in two.log(), "the replica's end")
    assert "rank 1" in two.log()
    wait_for(lambda: set(pids(two)) - set(first), "new ranks")
    two.wait_ready()
    assert converse(two).logprobs == reply.logprobs
    last = pids(two)
    assert two.stop() == 0
    wait_for(lambda: not any(map(running, last)), "the ranks' end")


def test_an_adapter_loaded_while_serving_reaches_every_rank(programs):
    worker = programs.worker(TINY_CHAT, *ranks(2), f"--adapter-dir={TUNED.parent}")
    assert worker.LoadAdapter(name="t", path=TUNED.name).adapter.quality.passed
    assert worker.Generate(adapter="t", messages=user("Hello")).text == TUNED_REPLY
    worker.UnloadAdapter(name="t")
    assert worker.Generate(messages=user("Hello"), max_new_tokens=8).text != TUNED_REPLY


@pytest.mark.parametrize("size", [3, 4])
def test_more_ranks_match_one_and_hold_their_share(programs, eight_heads, size):
    workers = [programs.worker(*eight_heads, *flags) for flags in ([], ranks(size))]
    request = {"token_ids": list(range(3, 90)), "max_new_tokens": 1, "return_prompt_logprobs": True}
    expected, reply = (worker.Generate(**request) for worker in workers)
    assert reply.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=0.1)

    (whole,), parts = ([rank.memory for rank in w.replicas()[0].ranks] for w in workers)
    assert len(parts) == size
    assert sum(part.kv_cache_bytes for part in parts) == whole.kv_cache_bytes
    if DEVICE == "cpu":  # A GPU pads so small a model to its tiles.
        assert max(part.weight_bytes for part in parts) < 1.3 * whole.weight_bytes / size


@pytest.mark.parametrize("name", sorted(path.name for path in FORMATS.iterdir()))
def test_every_format_matches_one_rank(programs, tmp_path, name):
    folder = shutil.copytree(FORMATS / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.json").write_text(json.dumps({"a": 3, "b": 4, "ab": 5}))
    (folder / "merges.txt").write_text("a b\n")
    flags = [folder, "--skip-quality-check"]
    workers = [programs.worker(*flags, *ranks(size), wait=False) for size in (1, 2, 3, 4)]
    request = {"token_ids": list(range(3, 60)), "max_new_tokens": 1, "return_prompt_logprobs": True}
    expected, *others = (w.wait_ready().Generate(**request).prompt_logprobs for w in workers)
    assert len({w.replicas()[0].model_fingerprint for w in workers}) == 1
    kind = workers[0].replicas()[0].quantization
    limit = 0.2 if kind.activation_type != "bf16" else 0.04 if kind.bits == 4 else 0.01
    for logprobs in others:
        assert fmean(abs(a - b) for a, b in zip(logprobs, expected, strict=True)) < limit


@pytest.mark.parametrize(("tier", "cached"), [("host", 307), ("disk", 256)])
def test_every_rank_gets_its_kv_back_from_a_tier(programs, eight_heads, tmp_path, tier, cached):
    folder = tmp_path / "kv"
    flags = ["--kv-host-mib=0", f"--kv-disk-dir={folder}"] if tier == "disk" else []
    worker = programs.worker(*eight_heads, *ranks(3), POOL, *flags)
    session_id = start_session(worker)
    history = list(worker.GetSession(session_id=session_id).token_ids)
    if tier == "disk":
        wait_for(lambda: len(blocks(folder)) == 4, "the session's blocks")
    else:
        wait_for(lambda: load(worker).kv_host_tokens == 320, "the copy to host memory")
    fill_the_pool(worker)
    reply = turn(worker, session_id, [5, 6])
    assert reply.usage.cached_tokens == cached

    fresh = programs.worker(*eight_heads, *ranks(3))
    expected = fresh.Generate(token_ids=[*history, 5, 6], max_new_tokens=8, **GREEDY)
    assert (reply.token_ids, reply.logprobs) == (expected.token_ids, expected.logprobs)


@pytest.mark.parametrize(("harm", "rank"), [("SIGKILL", 1), ("SIGSTOP", 1), ("SIGKILL", 0)])
def test_a_stream_outlives_a_rank(programs, harm, rank):
    workers = [programs.worker(TINY_CHAT, *ranks(2), "--rank-timeout=3s") for _ in range(2)]
    gateway = programs.gateway(workers)
    session_id, home = begin_session(gateway, workers)
    twin = gateway.ForkSession(session_id=session_id).session_id
    doomed = pids(home)
    request = LONG_TURN | {"max_new_tokens": 1000}

    stream = gateway.GenerateStream(session_id=session_id, **request)
    first = next(stream)
    os.kill(doomed[rank], getattr(signal, harm))
    reply = join([first, *stream])

    assert home.process.wait(60) != 0
    assert home.health() != SERVING
    assert ("rank 1 has been silent for 3s" in home.log()) == (harm == "SIGSTOP")
    wait_for(lambda: not any(map(running, doomed)), "every rank's end")
    calm = gateway.Generate(session_id=twin, **request)
    assert (reply.token_ids, reply.logprobs, reply.turn) == (calm.token_ids, calm.logprobs, 2)


@pytest.mark.parametrize("harm", ["SIGKILL", "SIGSTOP"])
def test_a_failed_replica_says_not_serving_before_it_ends(programs, harm):
    # With an FP8 cache, the status has to ask every rank.
    worker = programs.worker(TINY_CHAT, *ranks(2), "--rank-timeout=2s", "--kv-cache-dtype=fp8")
    doomed = pids(worker)
    states = worker.watch_health()
    assert next(states) == SERVING
    stream = worker.GenerateStream(prompt="Hi", max_new_tokens=4000, ignore_eos=True)
    next(stream)
    os.kill(doomed[1], getattr(signal, harm))
    stuck = [worker.rpc["GetStatus"].future(pb.GetStatusRequest()) for _ in range(40)]

    assert next(states) == NOT_SERVING
    assert (worker.health(), worker.health("")) == (NOT_SERVING, NOT_SERVING)
    assert "rank 1" in worker.replicas()[0].detail
    fails(Code.UNAVAILABLE, lambda: list(stream), "the replica has failed", "rank 1")
    assert "parley-crashed" in dict(stream.trailing_metadata())
    assert worker.process.wait(60) == 1
    wait_for(lambda: not any(map(running, doomed)), "every rank's end")
    wait_for(lambda: all(call.done() for call in stuck), "the other calls' end")


def test_pods_of_a_leader_worker_set_meet_and_stop_together(programs, eight_heads, apart):
    def pod(index):
        group = {"LWS_LEADER_ADDRESS": "127.0.0.1", "LWS_GROUP_SIZE": "2"}
        return group | {"LWS_WORKER_INDEX": str(index)}

    flags = [*eight_heads, *ranks(4)]
    leader = programs.worker(*flags, *apart.flags, env=pod(0), wait=False)
    other_secret = programs.folder / "other secret"
    other_secret.write_text("the secret of another replica")
    stranger = apart(*flags, "--rank=2", f"--rank-secret-file={other_secret}")
    assert stranger.wait(60) == 1
    assert b"holds another secret" in stranger.stderr.read()
    fails(Code.UNAVAILABLE, lambda: leader.Generate(prompt="Hi"))

    second = apart(*flags, env=pod(1))
    everyone = pids(leader.wait_ready())
    assert (everyone[0], everyone[2]) == (leader.process.pid, second.pid)
    stream = leader.GenerateStream(prompt="Hi", max_new_tokens=200, ignore_eos=True)
    first = next(stream)
    second.terminate()
    assert join([first, *stream]).finish_reason == pb.FINISH_REASON_LENGTH
    assert (leader.process.wait(60), second.wait(60)) == (0, 0)
    wait_for(lambda: not any(map(running, everyone)), "every rank's end")


def test_a_rank_ends_when_rank_0_freezes(programs, apart):
    flags = [TINY_CHAT, *ranks(2), "--rank-timeout=2s"]
    follower = apart(*flags, "--rank=1")
    leader = programs.worker(*flags, *apart.flags)
    leader.Generate(prompt="Hi", max_new_tokens=1)
    leader.signal(signal.SIGSTOP)
    assert follower.wait(50) == 1
    assert b"rank 0 has been silent for 2s" in follower.stderr.read()


def test_ranks_with_different_weights_are_refused(programs, apart, tmp_path):
    changed = shutil.copytree(TINY_CHAT, tmp_path / "changed")
    weights = bytearray((changed / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (changed / "model.safetensors").write_bytes(weights)
    follower = apart(changed, *ranks(2), "--rank=1")
    leader = programs.run(TINY_CHAT, *ranks(2), *apart.flags, "--check", program="parley-worker")
    assert (leader.returncode, follower.wait(60)) == (1, 1)
    assert "rank 1 has another checkpoint than rank 0" in leader.stderr


def test_check_reports_on_the_ranks(programs):
    checked = programs.run("check", TINY_CHAT, *ranks(2), "--kv-cache-dtype=fp8")
    assert checked.returncode == 0, checked.stderr
    for words in ("check: passed", "in rank order", "rank 1: ", "a sum of 1 x", "a step takes"):
        assert words in checked.stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (ranks(3), "only 2 query heads to share out; sizes from 1 to 2 work"),
        (ranks(65), "the most is 64"),
        ([*ranks(2), "--rank=2"], "there is no rank 2"),
        ([*ranks(2), "--rank=1"], "need --leader"),
        ([*ranks(2), "--leader=127.0.0.1:0"], "need --rank-secret-file"),
        ([*ranks(2), "--rank-timeout=0s"], "at least 1s"),
    ],
)
def test_what_cannot_work_is_refused_once(programs, flags, words):
    refused = programs.run(TINY_CHAT, *flags, "--check", program="parley-worker")
    assert refused.returncode == 1
    assert refused.stderr.count(words) == 1, refused.stderr
