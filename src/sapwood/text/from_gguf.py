"""Builds a tokenizer from a GGUF file's metadata."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from sapwood.core.errors import LoadError, first_line
from sapwood.text.tokenizer import Tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
NAMED_IDS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file lists one EOS, but a model ends its turn with whichever of these it has.
END_TOKENS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"} | {
    "<|endoftext|>",
    "<|end_of_text|>",
}


@dataclass(frozen=True)
class Splitting:
    """How text is cut before merging. A file gives only the name; the patterns are the model's."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # A piece that is in the vocabulary skips the merges.
    adds_bos: bool = False  # Unless the file says.
    composes: bool = False  # To Unicode's NFC.


def _words(letters: str, digits: str, after_symbols: str = "") -> str:
    symbols = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_symbols}]*"
    return "|".join((letters, digits, symbols, r"\s*[\r\n]+|\s+(?!\S)|\s+"))


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_ENDINGS, _DIGITS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\p{N}{1,3}"
_LETTERS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 gpt2 phi-2 mpt olmo jais": Splitting((_GPT2,)),
        "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitting(
            (r"\p{N}", _GPT2)
        ),
        "llama-bpe llama3 llama-v3 falcon3": Splitting((_words(_LETTERS, _DIGITS),), True, True),
        "dbrx smaug-bpe": Splitting((_words(_LETTERS, _DIGITS),)),
        "gpt-4o": Splitting((_words(f"(?:{_CASED}){_ENDINGS}?", _DIGITS, "/"),)),
        "qwen2 deepseek-r1-qwen": Splitting((_words(_LETTERS, r"\p{N}"),), composes=True),
        "tekken": Splitting((_words(_CASED, r"\p{N}", "/"),), True, True),
        "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    }.items()
    for name in names.split()
}


def tokenizer_from_gguf(metadata: Mapping[str, Any]) -> Tokenizer:
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    try:
        return _build(fields)
    except LoadError as error:
        raise LoadError(f"{error}: name the model's tokenizer with --tokenizer") from None
    except Exception as error:  # Any field may be absent or of any type.
        problem = f"{type(error).__name__}: {first_line(error)}"
        raise LoadError(f"the file's tokenizer is damaged ({problem}): pass --tokenizer") from None


def _build(fields: Mapping[str, Any]) -> Tokenizer:
    if fields.get("model") not in ("gpt2", "llama"):
        raise LoadError(f"the file's kind of tokenizer, {fields.get('model')!r}, is not supported")
    tokens: list[str] = fields["tokens"]
    kinds: list[int] = fields.get("token_type") or [NORMAL] * len(tokens)
    vocab = {token: i for i, token in enumerate(tokens)}
    if fields["model"] == "gpt2":
        backend, adds_bos = _byte_level(fields, vocab)
    else:
        backend, adds_bos = _sentencepiece(fields, vocab, kinds), True
    # Phi-3's special tokens swallow the whitespace after them, which its files do not record.
    strips = fields.get("general.architecture") == "phi3" and fields["model"] == "llama"
    backend.add_tokens(
        [
            AddedToken(
                token,
                special=kind != USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )

    ids = {
        name: found
        for name in (*NAMED_IDS.values(), "eot", "eom")
        if 0 <= (found := fields.get(f"{name}_token_id", -1)) < len(tokens)
    }
    before = ["bos"] if fields.get("add_bos_token", adds_bos) and "bos" in ids else []
    after = ["eos"] if fields.get("add_eos_token") and "eos" in ids else []
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after], special_tokens=[(x, ids[x]) for x in before + after]
    )
    ends = [ids[name] for name in ("eos", "eot", "eom") if name in ids]
    ends += [vocab[x] for x in END_TOKENS if x in vocab and kinds[vocab[x]] != NORMAL]
    template = fields.get("tokenizer.chat_template")
    return Tokenizer(
        backend,
        named_tokens={key: tokens[ids[name]] for key, name in NAMED_IDS.items() if name in ids},
        end_token_ids=ends,
        chat_template=template if isinstance(template, str) else None,
    )


def _byte_level(
    fields: Mapping[str, Any], vocab: dict[str, int]
) -> tuple[tokenizers.Tokenizer, bool]:
    name = fields.get("pre", "gpt-2")
    if (splitting := SPLITTINGS.get(name)) is None:
        raise LoadError(f"the file's pre-tokenizer, {name!r}, is unknown")
    merges = [tuple(merge.split(" ", 1)) for merge in fields["merges"]]
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, ignore_merges=splitting.whole_words))
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, splitting.adds_bos


def _sentencepiece(
    fields: Mapping[str, Any], vocab: dict[str, int], kinds: list[int]
) -> tokenizers.Tokenizer:
    # SentencePiece joins the two neighbours whose union scores highest: BPE, with implied merges.
    scores = fields["scores"]
    pieces = sorted(
        (x for x, i in vocab.items() if kinds[i] == NORMAL), key=lambda x: -scores[vocab[x]]
    )
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if fields.get("add_space_prefix", "gemma" not in str(fields.get("general.architecture"))):
        encoding.append(normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", 1, 0))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    return backend
