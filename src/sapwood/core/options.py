"""Start-up options. Each is declared once here, for the command line and for `LLM` alike."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from sapwood.core.errors import LoadError

T = TypeVar("T")

DOCUMENT_REUSES = ("exact", "reorder", "independent")


@dataclass(frozen=True)
class Option:
    """The help text, parser and other spellings of one flag."""

    help: str
    parse: Callable[[str], Any] = str
    aliases: tuple[str, ...] = ()
    choices: tuple[str, ...] | None = None
    many: bool = False


def option(default: T, help: str, **details: Any) -> T:
    return field(default=default, metadata={"option": Option(help, **details)})


def count(text: str) -> int:
    """A positive integer. As in vLLM, 1k is 1000 and 1K is 1024; likewise m, g and t."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?=[a-zA-Z])|\d+)([kmgtKMGT]?)", text)
    if not match:
        raise ValueError("expected a positive number, such as 512, 8k or 2G")
    number, suffix = match.groups()
    power = "kmgt".index(suffix.lower()) + 1 if suffix else 0
    if (value := int(float(number) * (1024 if suffix.isupper() else 1000) ** power)) < 1:
        raise ValueError("expected at least 1")
    return value


def whole(text: str) -> int:
    if (value := int(text)) < 0:
        raise ValueError("expected at least 0")
    return value


def count_or_auto(text: str) -> int | None:
    return None if text in ("auto", "-1") else count(text)


def layer_count(text: str) -> int | str | None:
    """As in llama.cpp, -1 is auto, and any lower number is all."""
    if text in ("auto", "-1"):
        return None
    if text != "all" and not text.removeprefix("-").isdecimal():
        raise ValueError("expected a number, all or auto")
    return "all" if text == "all" or int(text) < 0 else int(text)


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError("expected a JSON object")
    return value


def json_or_off(text: str) -> dict[str, Any]:
    return {"method": "off"} if text == "off" else json_object(text)


def share(text: str) -> float:
    if not 0 < (value := float(text)) <= 1:
        raise ValueError("expected a number above 0 and at most 1")
    return value


