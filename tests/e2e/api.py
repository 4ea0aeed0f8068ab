"""Parley's API for the tests, from protoc alone: `pb.GenerateRequest`, `pb.FINISH_REASON_STOP`."""

import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

# Read when grpc is imported. Its fork handlers can crash a child before it reaches exec.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

import grpc
import pytest
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    duration_pb2,
    message_factory,
    timestamp_pb2,
    wrappers_pb2,
)

ROOT = Path(__file__).resolve().parents[2]
SERVICE = "parley.v1.Inference"
SERVING, NOT_SERVING = 1, 2
# Each message of grpc.health.v1 is one field, with the same bytes as these.
HealthRequest, HealthResponse = wrappers_pb2.StringValue, wrappers_pb2.Int32Value
Code = grpc.StatusCode


def _compile():
    imports = descriptor_pb2.FileDescriptorSet()
    for module in (duration_pb2, timestamp_pb2):
        module.DESCRIPTOR.CopyToProto(imports.file.add())
    with tempfile.TemporaryDirectory() as folder:
        given, made = Path(folder, "imports"), Path(folder, "api")
        given.write_bytes(imports.SerializeToString())
        command = ["protoc", "-I.", f"--descriptor_set_in={given}", f"--descriptor_set_out={made}"]
        subprocess.run([*command, "parley/v1/inference.proto"], cwd=ROOT / "proto", check=True)
        (file,) = descriptor_pb2.FileDescriptorSet.FromString(made.read_bytes()).file
    return descriptor_pool.Default().AddSerializedFile(file.SerializeToString())


_FILE = _compile()
METHODS = _FILE.services_by_name["Inference"].methods
pb = SimpleNamespace(
    **{
        name: message_factory.GetMessageClass(message)
        for name, message in _FILE.message_types_by_name.items()
    },
    **{value.name: value.number for e in _FILE.enum_types_by_name.values() for value in e.values},
)


class Client:
    """Has each RPC as a method that takes the request's fields: `client.Generate(prompt="Hi")`.

    `client.rpc["Generate"]` is grpcio's own callable, for futures and whole request messages.
    `metadata` goes with each method's call, and `tls` is grpcio's channel credentials.
    """

    def __init__(self, address, metadata=(), tls=None):
        self.address = address
        self.metadata = list(metadata)
        options = {
            "grpc.enable_http_proxy": 0,
            "grpc.use_local_subchannel_pool": 1,
            "grpc.max_receive_message_length": -1,
            "grpc.initial_reconnect_backoff_ms": 100,
            "grpc.max_reconnect_backoff_ms": 200,
        }
        if tls:
            self.channel = grpc.secure_channel(address, tls, list(options.items()))
        else:
            self.channel = grpc.insecure_channel(address, list(options.items()))
        self.rpc = {}
        for method in METHODS:
            self._add(method)
        self._health = self.channel.unary_unary(
            "/grpc.health.v1.Health/Check",
            HealthRequest.SerializeToString,
            HealthResponse.FromString,
        )

    def _add(self, method):
        request, response = (getattr(pb, t.name) for t in (method.input_type, method.output_type))
        streams = method.name == "GenerateStream"
        make = self.channel.unary_stream if streams else self.channel.unary_unary
        rpc = make(f"/{SERVICE}/{method.name}", request.SerializeToString, response.FromString)
        self.rpc[method.name] = rpc

        def call(timeout=120, **fields):
            return rpc(request(**fields), timeout=timeout, metadata=self.metadata)

        setattr(self, method.name, call)

    def health(self, service=SERVICE):
        """SERVING, NOT_SERVING, or None if it cannot be reached. The empty name is liveness."""
        try:
            return self._health(HealthRequest(value=service), timeout=5).value
        except grpc.RpcError:
            return None

    def watch_health(self, service=SERVICE):
        """Each state in turn."""
        watch = self.channel.unary_stream(
            "/grpc.health.v1.Health/Watch",
            HealthRequest.SerializeToString,
            HealthResponse.FromString,
        )
        return (state.value for state in watch(HealthRequest(value=service), timeout=120))

    def replicas(self):
        return list(self.GetStatus().replicas)


def user(content):
    return [pb.Message(role="user", content=content)]


def join(pieces):
    """A stream's pieces as one reply."""
    whole, text, reasoning, calls = pb.GenerateResponse(), "", "", []
    for piece in pieces:
        whole.MergeFrom(piece)
        text += piece.text
        reasoning += piece.reasoning
        for call in piece.tool_calls:
            if call.index == len(calls):
                calls.append(pb.ToolCallPiece(index=call.index, id=call.id, name=call.name))
            calls[call.index].arguments += call.arguments
    whole.text, whole.reasoning = text, reasoning
    del whole.tool_calls[:]
    whole.tool_calls.extend(calls)
    return whole


def fails(code, call, *words):
    """Asserts that `call()` fails with `code` and a message that has each of `words`."""
    with pytest.raises(grpc.RpcError) as caught:
        call()
    assert caught.value.code() == code, caught.value.details()
    for word in words:
        assert word in caught.value.details()
