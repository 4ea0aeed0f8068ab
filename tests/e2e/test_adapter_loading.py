"""Loading and unloading adapters on a running fleet."""

import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

import pytest
from api import SERVING, Code, fails, join, user
from credentials import ADMIN, ALICE, TOKENS, connect, write
from programs import TINY_CHAT, wait_for
from test_adapters import PROMPT, TUNED, TUNED_REPLY, output, write_lora

LONG = PROMPT | {"max_new_tokens": 2500, "ignore_eos": True}


@pytest.fixture
def folder(programs):
    folder = programs.folder / "adaptés here"
    shutil.copytree(TUNED, folder / "tuned")
    write_lora(folder / "a", 1)
    write_lora(folder / "b", 2)
    write_lora(folder / "noise", 0, spread=1)
    return folder


def start_worker(programs, folder, *flags):
    return programs.worker(TINY_CHAT, f"--adapter-dir={folder}", *flags)


def served(server):
    return [[a.name for a in r.adapters if not a.disabled] for r in server.replicas()]


@pytest.mark.usefixtures("store")
def test_every_replica_follows_now_and_after_a_restart(programs, folder):
    workers = [start_worker(programs, folder) for _ in range(2)]
    gateway = programs.gateway(workers)
    change = gateway.LoadAdapter(name="t", path="tuned")
    assert change.adapter.quality.passed and not change.failures
    assert change.adapter.kind.startswith("LLaMA-Adapter v2")
    for server in (gateway, *workers):
        assert server.Generate(adapter="t", messages=user("Hello")).text == TUNED_REPLY
    session_id = gateway.CreateSession(adapter="t").session_id

    workers[0].kill()
    assert served(workers[0].start().wait_ready()) == [["t"]]
    assert served(start_worker(programs, folder)) == [["t"]]
    gateway.wait_ready(2)

    assert not gateway.UnloadAdapter(name="t").failures
    assert served(gateway) == [[], []]
    turn = {"session_id": session_id, "messages": user("Hello")}
    fails(Code.NOT_FOUND, lambda: gateway.Generate(**turn), '"t"')
    fails(Code.NOT_FOUND, lambda: gateway.UnloadAdapter(name="t"), '"t"')
    gateway.LoadAdapter(name="t", path="tuned")
    assert gateway.Generate(**turn).text == TUNED_REPLY


@pytest.mark.parametrize(
    "flags",
    [
        ["--quantization=int4"],
        ["--quantization=fp8", "--kv-cache-dtype=fp8"],
        ["--tensor-parallel=2", "--ranks-share-gpu"],
    ],
)
def test_it_gives_the_bits_of_a_flag_and_disturbs_no_other_request(programs, folder, flags):
    fixed = programs.worker(
        TINY_CHAT, f"--adapter=a={folder}/a", f"--adapter=tuned={TUNED}", *flags
    )
    worker = start_worker(programs, folder, f"--adapter=b={folder}/b", *flags)
    request = PROMPT | {"max_new_tokens": 12, "ignore_eos": True}
    calm = {name: output(worker.Generate(adapter=name, **request)) for name in ("", "b")}
    done = Event()

    def keep_asking(name):
        while not done.is_set():
            assert output(worker.Generate(adapter=name, **request)) == calm[name]

    with ThreadPoolExecutor() as pool:
        others = [pool.submit(keep_asking, name) for name in calm]
        try:
            for expected in fixed.replicas()[0].adapters:
                name = expected.name
                loaded = worker.LoadAdapter(name=name, path=name).adapter
                assert (loaded.fingerprint, loaded.quality.loss) == (
                    expected.fingerprint,
                    expected.quality.loss,
                )
                ours, theirs = (w.Generate(adapter=name, **request) for w in (worker, fixed))
                assert (output(ours), ours.fingerprint) == (output(theirs), theirs.fingerprint)
        finally:
            done.set()
        for other in others:
            other.result()


