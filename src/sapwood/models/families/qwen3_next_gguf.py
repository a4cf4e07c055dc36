"""The GGUF layout that Qwen3-Next and Qwen3.5 share."""

from sapwood.core.weight import Weight
from sapwood.models.config import Config
from sapwood.models.gguf_layout import GgufLayout, Settings
from sapwood.models.layers.attention import read_head_sizes
from sapwood.models.layers.delta_net import is_linear_attention, read_delta_net_sizes

TENSOR_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "linear_attn.in_proj_qkvz",  # In older files of Qwen3-Next.
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
}
CONFIG_KEYS = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_value_width": "ssm.inner_size",
    "full_attention_interval": "full_attention_interval",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "mrope_section": "rope.dimension_sections",
}


def hybrid_layout(architecture: str) -> GgufLayout:
    return GgufLayout(
        architecture, TENSOR_NAMES, CONFIG_KEYS, _complete_config, _parts, reads_adapters=False
    )


def _complete_config(config: Settings, unread: Settings) -> None:
    sizes = Config(config)
    value_width, num_heads = sizes.size("linear_value_width"), sizes.size("linear_num_value_heads")
    config["linear_value_head_dim"] = value_width // num_heads
    if isinstance(unread.get("attention.recurrent_layers"), list):
        listed = unread.pop("attention.recurrent_layers")
        config["layer_types"] = ["linear_attention" if x else "full_attention" for x in listed]


def _parts(name: str, weight: Weight, config: Config) -> dict[str, int] | None:
    sizes = read_delta_net_sizes(config)
    match name.split(".")[1:3]:
        case [_, "attn_qkv_gate"]:
            return {"attn_qkv": sizes.qkv_width, "attn_gate": sizes.value_width}
        case [_, "ssm_beta_alpha"]:
            return dict.fromkeys(("ssm_beta", "ssm_alpha"), sizes.num_value_heads)
        case [index, "attn_qkv"] if not is_linear_attention(config, int(index)):  # --fuse-qkv
            _, q_width, kv_width = read_head_sizes(config)
            return {"attn_q": 2 * q_width, "attn_k": kv_width, "attn_v": kv_width}
    return None
