#!/usr/bin/env python3
"""What HTTP costs a gateway: CPU time for each event and memory for each stream, and the time for
small and large bodies. The model is the tests' tiny one, so that the gateway has the most to do.
"""

import argparse
import http.client
import json
import os
import resource
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(os.environ.get("PARLEY_TEST_BIN", ROOT / "build/bin"))
MODEL = ROOT / "tests/fixtures/models/tiny-chat"


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def child_named(name: str, parent: int) -> int:
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # It has ended.
            pid, found, fields = path.read_text().partition(f" ({name}) ")
            if found and int(fields.split()[1]) == parent:
                return int(pid)
    raise LookupError(f"process {parent} has no child named {name}")


def post(connection: http.client.HTTPConnection, body: bytes) -> None:
    connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})


def chat(messages: int = 1, text: str = "Hello", **fields: Any) -> bytes:
    return json.dumps(
        {"messages": [{"role": "user", "content": text}] * messages, **fields}
    ).encode()


def measure_streams(address: str, gateway: int, streams: int, tokens: int) -> None:
    cpu, memory = cpu_seconds(gateway), resident_mib(gateway)
    connections = [http.client.HTTPConnection(address) for _ in range(streams)]
    for connection in connections:
        post(connection, chat(stream=True, max_tokens=tokens, ignore_eos=True, temperature=1))
    bodies = [connection.getresponse().read() for connection in connections]
    assert all(body.endswith(b"data: [DONE]\n\n") for body in bodies), bodies[-1][-300:]
    events = sum(body.count(b"\n\n") for body in bodies)
    print(
        f"{streams} streams, {events} events: {(cpu_seconds(gateway) - cpu) / events * 1e6:.0f} us "
        f"of CPU an event, {(resident_mib(gateway) - memory) / streams * 1024:.0f} KiB a stream"
    )


def measure_body(address: str, gateway: int, name: str, body: bytes, repeats: int) -> None:
    connection, times = http.client.HTTPConnection(address), []
    cpu = cpu_seconds(gateway)
    for _ in range(repeats):
        start = time.perf_counter()
        post(connection, body)
        response = connection.getresponse()
        response.read()
        times.append(time.perf_counter() - start)
    print(
        f"{name}: status {response.status} in {statistics.median(times) * 1e3:.2f} ms, "
        f"with {(cpu_seconds(gateway) - cpu) / repeats * 1e3:.2f} ms of the gateway's CPU"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=100)
    options = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as folder:
        command = [str(BIN / "parley"), "serve", str(MODEL), "--device=cpu"]
        command += ["--listen=127.0.0.1:0", "--http=127.0.0.1:0", f"--store=sqlite:{folder}/db"]
        command += [f"--max-queued={options.streams}", "--log-calls=none", "--threads=1"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout is not None
                address = server.stdout.readline().partition("http=")[2].strip()
                gateway = child_named("parley-gateway", server.pid)
                measure_streams(address, gateway, options.streams, options.tokens)
                measure_body(address, gateway, "One token", chat(max_tokens=1), 500)
                measure_body(address, gateway, "16,000 messages", chat(16_000), 10)
                measure_body(address, gateway, "30 MB of text", chat(text="a b" * 10**7), 3)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
