"""Writes PEFT adapters of random weights, of rank 16 on every projection of a Llama.

python -m benchmarks.random_adapter MODEL FOLDER COUNT

It prints them as `--lora-modules` takes them. Each is named by its number.
"""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from sapwood.core.options import EngineOptions
from sapwood.engine.startup.checkpoints import open_checkpoint


def write_adapters(model, folder, count, rank=16, dtype="float16"):
    config, rng = open_checkpoint(EngineOptions(str(model)))[1].config, np.random.default_rng(0)
    width, inner = config["hidden_size"], config["intermediate_size"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {f"self_attn.{x}": (width, kv_width if x in "kv" else width) for x in "qkvo"}
    shapes |= {"mlp.gate": (width, inner), "mlp.up": (width, inner), "mlp.down": (inner, width)}
    values = rng.normal(0, 0.02, 1 << 22).astype(dtype)

    def take(*shape):
        start = rng.integers(len(values) // 2)
        return values[start : start + shape[0] * shape[1]].reshape(shape)

    for index in range(count):
        tensors = {}
        for layer in range(config["num_hidden_layers"]):
            for part, (inputs, outputs) in shapes.items():
                name = f"base_model.model.model.layers.{layer}.{part}_proj.lora"
                tensors[f"{name}_A.weight"] = take(rank, inputs)
                tensors[f"{name}_B.weight"] = take(outputs, rank)
        (own := folder / str(index)).mkdir(parents=True, exist_ok=True)
        save_file(tensors, own / "adapter_model.safetensors")
        (own / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return [f"{index}={folder / str(index)}" for index in range(count)]


if __name__ == "__main__":
    print(*write_adapters(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])))