def amount(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise ValueError("expected a number of at least 0")
    return value


def port(text: str) -> int:
    if not 0 <= (value := int(text)) <= 65535:
        raise ValueError("expected a port from 0 to 65535")
    return value


@dataclass
class Options:
    """Parses and checks each option the same way, whether it came as text or as a value."""

    def __post_init__(self) -> None:
        for item in fields(self):
            spec: Option | None = item.metadata.get("option")
            value = getattr(self, item.name)
            if spec is None or value is None or spec.many or isinstance(item.default, bool):
                continue
            try:
                parsed = spec.parse(json.dumps(value) if isinstance(value, dict) else str(value))
                if spec.choices and parsed not in spec.choices:
                    raise ValueError(f"expected one of {', '.join(spec.choices)}")
            except ValueError as error:
                flag = item.name.replace("_", "-")
                raise LoadError(f"--{flag} {value!r} is not valid: {error}") from None
            setattr(self, item.name, parsed)


@dataclass
class EngineOptions(Options):
    model: str
    tokenizer: str | None = option(
        None,
        "hub id, folder or file to take the tokenizer from, in place of the model's",
        aliases=("tokenizer-path",),
    )
    revision: str | None = option(None, "branch, tag or commit of a hub model")
    download_dir: str | None = option(None, "where hub files go, in place of the usual cache")
    load_format: str = option(
        "auto",
        "mmap runs from the file, as auto does when memory is short; dummy makes random weights",
        choices=("auto", "safetensors", "gguf", "mmap", "dummy"),
    )
    quantization: str | None = option(
        None,
        "q8_0 or q4_0 rounds a full-precision model as it loads; the others only confirm its own",
        choices=(
            *("q8_0", "q4_0", "awq", "awq_marlin", "gptq", "gptq_marlin"),
            *("fp8", "mxfp4", "compressed-tensors", "modelopt", "modelopt_fp4", "gguf"),
        ),
    )
    hf_overrides: Mapping[str, Any] | None = option(
        None,
        "JSON object whose keys replace those of the model's config",
        parse=json_object,
        aliases=("json-model-override-args",),
    )
    chat_template: str | None = option(None, "a Jinja chat template, or a file that holds one")
    default_chat_template_kwargs: Mapping[str, Any] | None = option(
        None, "JSON object of template variables, which a request's own replace", parse=json_object
    )
    allow_control_tokens_in_chat: bool = option(
        False, "let the text of messages and tools become control tokens, as a raw prompt's does"
    )
    tool_call_parser: str = option(
        "auto",
        "how the model writes tool calls: hermes, qwen3_coder, llama3_json, mistral, pythonic, "
        "lfm2 or harmony; with any other name, it is read from the chat template",
    )
    reasoning_parser: str = option(
        "auto",
        "how the model marks its thinking: none, qwen3, deepseek_r1 or mistral; with any other "
        "name, it is read from the chat template",
    )
    generation_config: str = option(
        "auto",
        "auto takes sampling defaults from the model; vllm keeps them neutral",
        choices=("auto", "vllm"),
    )
    override_generation_config: Mapping[str, Any] | None = option(
        None, "JSON object of sampling defaults, which replace the model's", parse=json_object
    )
    max_model_len: int | None = option(
        None,
        "most tokens in a prompt and its reply (default: the model's, or what the cache holds)",
        parse=count_or_auto,
        aliases=("context-length",),
    )
    max_num_seqs: int = option(
        256, "most requests that run at once", parse=count, aliases=("max-running-requests",)
    )
    max_num_batched_tokens: int | None = option(
        None,
        "most tokens in one step (default: 512 on a CPU, 8192 on a GPU, 2048 on a TPU)",
        parse=count_or_auto,
        aliases=("chunked-prefill-size",),
    )
    kv_cache_memory_bytes: int | None = option(
        None,
        "size of the KV cache (default: half of the memory left free; on a GPU, what "
        "--gpu-memory-utilization leaves)",
        parse=count,
    )
    max_total_tokens: int | None = option(None, "most tokens in the KV cache", parse=count)
    enable_prefix_caching: bool = option(True, "reuse what earlier requests computed")
    document_reuse: str = option(
        "exact",
        "the default for a chat's documents; reorder puts first those that are cached, and "
        "independent reuses each at any position, as an approximation",
        choices=DOCUMENT_REUSES,
    )
    kv_cache_dtype: str = option(
        "auto",
        "int8 or fp8 halves the KV cache, and a CPU keeps fp8 as int8; auto is 16 bits",
        choices=("auto", "int8", "q8_0", "fp8", "fp8_e4m3", "fp8_e5m2"),
    )
    cache_storage: str | None = option(
        None,
        "a folder or a redis:// URL that keeps cached prefixes, for restarts and other servers",
    )
    cache_storage_size: int = option(10 * 10**9, "most bytes in that storage", parse=count)
    enable_hierarchical_cache: bool = option(
        False,
        "keep prefixes in host memory behind a GPU's: twice as many, or what half of it holds",
    )
    hicache_ratio: float | None = option(
        None, "that tier's size over the GPU cache's", parse=amount
    )
    hicache_size: float | None = option(None, "that tier's size in GB", parse=amount)
    kv_offloading_size: float | None = option(None, "that tier's size in GiB", parse=amount)
    hicache_storage_backend: str | None = option(
        None, "SGLang's way to ask for --cache-storage in a usual folder", choices=("file",)
    )
    speculative_config: Mapping[str, Any] | str | None = option(
        None,
        "JSON object with a method and perhaps a model, or off (default: the model's MTP head, "
        "and suffix on a CPU)",
        parse=json_or_off,
    )
    speculative_algorithm: str | None = option(
        None,
        "SGLang's name for that method",
        parse=str.upper,
        choices=("NGRAM", "STANDALONE", "EAGLE", "EAGLE3", "NEXTN"),
    )
    speculative_draft_model_path: str | None = option(
        None, "SGLang's name for that model", aliases=("speculative-draft-model",)
    )
    speculative_num_steps: int | None = option(None, "most tokens in a draft", parse=count)
    speculative_num_draft_tokens: int | None = option(None, "one more than that", parse=count)
    lora_modules: Sequence[str] | Mapping[str, str] | None = option(
        None,
        "adapters to serve, each NAME=PATH: a PEFT folder or hub id, or a GGUF file",
        many=True,
        aliases=("lora-paths",),
    )
    lora_dir: str | None = option(None, "lets clients load and unload adapters below this folder")
    enable_lora: bool = option(False, "make room for adapters, as either of those two does")
    max_loras_per_batch: int | None = option(
        None,
        "most adapters in use at once (default: as memory allows, from 8 up)",
        parse=count,
        aliases=("max-loras", "max-device-loras"),
    )
    max_lora_rank: int | None = option(
        None,
        "highest rank of an adapter (default: 1024 on a CPU; on a GPU the highest named, or 64 "
        "if more may come)",
        parse=count,
    )
    max_cpu_loras: int | None = option(
        None,
        "most adapters in memory, counting those in slots (default: as many as there are slots)",
        parse=count,
        aliases=("max-host-loras", "max-loaded-loras"),
    )
    embedding_model: str | None = option(None, "an embedder to serve beside the model")
    rerank_model: str | None = option(None, "a cross-encoder to serve beside the model")
    auto_truncate: bool = option(
        False, "cut a text that is too long for an embedder or reranker, instead of refusing it"
    )
    runner: str = option(
        "auto",
        "pooling makes an embedder of a decoder whose files do not say that it is one",
        choices=("auto", "generate", "pooling"),
    )
    is_embedding: bool = option(False, "SGLang's way to say --runner pooling")
    language_model_only: bool = option(False, "leave out a model's vision tower")
    mmproj: str | None = option(
        None, "llama.cpp's file of a GGUF model's vision tower (default: one that is beside it)"
    )
    mm_processor_kwargs: Mapping[str, Any] | None = option(
        None, "JSON object whose keys replace those of the image processor", parse=json_object
    )
    allowed_media_domains: Sequence[str] | None = option(
        None, "hosts from which images may be fetched (default: none; only data URLs)", many=True
    )
    device: str = option(
        "auto",
        "auto takes a GPU if one is usable; cuda covers ROCm too",
        choices=("auto", "cpu", "cuda", "tpu"),
    )
    backend: str = option(
        "auto",
        "whose kernels run: auto is native on a CPU, triton on a GPU and jax on a TPU; torch is "
        "plain PyTorch",
        choices=("auto", "native", "triton", "torch", "jax"),
    )
    dtype: str = option(
        "auto",
        "type of activations, KV cache and unquantised weights on a GPU or TPU",
        choices=("auto", "bfloat16", "float16", "half", "float32", "float"),
    )
    gpu_memory_utilization: float = option(
        0.92, "share of each GPU's memory to use", parse=share, aliases=("mem-fraction-static",)
    )
    enforce_eager: bool = option(
        False,
        "run without CUDA graphs",
        aliases=("disable-cuda-graph", "disable-decode-cuda-graph"),
    )
    deterministic: bool = option(
        False,
        "give a request the same bits in any batch on a GPU, as a CPU always does",
        aliases=("enable-deterministic-inference",),
    )
    tensor_parallel_size: int = option(
        1, "how many GPUs share each layer", parse=count, aliases=("tp-size", "tp")
    )
    pipeline_parallel_size: int = option(
        1,
        "how many stages share the layers, each on its own GPUs",
        parse=count,
        aliases=("pp-size", "pp"),
    )
    enable_expert_parallel: bool = option(
        False, "give each tensor-parallel rank whole experts, in place of a part of every expert"
    )
    distributed_executor_backend: str | None = option(
        None,
        "mp starts the ranks on this machine, and ray across a cluster (default: ray inside a "
        "placement group)",
        choices=("mp", "ray"),
    )
    # No flag sets this. It has how to reach each rank that Ray has placed, and "" for a local one.
    rank_hosts: Sequence[str] = field(default=(), repr=False)
    n_gpu_layers: int | str | None = option(
        None,
        "how many of the last layers are on the GPU, counting the head as one, or all; the others "
        "run on the CPU (default: as many as fit)",
        parse=layer_count,
        aliases=("gpu-layers",),
    )
    n_cpu_moe: int | None = option(
        None, "run the experts of so many of the first layers on the CPU", parse=whole
    )
    cpu_moe: bool = option(False, "run all experts on the CPU, and the rest on the GPU")
    engine_isolation: str = option(
        "auto",
        "where the engine's loop runs: auto is a process on a GPU, and a thread on a CPU",
        choices=("auto", "thread", "process"),
    )
    threads: int | None = option(
        None,
        "compute threads (default: the least of physical cores, affinity and cgroup quota)",
        parse=count,
    )
    instruction_set: str = option(
        "auto",
        "which CPU kernels to run; auto takes the fastest that the processor has",
        choices=(
            *("auto", "amx", "avx512_vnni", "avx512", "avx_vnni", "avx2"),
            *("neon_i8mm", "neon", "portable"),
        ),
    )
    seed: int | None = option(
        None, "seeds the requests that bring no seed", parse=int, aliases=("random-seed",)
    )
    reasoning_budget: int | None = option(
        None, "most tokens of thinking, in a chat that sets no limit of its own", parse=whole
    )

    @property
    def num_ranks(self) -> int:
        """How many devices share the model, each with a process of its own if there are several."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def speculates(self) -> bool:
        """Whether the options ask for speculation, as opposed to leaving it to the default."""
        config = self.speculative_config
        is_on = isinstance(config, Mapping) and config.get("method") != "off"
        return is_on or bool(self.speculative_algorithm or self.speculative_draft_model_path)


@dataclass
class ChatOptions(Options):
    system_prompt: str | None = option(None, "a system message to begin with")
    temperature: float | None = option(None, "0 is greedy (default: the model's)", parse=float)
    max_tokens: int | None = option(None, "most tokens in a reply", parse=count)
    url: str | None = option(None, "a running server to talk to; MODEL may then be left out")
    api_key: str | None = option(None, "its key (default: the first in SAPWOOD_API_KEY)")

    @property
    def sampling(self) -> dict[str, Any]:
        """The fields of a request that these options set."""
        chosen = {"temperature": self.temperature, "max_tokens": self.max_tokens}
        return {name: value for name, value in chosen.items() if value is not None}
