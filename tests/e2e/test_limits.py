"""Input far past each stated limit is refused, and costs the servers little. `-s` shows how much.

The caps are on CPU time and memory, which other load on the machine does not change.
"""

import json
from contextlib import contextmanager
from functools import partial

import grpc
import pytest
import usage
import web
from api import METHODS, SERVICE, Code, fails, pb, user
from google.protobuf.internal.encoder import _VarintBytes

MIB = 2**20
FULL = 31 * MIB  # Just fits in a message.
ENTRIES = 2**19
MOST_CPU_SECONDS = 5
MOST_MIB = 768  # The gateway's and the worker's together.

INVALID, EXHAUSTED, TOO_LONG = Code.INVALID_ARGUMENT, Code.RESOURCE_EXHAUSTED, Code.OUT_OF_RANGE
EMPTY_CALL = pb.Message(tool_calls=[{}]).SerializeToString()
EMPTY_LOGPROBS = pb.Resume(top_logprobs=[{}]).SerializeToString()
UNKNOWN_FIELD = b"\xc2\x3e\x00"


@contextmanager
def capped(server):
    pid = server.process.pid
    usage.forget_peak(pid)
    seconds, mib = usage.cpu_seconds(pid), usage.resident_mib(pid)
    yield
    seconds, mib = usage.cpu_seconds(pid) - seconds, usage.peak_mib(pid) - mib
    print(f"{seconds:.2f} s, {mib:.0f} MiB")
    assert seconds < MOST_CPU_SECONDS
    assert mib < MOST_MIB


def generate(**fields):
    return pb.GenerateRequest(**fields).SerializeToString()


def chat(**fields):
    return generate(messages=user("a"), **fields)


