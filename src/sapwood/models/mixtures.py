"""Mixtures of experts."""

from sapwood.core.errors import LoadError
from sapwood.core.ops import Mlp
from sapwood.models.llama import Llama, Mixture
from sapwood.models.relatives import Mistral, Qwen2, Qwen3


def read_mixture(model: Llama, index: int, hidden: int, *, renormalizes: bool) -> Mixture:
    config, name = model.config, f"model.layers.{index}.mlp"
    count = config.size("num_experts" if config.get("num_experts") else "num_local_experts")
    if (top_k := config.size("num_experts_per_tok")) > count:
        raise config.invalid("num_experts_per_tok", f"at most {count}")
    parts = ("gate_proj", "up_proj", "down_proj")
    if model.checkpoint.has(f"model.layers.{index}.block_sparse_moe.gate.weight"):
        name, parts = f"model.layers.{index}.block_sparse_moe", ("w1", "w3", "w2")
    experts = [model.read_gated(f"{name}.experts.{i}", hidden, parts) for i in range(count)]
    if any(x and (x.bias or x.weight.columns is not None) for mlp in experts for x in mlp[:3]):
        raise LoadError("experts with biases, or with GPTQ's desc_act, are not supported")
    return Mixture(
        model.read_linear(f"{name}.gate", count, model.width), experts, top_k, renormalizes
    )


class Mixtral(Mistral):
    defaults = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}

    def read_mlp(self, index: int) -> Mixture:
        return read_mixture(self, index, self.config.size("intermediate_size"), renormalizes=True)


class Qwen3Moe(Qwen3):
    defaults = Qwen2.defaults

    def window(self, index: int) -> int | None:
        return self.listed_window(index, bool(self.config.get("use_sliding_window")))

    def read_mlp(self, index: int) -> Mlp | Mixture:
        config = self.config
        is_dense = isinstance(dense := config.get("mlp_only_layers"), list) and index in dense
        if is_dense or (index + 1) % config.size("decoder_sparse_step", 1):
            return super().read_mlp(index)
        hidden, renormalizes = config.size("moe_intermediate_size"), config.get("norm_topk_prob")
        return read_mixture(self, index, hidden, renormalizes=bool(renormalizes))
