"""Times the CPU back end beside llama.cpp, on random weights of the same shapes and sizes.

Both run with no server and the same threads, and keep the output head in 16 bits. Needs
build/bin/cpu_steps, and llama-bench and llama-batched-bench built for this machine.
The 8B shape in 16 bits needs 17 GB of memory, and as much in the temporary folder.
"""

import argparse
import json
import os
import random
import re
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SHAPES = {"135m": "smollm2-135m", "1b": "llama-1b", "8b": "llama-8b"}
# Parley's --quantization, and the GGUF type's number and bytes of codes for 32 weights.
KINDS = {"4": ("int4", 2, 16), "8": ("llm-int8", 8, 32), "16": ("none", 1, 0)}
CASES = ["decode at 128", "prefill of 256", "16 decoding at 128"]


def gguf_text(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def random_blocks(bits: str) -> tuple[bytes, int]:
    """Bytes to repeat through a matrix, and how many of them 32 weights take."""
    generator = random.Random(0)
    if not (code_bytes := KINDS[bits][2]):
        return b"".join(struct.pack("<e", generator.gauss(0, 0.02)) for _ in range(32 * 2003)), 64
    scale = 0.05 / 2 ** int(bits)
    blocks = (
        struct.pack("<e", generator.choice([scale, -scale])) + generator.randbytes(code_bytes)
        for _ in range(2003)
    )
    return b"".join(blocks), 2 + code_bytes


def write_gguf(config: dict[str, Any], bits: str, path: Path) -> None:
    width, mlp = config["hidden_size"], config["intermediate_size"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    numbers = {
        "vocab_size": config["vocab_size"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": width,
        "feed_forward_length": mlp,
        "block_count": config["num_hidden_layers"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
    }
    settings = [gguf_text(f"llama.{k}") + struct.pack("<II", 4, v) for k, v in numbers.items()]
    settings.append(
        gguf_text("llama.attention.layer_norm_rms_epsilon") + struct.pack("<If", 6, 1e-5)
    )
    for key, text in (("general.architecture", "llama"), ("tokenizer.ggml.model", "no_vocab")):
        settings.append(gguf_text(key) + struct.pack("<I", 8) + gguf_text(text))

    fills = {kind: random_blocks(kind) for kind in ("16", bits)}
    directory: list[bytes] = []
    contents: list[tuple[bytes, int]] = []

    def add(name: str, inputs: int, outputs: int = 1, kind: str | None = None) -> None:
        fill, block_bytes = fills[kind] if kind else (struct.pack("<f", 1) * inputs, 128)
        offset = sum(size for _, size in contents)
        place = struct.pack("<IQQIQ", 2, inputs, outputs, KINDS[kind][1] if kind else 0, offset)
        directory.append(gguf_text(f"{name}.weight") + place)
        contents.append((fill, inputs * outputs // 32 * block_bytes))

    for table in ["token_embd"] if config["tie_word_embeddings"] else ["token_embd", "output"]:
        add(table, width, config["vocab_size"], "16")
    add("output_norm", width)
    for layer in range(config["num_hidden_layers"]):
        for name in ("attn_norm", "ffn_norm"):
            add(f"blk.{layer}.{name}", width)
        widths = {"attn_q": width, "attn_k": kv_width, "attn_v": kv_width, "attn_output": width}
        for name, outputs in (widths | {"ffn_gate": mlp, "ffn_up": mlp}).items():
            add(f"blk.{layer}.{name}", width, outputs, bits)
        add(f"blk.{layer}.ffn_down", mlp, width, bits)

    with path.open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, len(directory), len(settings)))
        file.write(b"".join(settings + directory))
        file.write(bytes(-file.tell() % 32))  # Every tensor's size is a multiple of that already.
        for fill, size in contents:
            file.writelines([fill] * (size // len(fill)) + [fill[: size % len(fill)]])
        os.fsync(file.fileno())  # So that the writing does not go on under the timing.


def output_of(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


def time_llama_cpp(folder: Path, model: Path, threads: int, repeats: int) -> list[float]:
    def records(program: str, options: str) -> list[dict[str, Any]]:
        lines = output_of(folder / program, "-m", model, "-t", threads, *options.split())
        return [json.loads(line) for line in lines.splitlines() if line.startswith("{")]

    steps = 4 * repeats
    prefill = records("llama-bench", f"-p 256 -n 0 -r {repeats} -o jsonl")[0]
    # The program may exit before its log has printed the last case, so that one is a spare.
    single, batch, *_ = records(
        "llama-batched-bench",
        f"-c 4096 -npp 128 -pps -ntg {steps} -npl 1,16,1 --output-format jsonl",
    )
    return [single["speed_tg"], prefill["avg_ts"], batch["speed_tg"]]


def time_parley(program: Path, shape: Path, bits: str, threads: int) -> list[float]:
    text = output_of(program, shape, KINDS[bits][0], "--threads", threads)
    speeds = dict(re.findall(r"^ +(.*?) +([\d.]+) tokens/s", text, re.MULTILINE))
    return [float(speeds[case]) for case in CASES]


def best_of(runs: list[list[float]]) -> list[float]:
    return [max(speeds) for speeds in zip(*runs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the folder of llama.cpp's programs")
    rows = [f"{shape}-{bits}" for shape in SHAPES for bits in KINDS]
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--cpu-steps", type=Path, default=ROOT / "build/bin/cpu_steps")
    parser.add_argument("--rounds", type=int, default=1, help="take turns, and keep each best")
    options = parser.parse_args()
    print("Tokens a second: Parley / llama.cpp (ratio)\n")
    print(f"| Shape | Bits | {' | '.join(CASES)} |\n{'|---' * (2 + len(CASES))}|")
    for row in options.rows:
        size, bits = row.split("-")
        shape = ROOT / "benchmarks/shapes" / SHAPES[size]
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder) / "model.gguf"
            write_gguf(json.loads((shape / "config.json").read_text()), bits, model)
            repeats = {"135m": 8, "1b": 2, "8b": 1}[size]
            their_runs, our_runs = [], []
            for _ in range(options.rounds):
                their_runs.append(
                    time_llama_cpp(options.llama_cpp, model, options.threads, repeats)
                )
                our_runs.append(time_parley(options.cpu_steps, shape, bits, options.threads))
        ours, theirs = best_of(our_runs), best_of(their_runs)
        cells = [f"{a:,.1f} / {b:,.1f} ({a / b:.2f})" for a, b in zip(ours, theirs, strict=True)]
        print(f"| {size.upper()} | {bits} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
