"""The parley command, the example client and the benchmark table."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from api import ROOT, join, pb, user
from programs import BIN, TINY_CHAT, running, wait_for

GREEDY = {"sampling": {"temperature": 0}, "max_new_tokens": 12}
GREEDY_FLAGS = ["--temperature=0", "--max-new-tokens=12"]


def children(server):
    """The pids of `parley serve`'s gateway and of its workers."""

    def named(name):
        command = ["pgrep", "-P", str(server.process.pid), name]
        return [int(pid) for pid in subprocess.run(command, capture_output=True).stdout.split()]

    return named("parley-gateway"), named("parley-worker")


@pytest.fixture
def client(tiny, programs):
    """Runs a client command against `tiny`, and returns what it printed."""

    def run(*arguments, stdin=""):
        result = programs.run(*arguments, "--server", tiny.address, stdin=stdin)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


# Flags


@pytest.mark.parametrize(
    ("arguments", "env", "code", "message"),
    [
        (["frobnicate"], {}, 2, 'no command "frobnicate"'),
        (["serve"], {}, 2, "MODEL is required"),
        (["serve", TINY_CHAT, "--max-contxt=5"], {}, 2, "--max-contxt"),
        (["serve", TINY_CHAT, "--replicas=0"], {}, 2, '--replicas is "0"'),
        (["serve", TINY_CHAT], {"PARLEY_MAX_CONTEXT": "lots"}, 2, '--max-context is "lots"'),
        (["serve", TINY_CHAT, "--device=tpu"], {}, 2, "one of auto, cpu, cuda"),
        (["serve", TINY_CHAT, "--drain-timeout=5"], {}, 2, "with its unit"),
        (["serve", TINY_CHAT, "--listen=127.0.0.1:70000"], {}, 1, "not an address"),
        (["serve", TINY_CHAT, "--listen=0.0.0.0:0"], {}, 1, "--insecure"),
        (["serve", TINY_CHAT, "--listen=[::]:0"], {"PARLEY_INSECURE": "false"}, 1, "--insecure"),
        (["sessions", "drop"], {}, 1, "list, show, create, fork or delete"),
        (["generate", "caf\udce9"], {}, 1, "not UTF-8"),
        (["generate", "Hi", "--adapter=\udce9"], {}, 1, "adapter: the text is not UTF-8"),
        (["generate", "--chat", "caf\udce9"], {}, 1, "content: the text is not UTF-8 at byte 3"),
        (["sessions", "--model=\udce9"], {}, 1, "model: the text is not UTF-8"),
        (["bench", "fast"], {}, 1, 'no case "fast"'),
        (["status"], {}, 1, "cannot reach a server"),
    ],
)
def test_mistakes_are_named(programs, arguments, env, code, message):
    nowhere = {"PARLEY_SERVER": f"unix:{programs.folder}/none", "PARLEY_LISTEN": "127.0.0.1:0"}
    result = programs.run(*arguments, env=nowhere | env)
    assert result.returncode == code and message in result.stderr


def test_the_next_server_removes_the_sockets_of_a_killed_one(programs):
    def sockets(server):
        return Path(server.replicas()[0].address.removeprefix("unix:")).parent

    killed, alive = programs.serve(), programs.serve()
    left, kept = sockets(killed), sockets(alive)
    killed.kill()
    last = programs.serve()
    own = sockets(last)
    assert (left.exists(), kept.exists(), last.stop(), own.exists()) == (False, True, 0, False)


def test_every_flag_is_in_the_manual(programs):
    commands = re.findall(r"^  (\w+) ", programs.run("--help").stdout, re.MULTILINE)
    assert "serve" in commands
    texts = [programs.run(command, "--help").stdout for command in commands]
    texts += [programs.run("--help", program=p).stdout for p in ("parley-gateway", "parley-worker")]
    flags = set(re.findall(r"^  (--[\w-]+)", "".join(texts), re.MULTILINE))
    manual = (ROOT / "docs/commands.md").read_text()
    assert flags - set(re.findall(r"--[\w-]+", manual)) == set()


# serve


def test_flags_reach_the_worker_and_beat_the_environment(programs, tmp_path):
    model = shutil.copytree(TINY_CHAT, tmp_path / "my modèle")
    env = {"PARLEY_MAX_CONTEXT": "512", "PARLEY_MODEL_NAME": "ignored"}
    server = programs.serve(model, "--model-name", "a b=c", "--random-weights", env=env)
    (replica,) = server.replicas()
    assert (replica.model, replica.max_context, replica.random_weights) == ("a b=c", 512, True)


def test_a_model_that_cannot_load_ends_serve_with_the_reason(programs, tmp_path):
    model = shutil.copytree(TINY_CHAT, tmp_path / "model")
    (model / "config.json").write_text("{")
    for command in ("serve", "check"):
        result = programs.run(command, model, "--listen=127.0.0.1:0")
        assert result.returncode == 1 and "config.json" in result.stderr
        assert "ready" not in result.stdout
    assert programs.run("check", TINY_CHAT).returncode == 0


def test_a_port_in_use_ends_serve(programs, tiny):
    result = programs.run("serve", TINY_CHAT, "--listen", tiny.address)
    assert result.returncode == 1 and f"cannot listen on {tiny.address}" in result.stderr
    assert "No address added" not in result.stderr


