"""Options of vLLM, SGLang and llama-server that are not ours by another name.

Each is restated in ours, or else draws a warning if it only tunes and is refused if it does more.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from sapwood.core.errors import LoadError
from sapwood.core.options import EngineOptions

logger = logging.getLogger(__name__)

# By reason. A name that ends in = takes a value, and one that ends in + takes several.
_UNUSED = {
    "no code of a model's is ever run": "trust_remote_code",
    "a page is 16 tokens": "block_size= page_size=",
    "weights are never split between a GPU and host memory": "cpu_offload_gb=",
    "a GPU takes all layers or none; see --device": "n_gpu_layers= gpu_layers=",
    "a preempted request is computed again": "swap_space= preemption_mode=",
    "there is one scheduler, which always obeys priorities and cuts long prompts": (
        "scheduling_policy= schedule_policy= schedule_conservativeness= enable_chunked_prefill "
        "async_scheduling disable_overlap_schedule enable_mixed_chunk max_prefill_tokens= "
        "num_scheduler_steps= long_prefill_token_threshold= max_num_partial_prefills= "
        "stream_interval= cont_batching batch_size= ubatch_size= threads_batch="
    ),
    "tools are always on": "enable_auto_tool_choice jinja",
    "cached tokens are always reported": "enable_prompt_tokens_details enable_cache_report",
    "/metrics is always on": "enable_metrics metrics",
    "request ids are always sent": "enable_request_id_headers",
    "prompts are never logged": "disable_log_requests max_log_len= log_requests_level=",
    "there is one level of logging": (
        "uvicorn_log_level= log_level= log_level_http= disable_uvicorn_access_log"
    ),
    "pages are always written through": "hicache_write_policy=",
    "there is one way to keep and copy pages": (
        "hicache_io_backend= hicache_mem_layout= kv_offloading_backend= radix_eviction_policy= "
        "prefix_caching_hash_algo= cache_reuse="
    ),
    "reads go on while they beat computing": "hicache_storage_prefetch_policy=",
    "a draft is a chain, not a tree": "speculative_eagle_topk=",
    "there is one set of kernels, and nothing is compiled at start-up but those": (
        "attention_backend= sampling_backend= lora_backend= flash_attn= compilation_config= "
        "enable_torch_compile cuda_graph_max_bs= cuda_graph_bs+ cudagraph_capture_sizes+ "
        "max_seq_len_to_capture= skip_server_warmup"
    ),
    "grammars always use llguidance": "guided_decoding_backend= grammar_backend=",
    "there is one way to use several GPUs": (
        "distributed_executor_backend= disable_custom_all_reduce enable_p2p_check "
        "enable_expert_parallel fully_sharded_loras"
    ),
    "adapters may change any projection": "lora_target_modules+",
    "content may always be a string or a list of parts": "chat_template_content_format=",
    "a request may always have 32 images": "limit_mm_per_prompt= enable_multimodal",
    "a request may always have 20 logprobs": "max_logprobs=",
    "there is no limit on a step's time": "watchdog_timeout=",
    "weights are mapped only when memory is short; see --load-format": "mlock no_mmap",
}
# With the values that ask for nothing, and what to do instead.
_REFUSED: dict[str, tuple[tuple[str, ...], str]] = {
    "pipeline_parallel_size=": (("1",), "use --tensor-parallel-size"),
    "pp_size=": (("1",), "use --tensor-parallel-size"),
    "nnodes=": (("1",), "a replica runs on one machine; see --ray-address"),
    "tokenizer_mode=": (("auto", "hf", "slow"), "tokenizer.json is always used"),
    "logprobs_mode=": (("raw_logprobs",), "logprobs are always of the raw logits"),
    "response_role=": (("assistant",), "replies are the assistant's"),
    "rope_scaling=": ((), "put it in --hf-overrides"),
    "rope_theta=": ((), "put it in --hf-overrides"),
    "pooler_config=": ((), "pooling follows the model's sentence-transformers files"),
    "structured_outputs_config=": ((), "see --reasoning-parser; grammars always use llguidance"),
    "kv_transfer_config=": ((), "share pages with --cache-storage"),
    "allow_auto_truncate": ((), "requests can ask for truncate_prompt_tokens"),
    "skip_tokenizer_init": ((), "the tokenizer is always loaded"),
    "disable_sliding_window": ((), "a model's window always applies"),
    "return_tokens_as_token_ids": ((), "requests can ask for return_token_ids"),
    "allowed_local_media_path=": ((), "send images as data URLs"),
    "ssl_certfile=": ((), "end TLS at a proxy"),
    "ssl_keyfile=": ((), "end TLS at a proxy"),
    "root_path=": (("",), "strip the prefix at the proxy"),
    "middleware=": ((), "no plug-ins are loaded"),
    "mmproj=": ((), "images need a model in safetensors"),
}
_16_BITS = ("f16", "bf16")
_RESTATED: dict[str, Callable[[Any], dict[str, Any]]] = {
    "disable_radix_cache": lambda on: {"enable_prefix_caching": not on},
    "sampling_defaults=": lambda x: {
        "generation_config": {"openai": "vllm", "model": "auto"}.get(x, x)
    },
    "preferred_sampling_params=": lambda x: {"override_generation_config": x},
    "task=": lambda x: {"runner": "pooling" if x in ("embed", "embedding", "score") else x},
    "embeddings": lambda on: {"is_embedding": on},
    "ctx_size=": lambda x: {"max_model_len": "auto" if str(x) == "0" else x},
    "parallel=": lambda x: {} if str(x) == "-1" else {"max_num_seqs": x},
    "cache_type_k=": lambda x: {} if x in _16_BITS else {"kv_cache_dtype": x},
    "cache_type_v=": lambda x: {} if x in _16_BITS else {"kv_cache_dtype": x},
}

_REASONS = {entry: reason for reason, entries in _UNUSED.items() for entry in entries.split()}
_ENTRIES = {entry.rstrip("=+"): entry for entry in (*_REASONS, *_REFUSED, *_RESTATED)}
SHAPES = {name: entry[len(name) :] for name, entry in _ENTRIES.items()}  # "", "=" or "+"


def restate(given: Mapping[str, Any]) -> dict[str, Any]:
    """The same options, with none of these left among them."""
    ours = {name: value for name, value in given.items() if name not in _ENTRIES}
    for name in sorted(given.keys() & _ENTRIES):
        entry, value, flag = _ENTRIES[name], given[name], "--" + name.replace("_", "-")
        if entry in _RESTATED:
            ours |= _RESTATED[entry](value)
        elif entry in _REASONS:
            logger.warning("%s has no effect: %s", flag, _REASONS[entry])
        elif value not in (None, False) and str(value) not in _REFUSED[entry][0]:
            raise LoadError(f"{flag} is not supported: {_REFUSED[entry][1]}")
    return ours


def engine_options(model: str, given: Mapping[str, Any]) -> EngineOptions:
    """From keywords, in any engine's spelling."""
    names = {}
    for item in fields(EngineOptions)[1:]:
        for alias in (item.name, *item.metadata["option"].aliases):
            names[alias.replace("-", "_")] = item.name
    given = restate(given)
    given.pop("disable_log_stats", None)  # Only a server logs them.
    if unknown := given.keys() - names.keys():
        raise LoadError(f"there is no option {min(unknown)!r}")
    return EngineOptions(model, **{names[name]: value for name, value in given.items()})
