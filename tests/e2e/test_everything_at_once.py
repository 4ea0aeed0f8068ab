"""Every feature at once on a small fleet, while its workers are killed and drained in turn.

It gives ThreadSanitizer pairs of threads that no test of one feature brings together. Without the
sanitizer, it checks that none of them changes another's reply. PARLEY_TEST_ROUNDS is its length.
"""

import os
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import web
from api import Code, join, user
from credentials import scrape
from programs import TINY_CHAT, wait_for
from test_adapters import write_lora

ROUNDS = int(os.environ.get("PARLEY_TEST_ROUNDS", 2))
CALLS_A_ROUND = 3  # Of each kind.
SCHEMA = '{"properties": {"a": {"type": "integer"}}, "required": ["a"]}'
# So little KV that sequences are preempted, and idle ones go to host memory and to disk.
FLAGS = ["--kv-cache-tokens=768", "--max-context=512", "--kv-host-mib=1", "--max-running=6"]
FLAGS += ["--threads=2"]


def request(index, **more):
    words = random.Random(index).choices(["the ", "sea ", "naïve ", "🙂"], k=30)
    sampling = {"temperature": index % 2, "seed": index}
    fields = {"messages": user("".join(words)), "max_new_tokens": 40, "sampling": sampling}
    return fields | more


def stream(gateway, index):
    return join(gateway.GenerateStream(**request(index, ignore_eos=True))).token_ids


def cancel(gateway, index):
    pieces = gateway.GenerateStream(**request(index, max_new_tokens=250, ignore_eos=True))
    first = next(pieces)
    pieces.cancel()
    return first.token_ids[:1]


def miss_deadline(gateway, index):
    try:
        gateway.Generate(timeout=0.002 * (1 + index), **request(index))
    except grpc.RpcError as error:
        if error.code() != Code.DEADLINE_EXCEEDED:
            raise


def follow_schema(gateway, index):
    return gateway.Generate(**request(index, json_schema=SCHEMA)).text


def fork(gateway, index):
    parent = gateway.CreateSession().session_id
    gateway.Generate(session_id=parent, **request(index))
    child = gateway.ForkSession(session_id=parent).session_id
    more = request(index, messages=user("And?"))
    pieces = gateway.GenerateStream(session_id=parent, **more)
    text = gateway.Generate(session_id=child, **more).text
    assert join(pieces).text == text
    gateway.DeleteSession(session_id=parent)
    gateway.ListSessions()
    assert gateway.GetSession(session_id=child).turn == 2
    return text


def stop_turn(gateway, index):
    turn = {"session_id": gateway.CreateSession().session_id, "request_id": "r"}
    pieces = gateway.GenerateStream(**turn, **request(index, max_new_tokens=250, ignore_eos=True))
    next(pieces)
    try:
        gateway.StopTurn(**turn, keep_tokens=1)
    except grpc.RpcError as error:
        # The turn has ended, or is on its way to another replica.
        if error.code() not in (Code.FAILED_PRECONDITION, Code.NOT_FOUND):
            raise
    list(pieces)


def change_adapter(gateway, index):
    gateway.LoadAdapter(name="changing", path="ab"[index % 2], replace=True)
    tokens = gateway.Generate(**request(index, adapter="changing")).token_ids
    gateway.UnloadAdapter(name="changing")
    return tokens


def use_adapter(gateway, index):
    return gateway.Generate(**request(index, adapter="fixed")).token_ids


def use_http(gateway, index):
    body = {"prompt": f"Once {index}", "max_tokens": 30, "n": 2, "seed": index, "stream": True}
    web.start(gateway, "/v1/completions", body).close()
    response = web.send(gateway, "/v1/completions", body | {"n": 1})
    assert response.status == 200, response.text
    return web.streamed_text(response.text)


def watch(gateway, _):
    scrape(gateway)
    return len(gateway.replicas()), gateway.Tokenize(prompt="the sea").token_ids


KINDS = [stream, cancel, miss_deadline, follow_schema, fork, stop_turn, change_adapter]
KINDS += [use_adapter, use_http, watch]


def test_no_feature_changes_the_reply_of_another(programs):
    folder = programs.folder
    for seed, name in enumerate("ab"):
        write_lora(folder / name, seed + 1)
    flags = [*FLAGS, f"--adapter-dir={folder}", f"--adapter=fixed={folder}/a"]
    workers = [programs.worker(TINY_CHAT, *flags, f"--kv-disk-dir={folder}/kv{i}") for i in (0, 1)]
    gateway = programs.gateway(workers, "--metrics=127.0.0.1:0")
    calls, stopping = Counter(), threading.Event()

    def repeat(kind):
        replies = {}
        while not stopping.is_set():
            index = calls[kind] % 4
            reply = kind(gateway, index)
            assert replies.setdefault(index, reply) == reply, kind.__name__
            calls[kind] += 1
            stopping.wait(0.01)

    with ThreadPoolExecutor(len(KINDS)) as pool:
        clients = [pool.submit(repeat, kind) for kind in KINDS]

        def let_all_work():
            before = calls.copy()
            wait_for(
                lambda: (
                    any(client.done() for client in clients)
                    or all(calls[kind] >= before[kind] + CALLS_A_ROUND for kind in KINDS)
                ),
                "calls of every kind",
                timeout=300,
            )

        try:
            for index in range(ROUNDS):
                let_all_work()
                worker = workers[index // 2 % 2]
                if index % 2 == 0:
                    worker.kill()
                else:
                    assert worker.stop() == 0
                worker.start().wait_ready()
                gateway.wait_ready(2)
            let_all_work()
        finally:
            stopping.set()
    for client in clients:
        client.result()
    assert [server.stop() for server in (gateway, *workers)] == [0, 0, 0]