def test_children_that_die_or_freeze_are_replaced(programs):
    server = programs.serve(TINY_CHAT, "--frozen-timeout=2s")
    session_id = server.CreateSession().session_id
    harms = [(1, signal.SIGKILL), (1, signal.SIGSTOP), (0, signal.SIGKILL), (0, signal.SIGSTOP)]
    for turn, (kind, harm) in enumerate(harms, start=1):
        (victim,) = children(server)[kind]
        os.kill(victim, harm)
        wait_for(lambda k=kind, v=victim: children(server)[k] not in ([], [v]), "a new child")
        server.wait_ready()
        assert server.Generate(session_id=session_id, messages=user("Hi"), **GREEDY).turn == turn


def test_a_stream_survives_the_restart_of_the_only_worker(programs):
    server = programs.serve()
    request = {"prompt": "Hi", "max_new_tokens": 2500, "ignore_eos": True, "sampling": {"seed": 1}}
    (worker,) = children(server)[1]
    stream = server.GenerateStream(**request)
    first = next(stream)
    os.kill(worker, signal.SIGKILL)
    assert join([first, *stream]).token_ids == server.wait_ready().Generate(**request).token_ids


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGINT", "SIGKILL"])
def test_children_end_with_serve(programs, ending):
    server = programs.serve(TINY_CHAT, "--replicas=2")
    assert [replica.state for replica in server.replicas()] == [pb.REPLICA_STATE_READY] * 2
    pids = sum(children(server), [])
    assert len(pids) == 3
    stream = server.GenerateStream(prompt="Hi", max_new_tokens=2500, ignore_eos=True)
    first = next(stream)
    server.signal(getattr(signal, ending))
    if ending != "SIGKILL":
        assert len(join([first, *stream]).token_ids) == 2500
        assert server.process.wait(60) == 0
    wait_for(lambda: not any(map(running, pids)), "the children to end")


def test_demo_converses_and_leaves_nothing(programs, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    result = programs.run("demo", TINY_CHAT, "--quantization=none", env={"TMPDIR": str(scratch)})
    assert result.returncode == 0, result.stderr
    first, second = map(int, re.findall(r"\((\d+) cached\)", result.stdout))
    assert first == 0 < second
    assert not list(scratch.iterdir()) and not (programs.folder / "sessions.db").exists()


# Clients


def test_generate(tiny, client):
    raw = tiny.Generate(prompt="Hello", **GREEDY)
    assert client("generate", "Hello", *GREEDY_FLAGS) == raw.text + "\n"
    reply = json.loads(client("generate", "--json", *GREEDY_FLAGS, stdin="\ufeffHello"))
    assert (reply["text"], reply["token_ids"]) == (raw.text, raw.token_ids)
    assert reply["usage"]["prompt_tokens"] == raw.usage.prompt_tokens
    chat = tiny.Generate(messages=user("Hello"), **GREEDY)
    assert client("generate", "--chat", "Hello", *GREEDY_FLAGS) == chat.text + "\n"


def test_a_refusal_is_printed_with_its_code(tiny, programs):
    result = programs.run("generate", "Hi", "--top-p=7", "--server", tiny.address)
    assert (result.returncode, result.stdout) == (1, "")
    assert "INVALID_ARGUMENT" in result.stderr and "top_p" in result.stderr


def test_chat_and_sessions(client, programs, tiny):
    assert client("sessions", "create", "talk", "--ttl=1h") == "talk\n"
    lines = "\ufeffHello\r\n\r\nAnd then?\r\n"
    output = client("chat", "--session=talk", "--system=Be brief.", "--json", stdin=lines)
    replies = [json.loads(line) for line in output.splitlines()]
    assert [reply["turn"] for reply in replies] == [1, 2]
    shown = json.loads(client("sessions", "show", "talk", "--json"))
    contents = ["Be brief.", "Hello", replies[0]["text"], "And then?", replies[1]["text"]]
    assert [message["content"] for message in shown["messages"]] == contents
    assert "user: And then?" in client("sessions", "show", "talk")

    fork = client("sessions", "fork", "talk", "--turn=1").strip()
    client("sessions", "delete", "talk")
    listed = {
        s["session_id"]: s["turn"] for s in json.loads(client("sessions", "--json"))["sessions"]
    }
    assert listed[fork] == 1 and "talk" not in listed and fork in client("sessions")
    gone = programs.run("chat", "Hi", "--session=talk", "--server", tiny.address)
    assert gone.returncode == 1 and "NOT_FOUND" in gone.stderr


def test_ctrl_c_stops_a_reply_and_keeps_the_chat(tiny, programs):
    session_id = tiny.CreateSession().session_id
    command = [BIN / "parley", "chat", "--server", tiny.address, "--session", session_id]
    command += ["--ignore-eos", "--max-new-tokens=3500"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, env=programs.environment(), **pipes) as chat:
        chat.stdin.write(b"Hello\n")
        start = chat.stdout.read(1)
        chat.send_signal(signal.SIGINT)
        shown = (start + chat.communicate(timeout=60)[0]).decode()
    assert chat.returncode == 0
    session = tiny.GetSession(session_id=session_id)
    assert shown == session.messages[-1].content + "\n" and len(session.token_ids) < 3000


def test_status(client):
    (replica,) = json.loads(client("status", "--json"))["replicas"]
    assert replica["state"] == "REPLICA_STATE_READY"
    text = client("status")
    assert ": ready" in text and f"pid {replica['ranks'][0]['pid']}" in text