def filled(piece):
    """Joined messages are one message, with the lists of all."""
    return piece * (FULL // len(piece))


def inside(field, content):
    """`content` as that message field of a GenerateRequest."""
    number = pb.GenerateRequest.DESCRIPTOR.fields_by_name[field].number
    return _VarintBytes(number << 3 | 2) + _VarintBytes(len(content)) + content


def nested(depth):
    return "[" * depth + "]" * depth


def doubling_schema(depth):
    """Short, but with 2 ** depth ways to be satisfied."""
    either = [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(depth)]
    return json.dumps({"type": "object", "allOf": either})


# The request, the status and a word of its message.
GRPC = {
    "message": (lambda: generate(prompt="a" * 33 * MIB), EXHAUSTED, "larger"),
    "prompt": (lambda: generate(prompt="a" * FULL), TOO_LONG, "limit"),
    "content": (lambda: generate(messages=user("a" * FULL)), TOO_LONG, "limit"),
    "messages": (lambda: filled(generate(messages=[{}])), INVALID, "limit"),
    "tool calls": (lambda: inside("messages", filled(EMPTY_CALL)), INVALID, "entries"),
    "resumed logprobs": (lambda: inside("resume", filled(EMPTY_LOGPROBS)), INVALID, "entries"),
    "unknown fields": (lambda: filled(UNKNOWN_FIELD), INVALID, "entries"),
    "a group": (lambda: b"\x0b" + filled(b"\x08\x00") + b"\x0c", INVALID, "entries"),
    "all the entries allowed": (lambda: generate(messages=[{}]) * ENTRIES, INVALID, "16384"),
    "all the ids allowed": (lambda: generate(token_ids=[5] * 1024) * 8192, TOO_LONG, "4096"),
    "stop strings": (lambda: chat() + filled(generate(stop=[""])), INVALID, "limit"),
    "stop string": (lambda: chat(stop=["a" * FULL]), INVALID, "1024"),
    "tools": (lambda: chat() + filled(generate(tools=[{}])), INVALID, "limit"),
    "choices": (lambda: chat() + filled(generate(choices=[""])), INVALID, "limit"),
    "one word past the context": (lambda: generate(prompt="a" * 8 * MIB), TOO_LONG, "4096"),
    "words past the context": (lambda: generate(prompt="ab " * 2 * MIB), TOO_LONG, "4096"),
    "a chat past the context": (
        lambda: generate(messages=user("ab " * 150) * 16384),
        TOO_LONG,
        "4096",
    ),
    "ids past the context": (lambda: filled(generate(token_ids=[5] * 999)), TOO_LONG, "limit"),
    "mask": (lambda: filled(generate(attention_mask=[1] * 999)), TOO_LONG, "limit"),
    "reply's length": (lambda: chat(max_new_tokens=2**31 - 1), TOO_LONG, "4096"),
    "top logprobs": (lambda: chat(top_logprobs=2**31 - 1), INVALID, "20"),
    "session id": (lambda: chat(session_id="a" * FULL), INVALID, "limit"),
    "request id": (lambda: chat(request_id="a" * FULL), INVALID, "limit"),
    "model": (lambda: chat(model="a" * FULL), Code.NOT_FOUND, ""),
    "schema": (lambda: chat(json_schema=f'"{"a" * FULL}"'), INVALID, "limit"),
    "schema's depth": (lambda: chat(json_schema=nested(200_000)), INVALID, "deep"),
    "schema's states": (lambda: chat(json_schema=doubling_schema(60)), INVALID, "json_schema"),
    "regex's depth": (lambda: chat(regex="(" * 500_000), INVALID, "regex"),
    "regex's states": (lambda: chat(regex="((a{1000}b){1000}c){1000}"), INVALID, "regex"),
    "options' depth": (lambda: chat(template_options=nested(200_000)), INVALID, "template_options"),
}


@pytest.mark.parametrize("case", GRPC)
def test_grpc(tiny, case):
    make, code, word = GRPC[case]
    request = make()
    with capped(tiny):
        fails(code, lambda: send(tiny, request), word)


def send(server, request, method="Generate", **options):
    return server.channel.unary_unary(f"/{SERVICE}/{method}")(request, timeout=120, **options)


@pytest.mark.parametrize("program", ["serve", "worker"])
def test_every_method_is_screened(programs, program):
    server = getattr(programs, program)()
    for name in (method.name for method in METHODS):
        fails(INVALID, partial(send, server, UNKNOWN_FIELD * (ENTRIES + 1), name), "entries")
        fails(INVALID, partial(send, server, b"\x0a\x7f", name), "not a valid parley.v1.")


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_compressed_request_is_held_to_the_limit_as_it_is_inflated(tiny, compression):
    small = pb.TokenizeRequest(prompt="the sea " * 1000).SerializeToString()
    assert send(tiny, small, "Tokenize", compression=compression) == send(tiny, small, "Tokenize")
    with capped(tiny):
        fails(EXHAUSTED, lambda: send(tiny, bytes(64 * MIB), compression=compression), "decompress")


def listed(item):
    return f"[{(item + ',') * (FULL // (len(item) + 1))}{item}]"


TEXT, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
MESSAGE = '{"role":"user","content":""}'
HTTP = {
    "depth": (TEXT, lambda: nested(15 * MIB)),
    "prompt": (TEXT, lambda: f'{{"prompt":"{"a" * FULL}"}}'),
    "prompts": (TEXT, lambda: f'{{"prompt":{listed("[1]")}}}'),
    "ids": (TEXT, lambda: f'{{"prompt":{listed("1")}}}'),
    "all the ids allowed": (TEXT, lambda: f'{{"prompt":[{"1," * (2**23 - 1)}1]}}'),
    "keys": (TEXT, lambda: "{" + '"":1,' * 6 * MIB + '"prompt":"a"}'),
    "choices": (TEXT, lambda: '{"prompt":"a","n":2147483647}'),
    "choices' input": (TEXT, lambda: f'{{"prompt":"{"a" * 8 * MIB}","n":128}}'),
    "stop strings": (TEXT, lambda: '{"prompt":"a","stop":' + listed('"a"') + "}"),
    "messages": (CHAT, lambda: f'{{"messages":{listed(MESSAGE)}}}'),
    "tools": (CHAT, lambda: f'{{"messages":[{MESSAGE}],"tools":{listed("{}")}}}'),
    "input items": (RESPONSES, lambda: f'{{"input":{listed(MESSAGE)}}}'),
}


@pytest.mark.parametrize("case", HTTP)
def test_http(tiny, case):
    path, make = HTTP[case]
    body = make().encode()
    with capped(tiny):
        response = web.send(tiny, path, body)
    assert response.status == 400, response.text


def test_the_server_still_answers(tiny):
    assert len(tiny.Generate(prompt="a", max_new_tokens=2, ignore_eos=True).token_ids) == 2
