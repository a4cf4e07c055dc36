"""Granite with experts, and Granite 4, most of whose layers are Mamba-2 in its H models."""

from dataclasses import replace

from sapwood.models.families.granite import Granite, complete_granite_config
from sapwood.models.families.hybrid_gguf import MAMBA_KEYS, add_layer_types, mamba_tensor_names
from sapwood.models.gguf_layout import GgufLayout, Settings
from sapwood.models.layers.decoder import FeedForward, Mixer
from sapwood.models.layers.mamba import read_mamba
from sapwood.models.layers.mlp import DenseMlp, read_gated_mlp, read_stacked_mlp
from sapwood.models.layers.moe import MoeWithSharedExpert, read_moe
from sapwood.models.scope import Scope

SHARED_SIZE = "shared_intermediate_size"
MAMBA_TYPES = ("linear_attention", "mamba")
MOE_LAYOUT = GgufLayout(
    "granitemoe",
    tensor_names={
        "ffn_gate_inp": "block_sparse_moe.router",
        **{f"ffn_{x}": f"shared_mlp.{x}_proj" for x in ("gate", "up", "down")},
        **{f"ffn_{x}_shexp": f"shared_mlp.{x}_proj" for x in ("gate", "up", "down")},
    },
    config_keys={SHARED_SIZE: "expert_shared_feed_forward_length"},
    complete_config=complete_granite_config,
    experts_name="block_sparse_moe.experts",
    permutes_qk=True,
)


def _complete_hybrid_config(config: Settings, unread: Settings) -> None:
    add_layer_types(config, "linear_attention")
    has_rope = unread.pop("rope.scaling.finetuned", True)
    config |= {"position_embedding_type": "rope" if has_rope else "nope", "mamba_conv_bias": False}
    config.setdefault("num_experts", 0)
    config.setdefault(SHARED_SIZE, 0)
    complete_granite_config(config, unread)


class GraniteMoe(Granite):
    model_types = ["granitemoe", "granitemoeshared"]
    gguf = MOE_LAYOUT
    aliases = {"num_local_experts": "num_experts"}
    defaults = {"num_experts": 8, "num_experts_per_tok": 2}

    def read_mlp(self, scope: Scope) -> FeedForward:
        """Experts, an MLP that every token passes through, or both."""
        if not self.config.size("num_experts", least=0):
            return _read_shared_mlp(scope / "shared_mlp")
        routed = read_moe(scope / "block_sparse_moe", "intermediate_size", renormalizes=True)
        if not self.config.get(SHARED_SIZE):
            return routed
        return MoeWithSharedExpert(routed, _read_shared_mlp(scope / "shared_mlp"))


class GraniteMoeHybrid(GraniteMoe):
    model_types = ["granitemoehybrid"]
    gguf = replace(
        MOE_LAYOUT,
        architecture="granitehybrid",
        tensor_names={**MOE_LAYOUT.tensor_names, **mamba_tensor_names("mamba")},
        config_keys={**MOE_LAYOUT.config_keys, **MAMBA_KEYS},
        complete_config=_complete_hybrid_config,
    )
    can_embed = False  # An encoder's batches carry no recurrent state.
    aliases = {**GraniteMoe.aliases, "layers_block_type": "layer_types"}
    defaults = {
        **GraniteMoe.defaults,
        **{SHARED_SIZE: 1024, "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256},
        **{"mamba_d_conv": 4, "mamba_expand": 2, "mamba_conv_bias": True},
    }

    def read_mixer(self, scope: Scope, index: int) -> Mixer:
        config = self.config
        has_rope = config.get("position_embedding_type") == "rope"
        config.get("attention_multiplier")  # The audit allows it even if no layer attends.
        kind = config.layer_type(index, (*MAMBA_TYPES, "full_attention", "attention"))
        if kind and kind not in MAMBA_TYPES:
            return self.read_attention(scope, self.rope if has_rope else None)
        inner = config.size("mamba_d_ssm", config.size("mamba_expand") * self.width)
        return read_mamba(scope / "mamba", inner)


def _read_shared_mlp(scope: Scope) -> DenseMlp:
    if scope.has("gate_proj.weight"):  # llama.cpp's converter has cut `input_linear` in two.
        return read_gated_mlp(scope, SHARED_SIZE)
    return read_stacked_mlp(scope, "input_linear", "output_linear", SHARED_SIZE)
