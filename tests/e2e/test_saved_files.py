"""Files as people save them work like clean ones, or get a message that names the cause."""

import gzip
import json
import shutil

import pytest
from api import SERVING, user
from credentials import ALICE, TOKENS, connect, write
from programs import TINY_CHAT, wait_for

MODEL_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
MODEL_FILES += ["chat_template.jinja"]
RECORDS = "\n".join(json.dumps({"text": f"Un café, number {i}, and more."}) for i in range(9))
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(TINY_CHAT, tmp_path / "mon modèle")


def as_on_windows(text):
    return ("\ufeff" + text.replace("\n", "\r\n")).encode()


def test_a_model_saved_on_windows_is_the_same_model(programs, model, tiny):
    for name in MODEL_FILES:
        text = (model / name).read_text()
        write(model / name, as_on_windows(f"\n{text}\n\n" if name.endswith("json") else text))
    tokens = write(model / "jetons é", b"# Caf\xe9, in Latin-1\r\n" + TOKENS.encode())
    worker = programs.worker(model, f"--tokens-file={tokens}", wait=False)
    request = {"messages": user("Hello\nthere"), "sampling": {"seed": 1}, "return_logprobs": True}
    wait_for(lambda: worker.health() == SERVING, "the worker")
    saved, clean = connect(worker, ALICE).Generate(**request), tiny.Generate(**request)
    assert (saved.token_ids, saved.logprobs) == (clean.token_ids, clean.logprobs)


UNREADABLE = {
    "UTF-16": lambda text: text.encode("utf-16"),
    "not UTF-8 at byte 2; save it as": lambda text: b"{ \xe9" + text.encode(),
    "Git LFS pointer": lambda _: LFS_POINTER,
}


def refusal(programs, *arguments):
    result = programs.run(*arguments)
    assert result.returncode == 1, result.stderr
    return result.stderr


@pytest.mark.parametrize("name", MODEL_FILES)
def test_an_unreadable_model_file_is_named_with_the_cause(programs, model, name):
    text = (model / name).read_text()
    spoilers = UNREADABLE | ({"line 2": lambda _: b'{"a": 1,\n}'} if name.endswith("json") else {})
    for cause, spoil in spoilers.items():
        write(model / name, spoil(text))
        message = refusal(programs, "check", model)
        assert name in message and cause in message


def test_a_huge_config_is_refused_unread(programs, model):
    with (model / "config.json").open("r+b") as file:
        file.truncate(2**34)
    assert f"config.json has {2**34} bytes; the limit is" in refusal(programs, "check", model)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("c4.json.gz", gzip.compress(RECORDS.encode()), "uncompressed UTF-8"),
        ("wide.jsonl", RECORDS.encode("utf-16"), "UTF-16"),
        ("pointer.jsonl", LFS_POINTER, "Git LFS pointer"),
        ("cut.jsonl", RECORDS[:-5].encode(), "line 9: not valid JSON"),
        ("comma.json", b'[\n{"text": "a"},\n]', "line 3, column 1"),
    ],
    ids=["gzip", "utf-16", "lfs", "cut", "comma"],
)
def test_an_unreadable_calibration_file_is_named_with_the_cause(programs, name, content, cause):
    flags = ["--method=gptq", "--calibration", write(programs.folder / name, content)]
    message = refusal(programs, "quantize", TINY_CHAT, programs.folder / "out", *flags)
    assert name in message and cause in message
