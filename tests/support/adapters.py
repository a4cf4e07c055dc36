"""Adapters that PEFT makes and runs."""

import gguf
import peft
import torch
from safetensors.torch import load_file

from tests.support.tiny import reference_model


def save_adapter(base, folder, seed=0, size=0.3, **settings):
    """Returns the reference model with it applied."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(
        **{"r": 8, "lora_alpha": 12, "target_modules": "all-linear"} | settings
    )
    model = peft.get_peft_model(reference_model(base), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=size / parameter.shape[1] ** 0.5)
    model.save_pretrained(folder)
    return model.eval()


def convert_adapter(folder, out, alpha=12, num_heads=(6, 2)):
    """As llama.cpp stores one for a Llama: Q's and K's rows are in the model file's order."""
    writer, names = (
        gguf.GGUFWriter(out, "llama"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2),
    )
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    for name, tensor in load_file(folder / "adapter_model.safetensors").items():
        module, half = name.removeprefix("base_model.model.").split(".lora_")
        if half[0] == "B" and module.endswith(("q_proj", "k_proj")):
            count = num_heads[module.endswith("k_proj")]
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(f"{names.get_name(module)}.weight.lora_{half[0].lower()}", tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out
