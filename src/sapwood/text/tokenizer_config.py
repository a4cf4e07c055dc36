"""Applies the files beside `tokenizer.json` to it, as transformers' AutoTokenizer does."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from sapwood.core.errors import LoadError
from sapwood.text.gguf_pre_tokenizers import TEKKEN
from sapwood.weights.files import read_json

NAMED_KEYS = tuple(f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
UNSUPPORTED_KEYS = ("split_special_tokens", "fast_tokenizer_files")
# The special tokens that each class has when the files name none, in the order of NAMED_KEYS.
CLASS_TOKENS = {
    name: dict(zip(NAMED_KEYS, tokens, strict=False))
    for names, tokens in {
        "Llama": ("<s>", "</s>", "<unk>"),
        "Gemma": ("<bos>", "<eos>", "<unk>", None, "<pad>", None, "<mask>"),
        "GPT2": ("<|endoftext|>",) * 3,
        "Qwen2": (None, "<|endoftext|>", "<|endoftext|>", None, "<|endoftext|>"),
        "Bert": (None, None, "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"),
        "Roberta XLMRoberta": ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"),
    }.items()
    for name in names.split()
}
# The class of each `model_type` whose files name none.
MODEL_CLASSES = {
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "Gemma"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2"),
    "gpt2": "GPT2",
    "bert": "Bert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
# For these, transformers disregards the class that the files name.
CLASSLESS_MODELS = ("mistral", "mixtral", "phi3", "granite", "smolvlm")
MISTRAL_TYPES = (None, "mistral", "mistral3", "ministral", "pixtral", "voxtral")


def apply_config(
    backend: tokenizers.Tokenizer, folder: Path, config: dict[str, Any]
) -> dict[str, str]:
    """Changes the backend as `tokenizer_config.json` asks, and returns the named tokens."""
    if key := next(filter(config.get, UNSUPPORTED_KEYS), None):
        raise LoadError(f"{folder / 'tokenizer_config.json'} sets {key}, which is not supported")
    model_config = read_json(folder / "config.json", required=False)
    class_name = _class_name(model_config, config)
    _apply_class_options(backend, class_name, config)
    if config.get("fix_mistral_regex") and _may_have_wrong_regex(backend, model_config):
        if not isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence):
            raise LoadError(f"{folder} sets fix_mistral_regex, and has no pattern to replace")
        steps: Any = backend.pre_tokenizer
        steps[0] = pre_tokenizers.Split(tokenizers.Regex(TEKKEN), "isolated")

    defaults = CLASS_TOKENS.get(class_name, {})
    usable = {k: v for k, v in defaults.items() if v and backend.token_to_id(v) is not None}
    named, extra = _special_tokens(folder, usable | config)
    present = backend.get_added_tokens_decoder()
    listed = _listed_tokens(folder, config, present, [*named.values(), *extra])

    new = [token for _, token in sorted(listed.items())]
    contents = {token.content for token in (*present.values(), *new)}
    new += [token for token in (*named.values(), *extra) if token.content not in contents]
    named_contents = {token.content for token in named.values()}
    for token in new:
        token.special = token.special or token.content in named_contents
    backend.add_tokens(new)  # A token that is present already takes the new flags.
    for listed_id, token in listed.items():
        if (found_id := backend.token_to_id(token.content)) != listed_id:
            raise LoadError(
                f"{folder} gives the added token {token.content!r:.80} the id {listed_id}, "
                f"and its tokenizer.json would give it {found_id}"
            )
    return {key: token.content for key, token in named.items()}


def _may_have_wrong_regex(backend: tokenizers.Tokenizer, model_config: dict[str, Any]) -> bool:
    """Before version 5, transformers gave Mistral's large vocabulary another model's pattern."""
    major = str(model_config.get("transformers_version") or 0).partition(".")[0]
    is_mistrals = model_config.get("model_type") in MISTRAL_TYPES
    return is_mistrals and backend.get_vocab_size() > 100_000 and int(major) < 5


def _class_name(model_config: dict[str, Any], config: dict[str, Any]) -> str:
    model_type = str(model_config.get("model_type"))
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    if model_type in CLASSLESS_MODELS:
        return ""
    if not declared or model_type == "qwen2":
        return MODEL_CLASSES.get(model_type, "")
    return str(declared).removesuffix("Fast").removesuffix("Tokenizer")


def _apply_class_options(
    backend: tokenizers.Tokenizer, class_name: str, config: dict[str, Any]
) -> None:
    """These options of a class override what `tokenizer.json` says."""
    add_prefix_space = config.get("add_prefix_space")
    if class_name == "Bert":
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            strip_accents=config.get("strip_accents"),
            lowercase=config.get("do_lower_case", True),
        )
    elif class_name == "Llama" and getattr(backend.model, "byte_fallback", False):
        scheme = "always" if config.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(
            prepend_scheme="never" if add_prefix_space is False else scheme, split=False
        )
    elif class_name in CLASS_TOKENS and add_prefix_space is not None:
        steps: Any = backend.pre_tokenizer
        is_sequence = isinstance(steps, pre_tokenizers.Sequence)
        last = [*steps][-1] if is_sequence else steps
        if isinstance(last, pre_tokenizers.ByteLevel):
            last.add_prefix_space = add_prefix_space
        elif isinstance(last, pre_tokenizers.Metaspace):
            last.prepend_scheme = "always" if add_prefix_space else "never"


def _special_tokens(
    folder: Path, config: dict[str, Any]
) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Those with a name and those without, in the order in which they would be given ids."""
    sources = [config]
    if "added_tokens_decoder" not in config:
        sources.append(read_json(folder / "special_tokens_map.json", required=False))
    values: dict[str, Any] = dict.fromkeys(NAMED_KEYS)
    extra: list[Any] = []
    for source in sources:
        values |= {key: value for key, value in source.items() if key.endswith("_token")}
        more = source.get("extra_special_tokens")
        if isinstance(more, dict):
            values |= more
        elif more:
            extra += more
        if not more and not extra:  # The older name for the same list.
            extra += source.get("additional_special_tokens") or []
    named = {k: _added_token(v) for k, v in values.items() if v and isinstance(v, str | dict)}
    return named, list(map(_added_token, extra))


def _listed_tokens(
    folder: Path, config: dict[str, Any], present: dict[int, AddedToken], special: list[AddedToken]
) -> dict[int, AddedToken]:
    """The added tokens by id. Only a config with no list of its own defers to the older file."""
    if "added_tokens_decoder" in config:
        return {int(i): _added_token(x) for i, x in config["added_tokens_decoder"].items()}
    special_contents = {token.content for token in special}
    return {
        i: AddedToken(content, special=content in special_contents)
        for content, i in read_json(folder / "added_tokens.json", required=False).items()
    } | present


def _added_token(value: str | dict[str, Any]) -> AddedToken:
    if isinstance(value, str):
        return AddedToken(value, special=True)
    return AddedToken(**{field: value[field] for field in TOKEN_FIELDS if field in value})
