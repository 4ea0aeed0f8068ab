"""Runs the real programs, on loopback and free ports.

PARLEY_TEST_BIN is their folder (build/bin) and PARLEY_TEST_DEVICE their --device (cpu).
"""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from api import ROOT, SERVING, Client, pb

BIN = Path(os.environ.get("PARLEY_TEST_BIN", ROOT / "build/bin")).resolve()
DEVICE = os.environ.get("PARLEY_TEST_DEVICE", "cpu")
TINY_CHAT = ROOT / "tests/fixtures/models/tiny-chat"


def wait_for(condition, what, timeout=60, interval=0.02):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(interval)
    return value


def running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def hub_model(name):
    """Returns `name`, or skips the test if that model is not in the hub cache and cannot be had."""
    home = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"))
    cache = Path(os.environ.get("HF_HUB_CACHE", home / "hub"))
    pattern = f"models--{name.replace('/', '--')}/snapshots/*/*.safetensors"
    if not any(cache.glob(pattern)):
        command = [BIN / "parley", "check", name, f"--device={DEVICE}"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=900)
        if not any(cache.glob(pattern)):
            pytest.skip(f"{name} cannot be downloaded: {result.stderr.strip()[-300:]}")
    return name


class Server(Client):
    """One running program, and a client of it."""

    def __init__(self, command, log_path, env, listen):
        self.command, self.log_path, self.env = command, log_path, env
        self.address = listen
        self.process = None

    def start(self):
        """Starts it, or starts it again at the same address. `parley serve` is then ready."""
        self.log_path.touch()
        earlier = len(self.log())
        with self.log_path.open("ab") as log:
            command = [*self.command, f"--listen={self.address}"]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self.env)
        announcement = re.compile(r"^(?:listening |ready grpc=)(\S+)\s", re.MULTILINE)
        found = self._wait(lambda: announcement.search(self.log()[earlier:]), "its address")
        if not hasattr(self, "channel"):
            super().__init__(found[1])
        return self

    @property
    def http(self):
        """The address of a gateway's OpenAI API."""
        announcement = re.compile(r"^(?:http |ready .* http=)(\S+)\n", re.MULTILINE)
        return self._wait(lambda: announcement.findall(self.log()), "its HTTP address")[-1]

    def _wait(self, condition, what):
        def check():
            assert self.process.poll() is None, f"{self.command} ended:\n{self.log()}"
            return condition()

        return wait_for(check, what, timeout=300)

    def wait_ready(self, replicas=1):
        def ready():
            if self.health() != SERVING:
                return False
            return sum(r.state == pb.REPLICA_STATE_READY for r in self.replicas()) >= replicas

        self._wait(ready, f"{replicas} ready replicas")
        return self

    def log(self):
        return self.log_path.read_text(errors="replace")

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Sends SIGTERM, and returns the exit code."""
        self.signal(signal.SIGTERM)
        return self.process.wait(60)


class Programs:
    """Starts programs and kills them afterwards. Their workers share a SQLite store by default."""

    def __init__(self, folder):
        self.folder = folder
        self.store = f"sqlite:{folder}/sessions.db"
        self.servers = []

    def environment(self, env=None):
        """The defaults are given here, so that any flag overrides them."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PARLEY_")}
        defaults = {
            "PARLEY_DEVICE": DEVICE,
            "PARLEY_HTTP": "127.0.0.1:0",
            "PARLEY_STORE": self.store,
            "PARLEY_KV_CACHE_TOKENS": "16384",
            "PARLEY_KV_HOST_MIB": "64",
        }
        return inherited | defaults | (env or {})

    def _start(self, program, arguments, env, listen="127.0.0.1:0"):
        log_path = self.folder / f"{program}-{len(self.servers)}.log"
        command = [BIN / program, *map(str, arguments)]
        self.servers.append(Server(command, log_path, self.environment(env), listen))
        return self.servers[-1].start()

    def serve(self, model=TINY_CHAT, *flags, env=None):
        return self._start("parley", ["serve", model, *flags], env)

    def worker(self, model=TINY_CHAT, *flags, env=None, wait=True, listen="127.0.0.1:0"):
        worker = self._start("parley-worker", [model, *flags], env, listen)
        return worker.wait_ready() if wait else worker

    def gateway(self, replicas, *flags, env=None, wait=True, listen="127.0.0.1:0"):
        """`replicas` are workers, real or fake."""
        listed = [f"--replica={replica.address}" for replica in replicas]
        gateway = self._start("parley-gateway", [*listed, *flags], env, listen)
        return gateway.wait_ready(len(replicas)) if wait else gateway

    def run(self, *arguments, program="parley", stdin="", env=None):
        """Runs a command to its end, and returns its CompletedProcess."""
        return subprocess.run(
            [BIN / program, *map(str, arguments)],
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            env=self.environment(env),
            timeout=300,
        )

    def close(self):
        for server in self.servers:
            server.kill()
            if hasattr(server, "channel"):
                server.channel.close()
            # pytest shows it if the test failed.
            print(f"--- {server.log_path}\n{server.log()[-4000:]}", file=sys.stderr)
