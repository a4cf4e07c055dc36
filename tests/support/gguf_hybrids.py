"""What `gguf_writer` adds for Qwen3-Next and Qwen3.5, as llama.cpp's converter does."""

import torch

ARCHITECTURES = {
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}


def add_config(writer, config):
    rope, num_heads = config["rope_parameters"], config["linear_num_value_heads"]
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(num_heads)
    writer.add_ssm_inner_size(num_heads * config["linear_value_head_dim"])
    writer.add_full_attention_interval(config["layer_types"].index("full_attention") + 1)
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    if "mrope_section" in rope:
        writer.add_rope_dimension_sections([*rope["mrope_section"], 0])


def converted(tensors, config):
    """From and to (name, tensor), in transformers' names."""
    num_keys, key_dim = config["linear_num_key_heads"], config["linear_key_head_dim"]
    ratio, first_value = config["linear_num_value_heads"] // num_keys, 2 * num_keys * key_dim

    def tiled(x, axis=0):
        if config["model_type"] == "qwen3_next":
            return x
        x = x.unflatten(axis, (num_keys, ratio, -1))
        return x.transpose(axis, axis + 1).flatten(axis, axis + 2)

    for name, x in tensors:
        x = x.float()
        match name.removesuffix(".weight").rpartition(".")[2]:
            case "in_proj_qkvz":
                values = ratio * config["linear_value_head_dim"]
                parts = x.unflatten(0, (num_keys, -1)).split([key_dim, key_dim, values, values], 1)
                *qkv, z = (part.flatten(0, 1) for part in parts)
                yield name.replace("qkvz", "qkv"), torch.cat(qkv)
                yield name.replace("qkvz", "z"), z
            case "in_proj_qkv" | "conv1d":
                yield name, torch.cat([x[:first_value], tiled(x[first_value:])]).squeeze(1)
            case "in_proj_z" | "in_proj_a" | "in_proj_b":
                yield name, tiled(x)
            case "out_proj":
                yield name, tiled(x, 1)
            case "A_log":
                yield name, -tiled(x).exp()
            case "dt_bias":
                yield name.replace("dt_bias", "dt_proj.bias"), tiled(x)
            case part if part.endswith("norm") and "linear_attn" not in name:
                yield name, x + 1
            case _:
                yield name, x
