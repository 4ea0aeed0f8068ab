"""Times each feature through each interface, at a usual size and at ten times that.

The model has one tiny layer of random weights and a short window, so nearly all of the time is the
server's own, and none of it needs to grow faster than the input. Every input is new to the server
unless its row says otherwise. Run it with build/venv/bin/python after scripts/test.
"""

import argparse
import json
import re
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from feature_calls import INTERFACES, Interfaces, programs
from feature_cases import CASES, SHAPE, Case
from table_models import Model

# Ten times the input may take this many times as long: caches and sorting allow a little.
MOST_GROWTH = 15


def serve(started: Any, tokenizer: Path) -> Interfaces:
    folder: Path = started.folder
    model = Model(SHAPE, "bf16")
    words = json.loads((tokenizer / "tokenizer.json").read_text())
    added = [token["id"] for token in words["added_tokens"]]
    model.config["vocab_size"] = 1 + max(*words["model"]["vocab"].values(), *added)
    model.write(folder)
    model.write_lora(folder / "lora")
    (folder / "adapters").mkdir()
    flags = ["--random-weights", "--device=cpu", "--threads=1", "--log-calls=none"]
    flags += [
        f"--tokenizer={tokenizer}",
        f"--chat-template={programs.TINY_CHAT}/chat_template.jinja",
    ]
    flags += [f"--adapter=lora={folder}/lora", f"--adapter-dir={folder}/adapters"]
    flags += ["--adapter-mib=16", "--kv-cache-tokens=524288", "--kv-host-mib=0"]
    return Interfaces(started.serve(folder, *flags), folder)


def best_milliseconds(via: Interfaces, case: Case, size: int, repeats: int) -> dict[str, float]:
    """By interface. Each call gets an input of its own."""
    times: dict[str, list[float]] = {}
    calls = case.prepare(via, size)
    for interface in list(calls) * repeats:
        call = (calls or case.prepare(via, size))[interface]
        calls = {}
        start = time.perf_counter()
        call()
        times.setdefault(interface, []).append(1000 * (time.perf_counter() - start))
    return {interface: min(each) for interface, each in times.items()}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}"


def measure(via: Interfaces, case: Case, scale: float, repeats: int) -> float:
    """Prints the case's row, and returns its worst growth."""
    size = max(1, round(case.size * scale))
    usual, large = (best_milliseconds(via, case, each, repeats) for each in (size, 10 * size))
    cells = [f"{number(usual[i])} / {number(large[i])}" if i in usual else "" for i in INTERFACES]
    print(f"| {case.name.format(f'{size:,}')} | {' | '.join(cells)} |", flush=True)
    return max(large[interface] / usual[interface] for interface in usual)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="a folder with a tokenizer.json, as SmolLM2's")
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--repeats", type=int, default=3, help="the best of this many is shown")
    options = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as folder,
        closing(programs.Programs(Path(folder))) as started,
    ):
        start = time.perf_counter()
        via = serve(started, options.tokenizer.resolve())
        print(f"Ready in {time.perf_counter() - start:.2f} s. In ms, at the size / ten times it:\n")
        print(f"| Case | {' | '.join(INTERFACES)} |\n|---|{'---:|' * len(INTERFACES)}")
        growths = {
            case.name.format("N"): measure(via, case, options.scale, options.repeats)
            for case in CASES
            if re.search(options.only, case.name)
        }
        via.server.log_path.write_text("")
    for name, growth in growths.items():
        if growth > MOST_GROWTH:
            print(f"{name}: ten times the size took {growth:.0f} times as long")


if __name__ == "__main__":
    main()
