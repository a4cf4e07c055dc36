"""The settings of a tiny model of each architecture."""


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


ORIGINAL = {"original_max_position_embeddings": 128}
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 40}
TWO_ROPES = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
FACTORS = {"short_factor": [1.0] * 6, "long_factor": [1.0, 1.5, 2.0, 4.0, 6.0, 8.0]}
LONG_ROPE = rope("longrope", partial_rotary_factor=0.75, **FACTORS)
GRANITE = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22}
GRANITE |= {"attention_multiplier": 0.1, "logits_scaling": 0.8}
EXPERTS = {"num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "head_dim": 16}
# Three value heads to each key head, so that llama.cpp's order of them differs from transformers'.
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 32}
DELTA_NET |= {"linear_value_head_dim": 32, "num_hidden_layers": 4, "head_dim": 32}
QWEN3_5 = DELTA_NET | rope("default", partial_rotary_factor=0.25, mrope_section=[2, 1, 1])
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 128}
HYBRIDS = {
    "qwen3.5": ("qwen3_5_text", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", SHARED_EXPERT | QWEN3_5),
    "qwen3-next": ("qwen3_next", SHARED_EXPERT | DELTA_NET),
}
# By name: the model's type, and the settings that differ from `tiny.SHAPE`.
CASES = {
    "llama": ("llama", {}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-3": ("llama", LLAMA3),
    "llama-linear": ("llama", rope("linear", factor=4.0)),
    "llama-yarn": ("llama", rope("yarn", factor=8.0, **ORIGINAL)),
    "mistral": ("mistral", {"sliding_window": 40}),
    "qwen2": ("qwen2", {}),
    # As Qwen3-0.6B: tied, with heads that are not the hidden size over their number.
    "qwen3": ("qwen3", {"head_dim": 128, "tie_word_embeddings": True}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": TWO_ROPES}),
    "phi3": ("phi3", {}),
    "phi3-long": ("phi3", LONG_ROPE | ORIGINAL),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", GRANITE),
    "ernie4.5": ("ernie4_5", {"head_dim": 32, "use_bias": True}),
    "gpt2": ("gpt2", {}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    **HYBRIDS,
}
