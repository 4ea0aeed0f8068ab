"""One request, as each of Parley's interfaces takes it. Each call raises unless it succeeds."""

import http.client
import importlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/e2e"))
api, programs = map(importlib.import_module, ("api", "programs"))

INTERFACES = ("gRPC", "gRPC stream", "HTTP", "HTTP stream", "Command")
Fields = dict[str, Any]
Calls = dict[str, Callable[[], object]]  # By interface.


def openai_request(fields: Fields) -> tuple[str, Fields] | None:
    """The path and body for a GenerateRequest's fields, if the API has them all."""
    chat = "messages" in fields
    body: Fields = {}
    for name, value in fields.items():
        match name:
            case "messages" | "prompt" | "stop" | "ignore_eos" | "tool_choice":
                body[name] = value
            case "token_ids":
                body["prompt"] = value
            case "max_new_tokens":
                body["max_tokens"] = value
            case "adapter":
                body["model"] = value
            case "sampling":
                body |= value
            case "return_logprobs":
                body["logprobs"] = fields.get("top_logprobs", 0) if not chat else True
            case "top_logprobs":
                body |= {name: value} if chat else {}
            case "json_schema" | "regex" | "choices":
                kind = {"json_schema": "json", "choices": "choice"}.get(name, name)
                body["structured_outputs"] = {kind: json.loads(value) if kind == "json" else value}
            case "tools":
                body[name] = [{"type": "function", "function": each} for each in plain_tools(value)]
            case _:
                return None
    return "/v1/chat/completions" if chat else "/v1/completions", body


def plain_tools(tools: list[Fields]) -> list[Fields]:
    return [tool | {"parameters": json.loads(tool["parameters"])} for tool in tools]


class Interfaces:
    def __init__(self, server: Any, folder: Path) -> None:
        self.server, self.folder = server, folder
        self.connection = http.client.HTTPConnection(server.http)

    def rpc(self, name: str, /, **fields: Any) -> Callable[[], Any]:
        request = getattr(api.pb, f"{name}Request")(**fields)
        return partial(self.server.rpc[name], request)

    def http(self, path: str, body: Fields | None = None, method: str = "") -> Callable[[], bytes]:
        data = None if body is None else json.dumps(body).encode()

        def call() -> bytes:
            verb = method or ("GET" if data is None else "POST")
            self.connection.request(verb, path, data, {"Content-Type": "application/json"})
            response = self.connection.getresponse()
            reply = response.read()
            if response.status != 200 or b'data: {"error"' in reply:
                raise RuntimeError(f"{path} gave {response.status}: {reply[-300:]!r}")
            return reply

        return call

    def command(self, *arguments: object, stdin: str = "") -> Callable[[], object]:
        command = [programs.BIN / "parley", *map(str, arguments), f"--server={self.server.address}"]
        return partial(
            subprocess.run, command, input=stdin.encode(), stdout=subprocess.DEVNULL, check=True
        )

    def generate(self, **fields: Any) -> Calls:
        """Every interface that can make this GenerateRequest."""
        request = api.pb.GenerateRequest(**fields)
        calls: Calls = {
            "gRPC": partial(self.server.rpc["Generate"], request),
            "gRPC stream": lambda: list(self.server.rpc["GenerateStream"](request)),
        }
        if found := openai_request(fields):
            path, body = found
            calls["HTTP"] = self.http(path, body)
            calls["HTTP stream"] = self.http(path, body | {"stream": True})
        if command := self.generate_command(fields):
            calls["Command"] = command
        return calls

    def generate_command(self, fields: Fields) -> Callable[[], object] | None:
        flags, text = [], ""
        for name, value in fields.items():
            flag = "--" + name.replace("_", "-")
            match name:
                case "prompt":
                    text = value
                case "messages" if len(value) == 1:
                    text = value[0]["content"]
                    flags.append("--chat")
                case "session_id":
                    flags.append(f"--session={value}")
                case "max_new_tokens" | "adapter" | "regex" | "tool_choice":
                    flags.append(f"{flag}={value}")
                case "ignore_eos":
                    flags += [flag] if value else []
                case "return_logprobs":
                    flags += ["--logprobs", "--json"]
                case "sampling":
                    flags += [f"--{key.replace('_', '-')}={each}" for key, each in value.items()]
                case "stop" | "choices":
                    flags += [f"{flag.removesuffix('s')}={each}" for each in value]
                case "json_schema":
                    flags.append(f"{flag}={self.file_with(value)}")
                case "tools":
                    flags.append(f"{flag}={self.file_with(json.dumps(plain_tools(value)))}")
                case _:
                    return None
        return self.command("generate", *flags, stdin=text)

    def file_with(self, text: str) -> str:
        with tempfile.NamedTemporaryFile("w", dir=self.folder, delete=False) as file:
            file.write(text)
        return file.name