def test_a_running_reply_keeps_its_adapter_and_no_kv_outlives_it(programs, folder):
    fixed = programs.worker(TINY_CHAT, f"--adapter=a={folder}/a", f"--adapter=b={folder}/b")
    worker = start_worker(programs, folder)
    worker.LoadAdapter(name="x", path="a")
    stream = worker.GenerateStream(adapter="x", **LONG)
    pieces = [next(stream)]
    fails(Code.ALREADY_EXISTS, lambda: worker.LoadAdapter(name="x", path="b"), "replace")
    worker.LoadAdapter(name="x", path="b", replace=True)
    replaced = worker.Generate(adapter="x", **PROMPT)
    worker.UnloadAdapter(name="x")
    assert output(join([*pieces, *stream])) == output(fixed.Generate(adapter="a", **LONG))
    assert replaced.usage.cached_tokens == 0
    assert output(replaced) == output(fixed.Generate(adapter="b", **PROMPT))

    # These take the places that the others have left.
    worker.LoadAdapter(name="x", path="tuned")
    assert worker.Generate(adapter="x", **PROMPT).usage.cached_tokens == 0
    worker.LoadAdapter(name="y", path="tuned")
    assert worker.Generate(adapter="y", **PROMPT).usage.cached_tokens > 0


def test_a_stream_fails_over_although_another_adapter_has_gone(programs, folder):
    first = start_worker(programs, folder, "--threads=1")
    second = start_worker(programs, folder, "--threads=1")
    for name in "ab":
        second.LoadAdapter(name=name, path=name)
    calm = second.Generate(adapter="a", **LONG)
    second.kill()
    wait_for(lambda: served(first) == [["a", "b"]], "the first worker to follow")
    gateway = programs.gateway([first, second], wait=False).wait_ready()
    stream = gateway.GenerateStream(
        session_id=gateway.CreateSession(adapter="a").session_id, **LONG
    )
    pieces = [next(stream)]
    first.UnloadAdapter(name="b")
    first.kill()
    second.start()
    assert output(join([*pieces, *stream])) == output(calm)


def test_what_is_refused_changes_nothing(programs, folder):
    worker = start_worker(programs, folder, f"--adapter=own={TUNED}")
    worker.LoadAdapter(name="a", path="a")
    before = output(worker.Generate(adapter="a", **PROMPT))
    shutil.copytree(TUNED.parent / "lora", folder / "other")
    (shutil.copytree(folder / "b", folder / "cut") / "adapter_model.safetensors").write_bytes(b"")
    for code, fields, words in [
        (Code.FAILED_PRECONDITION, {"path": "noise"}, "failed its quality check (prediction)"),
        (Code.INVALID_ARGUMENT, {"path": "other"}, "q_proj.lora_B.weight"),
        (Code.INVALID_ARGUMENT, {"path": "cut"}, "the file is empty"),
        (Code.NOT_FOUND, {"path": "absent"}, '"absent"'),
        (Code.INVALID_ARGUMENT, {"path": ""}, "path"),
        (Code.INVALID_ARGUMENT, {"path": "b\0"}, "path"),
        (Code.INVALID_ARGUMENT, {"name": ""}, "name"),
        (Code.INVALID_ARGUMENT, {"name": "x" * 129}, "128"),
        (Code.NOT_FOUND, {"model": "other"}, '"other"'),
        (Code.FAILED_PRECONDITION, {"name": "own"}, "--adapter"),
    ]:
        request = {"name": "a", "path": "b", "replace": True} | fields
        fails(code, lambda request=request: worker.LoadAdapter(**request), words)
    fails(Code.FAILED_PRECONDITION, lambda: worker.UnloadAdapter(name="own"), "--adapter")
    assert output(worker.Generate(adapter="a", **PROMPT)) == before
    assert served(start_worker(programs, folder)) == [["a"]]

    without = programs.worker()
    fails(
        Code.FAILED_PRECONDITION, lambda: without.LoadAdapter(name="a", path="a"), "--adapter-dir"
    )
    missing = programs.run("serve", TINY_CHAT, "--listen=127.0.0.1:0", f"--adapter-dir={folder}/x")
    assert missing.returncode != 0 and "is not a folder" in missing.stderr


