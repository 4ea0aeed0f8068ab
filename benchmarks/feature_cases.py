"""What features.py times. A case makes one fresh input of a size, and returns the calls on it."""

import json
import random
import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from feature_calls import Calls, Fields, Interfaces, api
from table_models import Model

SHAPE = "almost-nothing"
RANDOM = random.Random(0)
SAMPLING = {"temperature": 1, "seed": 1}
RECORD = {"name": {"type": "string", "maxLength": 8}, "age": {"type": "integer", "maximum": 99}}


@dataclass(frozen=True)
class Case:
    name: str  # With {} for the size.
    size: int  # The usual one.
    prepare: Callable[[Interfaces, int], Calls]


CASES: list[Case] = []


def case(name: str, size: int) -> Callable[[Callable[[Interfaces, int], Calls]], None]:
    return lambda prepare: CASES.append(Case(name, size, prepare))


def word(letters: int = 8) -> str:
    return "".join(RANDOM.choices(string.ascii_lowercase, k=letters))


def prose(size: int) -> str:
    """Common words, in an order that no cache has seen."""
    words = "the of a model server reply turn asks quickly, because nothing. Then 2048 (more) café"
    return " ".join(RANDOM.choices(words.split(), k=size // 4 + 1))[:size]


def chat(messages: int) -> list[Fields]:
    roles = ["user", "assistant"]
    return [{"role": roles[i % 2], "content": prose(60)} for i in reversed(range(messages))]


def reply(via: Interfaces, tokens: int, **fields: Any) -> Calls:
    defaults = {"messages": chat(1), "ignore_eos": True, "sampling": SAMPLING}
    return via.generate(**defaults | fields, max_new_tokens=tokens)


def first_token(via: Interfaces, **fields: Any) -> Calls:
    return via.generate(**fields, max_new_tokens=1)


def session(via: Interfaces, messages: int) -> str:
    """One that has just had a turn, as most have."""
    session_id: str = via.rpc("CreateSession", messages=chat(messages))().session_id
    via.rpc("Generate", session_id=session_id, messages=chat(1), max_new_tokens=1)()
    return session_id


@case("Tokenize {} kB", 100)
def _(via: Interfaces, size: int) -> Calls:
    return {"gRPC": via.rpc("Tokenize", prompt=prose(1000 * size))}


@case("Tokenize one word of {} kB", 100)
def _(via: Interfaces, size: int) -> Calls:
    return {"gRPC": via.rpc("Tokenize", prompt=word(1000 * size))}


@case("Tokenize {} kB of spaces", 100)
def _(via: Interfaces, size: int) -> Calls:
    return {"gRPC": via.rpc("Tokenize", prompt=" " * 1000 * size + word())}


@case("Template and tokenize {} messages", 1000)
def _(via: Interfaces, size: int) -> Calls:
    return {"gRPC": via.rpc("Tokenize", messages=chat(size))}


@case("Read a prompt of {} kB", 30)
def _(via: Interfaces, size: int) -> Calls:
    return first_token(via, prompt=prose(1000 * size))


@case("Read a chat of {} messages", 300)
def _(via: Interfaces, size: int) -> Calls:
    return first_token(via, messages=chat(size))


@case("Read {} cached token ids", 10_000)
def _(via: Interfaces, size: int) -> Calls:
    calls = first_token(via, token_ids=[10 + i % 400 for i in range(size)])
    calls["gRPC"]()
    return calls


@case("Read {} tokens, half of them padding", 5000)
def _(via: Interfaces, size: int) -> Calls:
    tokens = RANDOM.choices(range(10, 400), k=size)
    return first_token(via, token_ids=tokens, attention_mask=[i % 2 for i in range(1, size)] + [1])


@case("Score {} tokens", 300)
def _(via: Interfaces, size: int) -> Calls:
    tokens = RANDOM.choices(range(10, 400), k=size)
    return first_token(via, token_ids=tokens, return_prompt_logprobs=True)


@case("Reply with {} tokens", 50)
def _(via: Interfaces, size: int) -> Calls:
    return reply(via, size)


@case("Reply with {} tokens, top-p and penalties", 50)
def _(via: Interfaces, size: int) -> Calls:
    return reply(via, size, sampling=SAMPLING | {"top_p": 0.9, "repetition_penalty": 1.1})


@case("Reply with {} tokens, 20 logprobs each", 50)
def _(via: Interfaces, size: int) -> Calls:
    return reply(via, size, return_logprobs=True, top_logprobs=20)


@case("Reply with {} tokens, 64 stop strings of 1 kB", 50)
def _(via: Interfaces, size: int) -> Calls:
    return reply(via, size, stop=[" " + word(1000) for _ in range(64)])


@case("Reply with {} tokens, through an adapter", 50)
def _(via: Interfaces, size: int) -> Calls:
    return reply(via, size, adapter="lora")


@case("Reply with {} tokens, to a known schema", 50)
def _(via: Interfaces, size: int) -> Calls:
    schema = {"items": {"properties": RECORD, "required": list(RECORD)}, "minItems": 1000}
    return reply(via, size, ignore_eos=False, json_schema=json.dumps(schema))


@case("Resume a reply after {} tokens", 1000)
def _(via: Interfaces, size: int) -> Calls:
    return reply(via, size + 1, resume={"token_ids": RANDOM.choices(range(10, 400), k=size)})


@case("Compile a schema of {} properties", 30)
def _(via: Interfaces, size: int) -> Calls:
    schema = {"type": "object", "properties": {word(): {"type": "string"} for _ in range(size)}}
    return first_token(via, messages=chat(1), json_schema=json.dumps(schema))


@case("Compile {} choices", 200)
def _(via: Interfaces, size: int) -> Calls:
    return first_token(via, messages=chat(1), choices=[word() for _ in range(size)])


@case("Compile a regex of {} branches", 50)
def _(via: Interfaces, size: int) -> Calls:
    regex = "|".join(f"{word()}[0-9]+" for _ in range(size))
    return first_token(via, messages=chat(1), regex=regex)


@case("Offer {} new tools", 20)
def _(via: Interfaces, size: int) -> Calls:
    parameters = json.dumps({"type": "object", "properties": RECORD})
    tools = [
        {"name": word(), "description": prose(100), "parameters": parameters} for _ in range(size)
    ]
    return first_token(via, messages=chat(1), tools=tools, tool_choice="required")


@case("Create a session of {} messages", 300)
def _(via: Interfaces, size: int) -> Calls:
    return {"gRPC": via.rpc("CreateSession", messages=chat(size))}


@case("Take a turn after {} messages", 300)
def _(via: Interfaces, size: int) -> Calls:
    return first_token(via, session_id=session(via, size), messages=chat(1))


@case("Take a turn after {} stored responses", 10)
def _(via: Interfaces, size: int) -> Calls:
    body: Fields = {"input": prose(60), "max_output_tokens": 1}
    for _turn in range(size):
        body["previous_response_id"] = json.loads(via.http("/v1/responses", body)())["id"]
    return {
        "HTTP": via.http("/v1/responses", body),
        "HTTP stream": via.http("/v1/responses", body | {"stream": True}),
    }


@case("Append to a session of {} messages", 300)
def _(via: Interfaces, size: int) -> Calls:
    fields = {"session_id": session(via, size), "messages": chat(1), "summary_only": True}
    return {"gRPC": via.rpc("AppendMessages", **fields)}


@case("Get a session of {} messages", 300)
def _(via: Interfaces, size: int) -> Calls:
    session_id = session(via, size)
    return {
        "gRPC": via.rpc("GetSession", session_id=session_id),
        "Command": via.command("sessions", "show", session_id),
    }


@case("Fork a session of {} messages", 300)
def _(via: Interfaces, size: int) -> Calls:
    session_id = session(via, size)
    return {
        "gRPC": via.rpc("ForkSession", session_id=session_id, summary_only=True),
        "Command": via.command("sessions", "fork", session_id),
    }


@case("Fork a session of {} turns", 30)
def _(via: Interfaces, size: int) -> Calls:
    session_id = session(via, 1)
    for _turn in range(size):
        via.rpc("AppendMessages", session_id=session_id, messages=chat(2), summary_only=True)()
    return {"gRPC": via.rpc("ForkSession", session_id=session_id, summary_only=True)}


@case("Delete a session of {} messages", 300)
def _(via: Interfaces, size: int) -> Calls:
    session_id = session(via, size)
    return {
        "gRPC": via.rpc("DeleteSession", session_id=session_id),
        "Command": via.command("sessions", "delete", session_id),
    }


@case("List {} sessions", 300)
def _(via: Interfaces, size: int) -> Calls:
    def list_all() -> list[Any]:
        sessions: list[Any] = []
        page = api.pb.ListSessionsResponse()
        while not sessions or page.next_page_token:
            page = via.rpc("ListSessions", page_size=1000, page_token=page.next_page_token)()
            sessions += page.sessions
        return sessions

    via.rpc("CreateSession")()
    missing = size - len(list_all())
    create = via.server.rpc["CreateSession"].future
    for first in range(0, missing, 64):
        for call in [create(api.pb.CreateSessionRequest()) for _ in range(missing)[first:][:64]]:
            call.result()
    return {"gRPC": list_all, "Command": via.command("sessions")}


@case("Load an adapter of rank {}", 6)
def _(via: Interfaces, size: int) -> Calls:
    path = word()
    Model(SHAPE, "bf16").write_lora(via.folder / "adapters" / path, size, RANDOM.random() / 1000)
    return {
        "gRPC": via.rpc("LoadAdapter", name="late", path=path, replace=True),
        "Command": via.command("adapters", "load", "late", path, "--replace"),
    }
