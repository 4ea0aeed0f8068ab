"""Offers a server twice what it can run and queue, with cancels and slow readers, for a long time.

It starts `parley serve` on loopback, with the tests' tiny model unless one is named, and passes on
any other flags. It fails if a reply changes, a call ends unexpectedly, KV stays held, memory grows,
refusals are slow, or admitted requests slow down. Run it with build/venv/bin/python.
"""

import argparse
import importlib
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/e2e"))
api, programs, usage = map(importlib.import_module, ("api", "programs", "usage"))

COLUMNS = ["Second", "Admitted", "Refused", "First token, ms", "Its p99", "Refusal, ms"]
COLUMNS += ["Its p99", "CPU ms a request", "MiB"]
WINDOWS = 6
PROMPTS = 200
BEHAVIOURS = {"stream": 4, "unary": 2, "session": 2, "cancel": 2, "slow": 1, "deadline": 1}
SLOW_READER_SECONDS = 0.3
RETRY_SECONDS = 0.05
# The last window is compared with the second, by when the caches have filled.
MOST_MEMORY_GROWTH = 1.1
MOST_SLOWDOWN = 1.5
SLOWEST_REFUSAL_SECONDS = 0.1


@dataclass
class Window:
    outcomes: Counter[str] = field(default_factory=Counter)
    first_tokens: list[float] = field(default_factory=list)
    refusals: list[float] = field(default_factory=list)
    mib: float = 0
    cpu_seconds: float = 0


def percentile(seconds: list[float], percent: int) -> float:
    return statistics.quantiles(seconds, n=100)[percent - 1] if len(seconds) > 1 else sum(seconds)


class Clients:
    def __init__(self, server: Any) -> None:
        self.server = server
        self.vocab_size = server.replicas()[0].vocab_size
        self.window = Window()
        self.stopping = threading.Event()
        self.replies: dict[int, list[int]] = {}

    def request(self, index: int) -> dict[str, Any]:
        rng = random.Random(index)
        return {
            "token_ids": rng.choices(range(self.vocab_size), k=rng.randint(1, 300)),
            "max_new_tokens": rng.randint(50, 500),
            "ignore_eos": True,
            "sampling": {"temperature": rng.choice([0, 1]), "seed": index},
        }

    def call(self, behaviour: str, index: int, rng: random.Random) -> None:
        request = self.request(index)
        if behaviour == "unary":
            tokens = list(self.server.Generate(**request).token_ids)
        elif behaviour == "session":
            session_id = self.server.CreateSession().session_id
            try:
                tokens = list(self.server.Generate(session_id=session_id, **request).token_ids)
            finally:
                self.server.DeleteSession(session_id=session_id)
        else:
            start = time.monotonic()
            timeout = rng.uniform(0.001, 0.1) if behaviour == "deadline" else 120
            stream = self.server.GenerateStream(timeout=timeout, **request)
            first = next(stream)
            self.window.first_tokens.append(time.monotonic() - start)
            if behaviour == "cancel":
                stream.cancel()
                return
            time.sleep(SLOW_READER_SECONDS if behaviour == "slow" else 0)
            tokens = list(api.join([first, *stream]).token_ids)
        if self.replies.setdefault(index, tokens) != tokens:
            raise AssertionError(f"request {index} got two different replies")

    def run(self, seed: int) -> None:
        rng = random.Random(seed)
        while not self.stopping.is_set():
            (behaviour,) = rng.choices(list(BEHAVIOURS), list(BEHAVIOURS.values()))
            start = time.monotonic()
            try:
                self.call(behaviour, rng.randrange(PROMPTS), rng)
            except api.grpc.RpcError as error:
                if error.code() == api.Code.RESOURCE_EXHAUSTED:
                    if behaviour != "session":  # That makes two more calls.
                        self.window.refusals.append(time.monotonic() - start)
                    behaviour = "refused"
                    time.sleep(RETRY_SECONDS)
                elif (behaviour, error.code()) != ("deadline", api.Code.DEADLINE_EXCEEDED):
                    raise
            self.window.outcomes[behaviour] += 1


def report(seconds: float, window: Window) -> None:
    refused = window.outcomes["refused"]
    times = [(each, rank) for each in (window.first_tokens, window.refusals) for rank in (50, 99)]
    admitted = window.outcomes.total() - refused
    counts = [seconds, admitted, refused, *(percentile(*each) * 1000 for each in times)]
    cells = [f"{count:,.0f}" for count in counts]
    cells += [f"{window.cpu_seconds * 1000 / max(admitted, 1):.1f}", f"{window.mib:.1f}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def soak(server: Any, seconds: float) -> list[Window]:
    loads = [replica.load for replica in server.replicas()]
    count = 2 * sum(load.max_running_requests + load.max_queued_requests for load in loads)
    clients, windows = Clients(server), []
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    cpu_before = usage.cpu_seconds(server.process.pid)
    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(clients.run, seed) for seed in range(count)]
        try:
            for index in range(WINDOWS):
                failed, _ = wait(futures, seconds / WINDOWS, "FIRST_EXCEPTION")
                for future in failed:
                    future.result()
                windows.append(clients.window)
                clients.window = Window()
                windows[-1].mib = usage.resident_mib(server.process.pid)
                cpu_so_far = usage.cpu_seconds(server.process.pid)
                windows[-1].cpu_seconds, cpu_before = cpu_so_far - cpu_before, cpu_so_far
                report((index + 1) * seconds / WINDOWS, windows[-1])
        finally:
            clients.stopping.set()
    for future in futures:
        future.result()
    return windows


def is_idle(replica: Any) -> bool:
    load = replica.load
    return not (load.running_requests or load.queued_requests or load.kv_active_tokens)


def timed_faults(windows: list[Window]) -> dict[str, bool]:
    early, last = windows[1], windows[-1]
    refusals = [seconds for window in windows for seconds in window.refusals]
    slowest = MOST_SLOWDOWN * percentile(early.first_tokens, 50)
    return {
        "memory grew": last.mib > MOST_MEMORY_GROWTH * early.mib,
        "admitted requests slowed down": percentile(last.first_tokens, 50) > slowest,
        "refusals were slow": percentile(refusals, 99) > SLOWEST_REFUSAL_SECONDS,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=programs.TINY_CHAT)
    parser.add_argument("--seconds", type=float, default=1800)
    parser.add_argument("--untimed", action="store_true", help="judge neither speed nor memory")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder, closing(programs.Programs(Path(folder))) as run:
        server = run.serve(options.model, "--max-running=4", "--max-queued=4", *flags)
        pids = [replica.ranks[0].pid for replica in server.replicas()]
        windows = soak(server, options.seconds)
        programs.wait_for(lambda: all(map(is_idle, server.replicas())), "every KV page to return")
        faults = {
            "a worker restarted": pids != [replica.ranks[0].pid for replica in server.replicas()],
            "a deleted session is left": bool(server.ListSessions().sessions),
            "nothing was refused": not any(window.outcomes["refused"] for window in windows),
        }
    faults |= {} if options.untimed else timed_faults(windows)
    sys.exit("; ".join(fault for fault, found in faults.items() if found) or None)


if __name__ == "__main__":
    main()
