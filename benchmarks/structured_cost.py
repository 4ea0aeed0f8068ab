"""Measures what a JSON schema costs in decode speed, against the same requests without one.

Usage: structured_cost.py [--batches 1,16,64] [--tokens 256] MODEL [parley-worker's flags]
The model needs a tokenizer. Run it with build/venv/bin/python after scripts/test.
"""

import argparse
import importlib
import json
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/e2e"))
api, programs = map(importlib.import_module, ("api", "programs"))

PERSON = {
    "name": {"type": "string"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["engineer", "teacher", "doctor"]},
    "city": {"type": "string", "maxLength": 30},
    "skills": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
}
# It has more items than any run has tokens, so that every reply ends for length.
PEOPLE = {"items": {"properties": PERSON, "required": list(PERSON)}, "minItems": 100}


def tokens_a_second(worker: Any, batch: int, tokens: int, temperature: float, **form: Any) -> float:
    requests = [
        api.pb.GenerateRequest(
            prompt="Some people, as JSON: ",
            sampling=api.pb.Sampling(temperature=temperature, seed=seed),
            max_new_tokens=tokens,
            **form,
        )
        for seed in range(batch)
    ]
    start = time.perf_counter()
    calls = [worker.rpc["Generate"].future(request) for request in requests]
    generated: int = sum(call.result().usage.generated_tokens for call in calls)
    assert generated == batch * tokens
    return generated / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", default="1,16,64")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("worker", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    forms: list[dict[str, Any]] = [{"ignore_eos": True}, {"json_schema": json.dumps(PEOPLE)}]

    with tempfile.TemporaryDirectory() as folder, closing(programs.Programs(Path(folder))) as run:
        # Guesses would speed up only the plain requests, by as much as the text happens to repeat.
        settings = {"PARLEY_KV_CACHE_TOKENS": "65536", "PARLEY_SPECULATION": "off"}
        worker = run.worker(*options.worker, env=settings)
        print("| Batch | Tokens/s, plain | With a schema | Cost | First run with it |")
        for batch in map(int, options.batches.split(",")):
            runs = [
                [
                    tokens_a_second(worker, batch, options.tokens, options.temperature, **form)
                    for form in forms
                ]
                for _ in range(1 + options.repeats)
            ]
            plain, held = map(statistics.median, zip(*runs[1:], strict=True))
            cost, first = 1 - held / plain, runs[0][1]
            print(f"| {batch} | {plain:.0f} | {held:.0f} | {cost:.1%} | {first:.0f} |", flush=True)
        worker.log_path.write_text("")


if __name__ == "__main__":
    main()
