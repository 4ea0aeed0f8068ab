"""Model shapes and weight formats for benchmarks, and the most that an H100 can do with them."""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parent / "shapes"
SHAPES = {"8b": "llama-8b", "1b": "llama-1b", "70b": "llama-70b"} | {
    name: name for name in ("qwen2.5-7b", "qwen3-32b", "qwen3-30b-a3b", "llama2-13b", "opt-6.7b")
}
# Measured on one H100 80GB HBM3: memory, and large products in NVIDIA's libraries.
BYTES_A_SECOND = 3096e9
OPERATIONS_A_SECOND = {16: 725e12, 8: 1246e12}


@dataclass(frozen=True)
class Format:
    weight_bits: float  # With the scales and zero points.
    product_bits: int = 16
    config: dict[str, Any] = field(default_factory=dict)  # The quantization_config.
    torch_name: str | None = None  # The nearest format of the PyTorch baseline.


FORMATS = {
    "w4": Format(4.125, 16, {"quant_method": "gptq"}, "int4"),
    "fp8": Format(8, 8, {"quant_method": "fp8", "activation_scheme": "static"}, "fp8-static"),
    "int8": Format(8, 8, {"quant_method": "smoothquant", "activation_scheme": "static"}, "int8"),
    "bf16": Format(16, torch_name="bf16"),
    "fp8-per-token": Format(8, 8, {"quant_method": "fp8"}, "fp8"),
    "int8-per-token": Format(8, 8, {"quant_method": "smoothquant"}, "int8"),
    "act-order": Format(4.125, 16, {"quant_method": "gptq", "desc_act": True}),
    "llm-int8": Format(8, 8, {"quant_method": "bitsandbytes", "load_in_8bit": True}),
    "nf4": Format(4.25, 16, {"quant_method": "bitsandbytes", "load_in_4bit": True}),
    "block-fp8": Format(8, 16, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
}


class Model:
    def __init__(self, shape: str, form: str) -> None:
        self.format = FORMATS[form]
        name = SHAPES.get(shape, shape)
        self.config = config = json.loads((FOLDER / name / "config.json").read_text())
        self.layers: int = config["num_hidden_layers"]
        self.hidden: int = config["hidden_size"]
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim", self.hidden // heads)
        self.queries: int = heads * head_size
        self.keys: int = config.get("num_key_value_heads", heads) * head_size
        mlp = 2 * config["ffn_dim"] if "ffn_dim" in config else 3 * config["intermediate_size"]
        self.experts: int = config.get("num_experts", 0)
        self.chosen_experts: int = config.get("num_experts_per_tok", 0)
        expert = 3 * config.get("moe_intermediate_size", 0)
        self.expert_weights: int = self.layers * self.hidden * expert
        if self.experts:
            mlp = self.chosen_experts * expert + self.experts
        # Those that one token uses.
        self.layer_weights: int = self.layers * self.hidden * (2 * (self.queries + self.keys) + mlp)
        self.head_weights: int = config["vocab_size"] * self.hidden

    def write(self, folder: Path) -> None:
        """All that --random-weights needs."""
        declared = {"quantization_config": self.format.config} if self.format.config else {}
        (folder / "config.json").write_text(json.dumps(self.config | declared))

    def write_lora(self, folder: Path, rank: int = 16, value: float = 2**-10) -> None:
        """A LoRA on the queries and values, as PEFT makes by default, with one value throughout."""
        header, size = {}, 0
        for layer in range(self.layers):
            for module, outputs in (("q_proj", self.queries), ("v_proj", self.keys)):
                name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
                for part, shape in (("A", (rank, self.hidden)), ("B", (outputs, rank))):
                    offsets = [size, size := size + 2 * shape[0] * shape[1]]
                    tensor = {"dtype": "F16", "shape": shape, "data_offsets": offsets}
                    header[f"{name}.lora_{part}.weight"] = tensor
        text = json.dumps(header).encode()
        data = struct.pack("<Q", len(text)) + text + struct.pack("<e", value) * (size // 2)
        folder.mkdir()
        (folder / "adapter_model.safetensors").write_bytes(data)
        config = {"peft_type": "LORA", "r": rank, "target_modules": ["q_proj", "v_proj"]}
        (folder / "adapter_config.json").write_text(json.dumps(config))

    def decode_limit(self, batch: int, context: int) -> float:
        """Tokens a second, if a step only read its bytes or only did its products."""
        kv_bytes = batch * context * self.layers * 2 * self.keys * 2
        weights: float = self.layer_weights
        if self.experts:  # As many as evenly spread tokens choose.
            read = self.experts * (1 - (1 - self.chosen_experts / self.experts) ** batch)
            weights += (read - self.chosen_experts) * self.expert_weights
        weight_bytes = weights * self.format.weight_bits / 8 + 2 * self.head_weights
        products = 2 * batch * self.layer_weights / OPERATIONS_A_SECOND[self.format.product_bits]
        return batch / max((weight_bytes + kv_bytes) / BYTES_A_SECOND, products)

    def prefill_limit(self, tokens: int) -> float:
        operations = 2 * self.layer_weights + 2 * self.layers * self.queries * tokens
        return OPERATIONS_A_SECOND[self.format.product_bits] / operations
