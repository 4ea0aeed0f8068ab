"""`parley bench` and the scripts in benchmarks/, on the tiny model. No speed is asserted."""

import json
import re
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest
from api import ROOT
from programs import BIN, DEVICE, TINY_CHAT


@pytest.fixture
def bench(tiny, programs):
    """Runs `parley bench` against `tiny`, and returns its rows."""

    def run(*arguments, server=tiny.address):
        result = programs.run("bench", *arguments, "--json", "--server", server)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["results"]

    return run


class Peer(BaseHTTPRequestHandler):
    """An OpenAI-style server of another make. It refuses prompts of 13 tokens."""

    def do_GET(self):
        self.answer(200, json.dumps({"data": [{"id": "a <peer>", "max_model_len": 500}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        if len(body.get("prompt", [])) == 13:
            return self.answer(429, "full")
        self.answer(200, "")
        choice = {"text": " a"} if "prompt" in body else {"delta": {"content": " a"}}
        for _ in range(body["max_tokens"]):
            time.sleep(0.002)
            self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def answer(self, code, text):
        self.send_response(code)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Peer) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def table(programs, tmp_path):
    """Runs a copy of table.py whose 8b shape is the tiny model's, and returns what it printed."""
    folder = shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    shutil.copy(TINY_CHAT / "config.json", folder / "shapes/llama-8b")

    def run(*arguments):
        command = [sys.executable, folder / "table.py", f"--bin={BIN}", *arguments]
        command += [f"--serve-flags=--device {DEVICE}"]
        command += ["--bench-flags=--batches 1 --repeats 1 --prefill-tokens=99 --decode-tokens=999"]
        return subprocess.check_output(command, text=True, env=programs.environment(), timeout=300)

    return run


def test_bench_measures_each_case(bench, tiny):
    sessions = len(tiny.ListSessions().sessions)
    flags = ["--batches=1,4", "--context=300", "--decode-tokens=400", "--prefill-tokens=200"]
    flags += ["--lengths=16/8", "--streams=4", "--history=1000", "--repeats=2"]
    one, four, prefill, saturate, *turns = bench(
        "decode,prefill,saturate,session,offloaded", *flags
    )
    assert (one["streams"], four["streams"], saturate["streams"]) == (1, 4, 4)
    assert all(row["tokens_per_second"] > 0 for row in (one, four, prefill, saturate))
    assert prefill["cached_tokens"] == 0
    assert [turn["cached_tokens"] >= 1000 for turn in turns] == [True, True]
    assert len(tiny.ListSessions().sessions) == sessions


def test_bench_runs_open_loops_and_conversations(bench, tiny):
    sessions = len(tiny.ListSessions().sessions)
    flags = ["--rates=20,100", "--duration=200ms", "--input-tokens=9", "--output-tokens=5"]
    flags += ["--users=3", "--turns=5", "--turn-tokens=20", "--think-time=1ms"]
    slow, fast, talk = bench("open,conversation", *flags)
    assert [(row["offered_rate"], row["requests"]) for row in (slow, fast)] == [(20, 4), (100, 20)]
    assert (talk["requests"], talk["cached_tokens"]) == (15, 2 * 25 - 1)
    assert all(row["first_token_ms"]["p99"] > 0 for row in (slow, fast, talk))
    assert len(tiny.ListSessions().sessions) == sessions


def test_bench_drives_parleys_own_http_api(bench, tiny):
    flags = ["--vocab-size=500", "--prefill-tokens=50", "--users=2", "--turns=3"]
    prefill, talk = bench("prefill,conversation", *flags, server=f"http://{tiny.http}/v1")
    assert prefill["tokens_per_second"] > 0 and prefill["cached_tokens"] < 5
    assert talk["tokens_per_second"] > 0 and talk["cached_tokens"] > 64


def test_an_open_loop_does_not_wait_and_counts_refusals(bench, programs):
    worker = programs.worker(TINY_CHAT, "--max-running=1", "--max-queued=0", "--speculation=off")
    flags = ["--rates=20000", "--duration=1ms", "--output-tokens=1500"]
    (row,) = bench("open", *flags, server=worker.address)
    assert 0 < row["refused"] < row["requests"] == 20


def test_bench_drives_an_openai_server_and_draws_a_plot(bench, peer, tmp_path):
    plot = tmp_path / "my résults.svg"
    flags = ["--batches=2", "--context=200", "--decode-tokens=100", "--vocab-size=50", "--users=1"]
    flags += ["--turns=2", "--turn-tokens=3", "--output-tokens=4", "--rates=100", "--duration=30ms"]
    flags += ["--input-tokens=13", "--token=secret", "--top-p=0.5", f"--plot={plot}"]
    decode, refused, talk = bench("decode,open,conversation", *flags, server=peer.url)
    assert decode["tokens_per_second"] > 0 and talk["between_tokens_ms"]
    assert (refused["refused"], refused["tokens_per_second"]) == (3, None)

    path, authorization, body = peer.seen[0]
    assert (path, authorization, body["top_p"]) == ("/v1/completions", "Bearer secret", 0.5)
    assert max(body["prompt"]) < 50 and body["ignore_eos"]
    path, _, body = peer.seen[-1]
    assert path == "/v1/chat/completions"
    assert [len(message["content"].split()) for message in body["messages"]] == [3, 4, 3]

    texts = [node.text for node in ElementTree.parse(plot).iterfind("{*}text")]
    assert "a <peer>" in texts and "decode: 2 at once, 200 in, 100 out" in texts


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["sprint"], 'no case "sprint"'),
        (["open", "--rates=nan"], '--rates has "nan"'),
        (["open", "--rates=1e30"], "too many for one load"),
        (["prefill"], "the server's is 500"),
        (["prefill", "--prefill-tokens=13"], "HTTP 429: full"),
        (["prefill", "--prefill-tokens=2", "--plot=/"], "cannot write the plot"),
        (["offloaded"], "gRPC"),
    ],
)
def test_bench_names_a_mistake(programs, peer, arguments, words):
    result = programs.run("bench", *arguments, "--server", peer.url)
    assert result.returncode == 1 and words in result.stderr


def test_a_short_soak_changes_no_reply_and_leaks_no_page():
    command = [sys.executable, ROOT / "benchmarks/soak.py", "--seconds=4", "--untimed"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_table_sets_results_beside_the_baseline_and_the_targets(table, tmp_path):
    baseline = tmp_path / "baseline.py"
    baseline.write_text("""print('{"batch": 1, "new": 1, "tok_s": 777}')""")
    output = table(
        "--formats=bf16", "--cases", "decode", "prefill", "adapter", f"--torch-baseline={baseline}"
    )
    row = r"8b bf16 decode, batch 1 +\| +[\d,.]+ tokens/s \| +\d+% \| +777 \| +162 \| +190 \|"
    assert re.search(row, output)
    for case in ("start to ready", "prefill ", "prefill, LoRA"):
        assert f"8b bf16 {case}" in output


def test_the_table_runs_each_format(table):
    formats = ["w4", "fp8", "int8", "int8-per-token", "act-order", "llm-int8", "nf4", "block-fp8"]
    output = table("--cases=prefill", "--formats", *formats)
    assert re.findall(r"8b (\S+) prefill", output) == formats


def test_every_feature_is_timed_through_its_interfaces():
    command = [sys.executable, ROOT / "benchmarks/features.py", TINY_CHAT]
    command += ["--scale=0.02", "--repeats=1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"Offer 1 new tools( \| [\d,.]+ / [\d,.]+){5} \|", result.stdout)