def test_a_path_cannot_leave_the_folder(programs, folder):
    outside = write_lora(folder.with_name(f"{folder.name} too"), 3)
    (folder / "link").symlink_to(outside)
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        file = shutil.copytree(outside, folder / f"linked {name}") / name
        file.unlink()
        file.symlink_to(outside / name)
    (folder / "latest").symlink_to("a")
    worker = start_worker(programs, folder)

    def load(path):
        return lambda: worker.LoadAdapter(name="x", path=path)

    for path in (str(outside), f"../{outside.name}", f"old-litgpt:{outside}"):
        fails(Code.INVALID_ARGUMENT, load(path), "relative to --adapter-dir")
    for path in ("link", "link/absent", *(f.name for f in folder.glob("linked *"))):
        fails(Code.NOT_FOUND, load(path), "within --adapter-dir")
    assert load("latest")().adapter.path == "latest"


def test_memory_is_bounded_and_comes_back(programs, folder):
    for seed, name in enumerate(("big", "large")):
        write_lora(folder / name, seed, spread=0.003, rank=384)
    worker = start_worker(programs, folder, "--adapter-mib=1")
    worker.LoadAdapter(name="big", path="big")
    fails(
        Code.RESOURCE_EXHAUSTED,
        lambda: worker.LoadAdapter(name="x", path="large"),
        "--adapter-mib 1",
    )
    worker.UnloadAdapter(name="big")
    assert worker.LoadAdapter(name="x", path="large").adapter.quality.passed


def test_the_command_names_the_replicas_that_cannot_follow(programs, folder):
    stale = shutil.copytree(folder, programs.folder / "stale")
    shutil.copytree(folder / "b", stale / "a", dirs_exist_ok=True)
    first, without = start_worker(programs, folder), programs.worker()
    gateway = programs.gateway([first, without])

    def adapters(*arguments):
        return programs.run("adapters", *arguments, f"--server={gateway.address}")

    loaded = adapters("load", "a")
    assert loaded.returncode == 1 and "loaded a (LoRA, from PEFT)" in loaded.stdout
    assert f"{without.address}: it has no --adapter-dir" in loaded.stderr
    assert "1 of 2 replicas" in adapters().stdout
    assert all(
        gateway.Generate(adapter="a", prompt=f"{i}", max_new_tokens=1).token_ids for i in range(8)
    )

    behind = start_worker(programs, stale)
    (adapter,) = behind.replicas()[0].adapters
    assert adapter.disabled and "differs from what was loaded" in adapter.failure
    fails(Code.NOT_FOUND, lambda: behind.Generate(adapter="a", **PROMPT), adapter.failure)
    shutil.copytree(folder / "a", stale / "a", dirs_exist_ok=True)
    first.LoadAdapter(name="a", path="a")
    wait_for(lambda: served(behind) == [["a"]], "the files to be tried again")

    assert adapters("unload", "a").stdout == "unloaded a\n"
    assert [r.get("adapters", []) for r in json.loads(adapters("--json").stdout)["replicas"]] == [
        [],
        [],
    ]
    assert "load NAME [PATH]" in adapters("load").stderr


def test_only_an_administrator_changes_adapters(programs, folder):
    worker = start_worker(programs, folder)
    tokens = write(programs.folder / "tokens", TOKENS)
    gateway = programs.gateway([worker], "--tokens-file", tokens, wait=False)
    tenant, admin = connect(gateway, ALICE), connect(gateway, ADMIN)
    wait_for(lambda: gateway.health() == SERVING, "the gateway")
    fails(Code.PERMISSION_DENIED, lambda: tenant.LoadAdapter(name="a", path="a"))
    admin.LoadAdapter(name="a", path="a")
    fails(Code.PERMISSION_DENIED, lambda: tenant.UnloadAdapter(name="a"))
    assert tenant.Generate(adapter="a", **PROMPT).token_ids


def test_what_the_first_release_stored_is_still_served(programs, folder):
    """The row's fingerprint must stay that of these files, or an upgrade disables the adapter."""
    assert programs.worker().stop() == 0
    with closing(sqlite3.connect(programs.folder / "sessions.db")) as database, database:
        database.executemany(
            "INSERT INTO parley_adapters (model, name, path, fingerprint) VALUES ('m', ?, ?, ?)",
            [
                ("a", "a", "151dac33fcb02b575eacb055f0faf99c"),
                ("t", "tuned", "4b3f022753c365e45c9fec7f1950dc98"),
            ],
        )
    assert served(start_worker(programs, folder, "--model-name=m")) == [["a", "t"]]
