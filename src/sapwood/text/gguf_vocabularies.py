"""Builds each kind of GGUF vocabulary from the parts of the `tokenizers` library."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from sapwood.core.errors import LoadError
from sapwood.text.gguf_pre_tokenizers import PreTokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
UNREACHABLE_SCORE = -1e4  # Unigram prefers any other spelling to a token with this score.


@dataclass
class Vocabulary:
    """A file's `tokenizer.ggml.*` keys, without that prefix."""

    fields: Mapping[str, Any]
    tokens: list[str]  # Padding, which fills the rows that the model never uses, is "".
    token_types: list[int]
    special_ids: dict[str, int]  # By the name in the key: bos, eos, unknown and so on.
    pre: PreTokenizer

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: i for i, token in enumerate(self.tokens) if token}

    @property
    def unk_token(self) -> str | None:
        return self.tokens[self.special_ids["unknown"]] if "unknown" in self.special_ids else None


def bpe(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    pre, ids = vocabulary.pre, vocabulary.ids
    scheme = vocabulary.fields.get("metaspace.prepend_scheme", "never")
    steps: list[Any] = [pre_tokenizers.Split(Regex(x), "isolated") for x in pre.patterns]
    decoder: Any = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    if pre.alphabet == "metaspace":
        steps.insert(0, pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False))
        decoder = _metaspace_decoder(strips_prefix=scheme != "never")
        # The converter writes spaces in user-defined tokens, and leaves U+2581 in their merges.
        ids = {x.replace(" ", "▁"): i for x, i in ids.items() if " " in x} | ids
    elif scheme != "never":
        raise LoadError("tokenizer.ggml.metaspace.prepend_scheme does not suit this pre-tokenizer")
    elif pre.alphabet == "byte_level":
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
        decoder = decoders.ByteLevel()
    if pre.drops_whitespace:
        steps.insert(0, pre_tokenizers.WhitespaceSplit())

    merges = [tuple(merge.split(" ", 1)) for merge in vocabulary.fields["merges"]]
    options: dict[str, Any] = {"ignore_merges": pre.ignore_merges}
    if pre.alphabet != "byte_level":
        options |= {"byte_fallback": True, "unk_token": vocabulary.unk_token}
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, **options))
    backend.normalizer = normalizers.Sequence(_normalizers(vocabulary))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoder
    return backend


def sentencepiece_bpe(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    # SentencePiece joins the two neighbours whose union scores highest: BPE, with implied merges.
    ids, scores = vocabulary.ids, vocabulary.fields["scores"]
    pieces = (x for x, i in ids.items() if vocabulary.token_types[i] == NORMAL)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda x: -scores[ids[x]])
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    unk_token = vocabulary.unk_token
    model = models.BPE(ids, merges, unk_token=unk_token, fuse_unk=True, byte_fallback=True)
    is_gemma = "gemma" in str(vocabulary.fields.get("general.architecture"))
    return _sentencepiece(model, vocabulary, prefix_by_default=not is_gemma)


def unigram(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    types = vocabulary.token_types
    pieces = [
        (token, score if kind in (NORMAL, USER_DEFINED) else UNREACHABLE_SCORE)
        for token, score, kind in zip(
            vocabulary.tokens, vocabulary.fields["scores"], types, strict=True
        )
    ]
    model = models.Unigram(pieces, vocabulary.special_ids["unknown"], BYTE in types)
    # llama.cpp begins every word with a space when it removes extra ones, the first included.
    prefix_by_default = bool(vocabulary.fields.get("remove_extra_whitespaces"))
    return _sentencepiece(model, vocabulary, prefix_by_default=prefix_by_default)


def wordpiece(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    fields = vocabulary.fields
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary.ids, unk_token=vocabulary.unk_token))
    # Older files have no key for case, but only a cased vocabulary has capital letters.
    lowercase = fields.get("normalizer.lowercase", "A" not in vocabulary.ids)
    strip_accents = fields.get("normalizer.strip_accents", lowercase)
    bert = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    backend.normalizer = normalizers.Sequence([*_normalizers(vocabulary, folds=False), bert])
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def wordpiece_spelling(token: str, token_type: int) -> str:
    """GGUF marks the pieces that begin a word with U+2581. WordPiece marks the rest with ##."""
    if token.startswith("▁") and len(token) > 1:
        return token[1:]
    is_reserved = token_type != NORMAL or (token.startswith("[") and token.endswith("]"))
    return token if is_reserved else f"##{token}"


def _sentencepiece(
    model: models.Model, vocabulary: Vocabulary, *, prefix_by_default: bool
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    steps = [*_normalizers(vocabulary), normalizers.Replace(" ", "▁")]
    has_prefix = vocabulary.fields.get("add_space_prefix", prefix_by_default)
    scheme = vocabulary.fields.get("metaspace.prepend_scheme", "")
    if has_prefix and not scheme:
        steps.append(normalizers.Prepend("▁"))
    elif has_prefix:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.normalizer = normalizers.Sequence(steps)
    backend.decoder = _metaspace_decoder(strips_prefix=has_prefix and scheme != "never")
    return backend


def _normalizers(vocabulary: Vocabulary, *, folds: bool = True) -> list[Any]:
    """The steps that the file's keys ask for. Case and accents are among them if `folds`."""
    fields, pre = vocabulary.fields, vocabulary.pre
    steps: list[Any] = []
    if fields.get("normalizer.nfc", pre.nfc):
        steps.append(normalizers.NFC())
    if charsmap := fields.get("precompiled_charsmap"):  # Its bytes may be signed.
        steps.append(normalizers.Precompiled(np.array(charsmap).astype(np.uint8).tobytes()))
    if folds and fields.get("normalizer.strip_accents"):
        steps += [normalizers.NFD(), normalizers.StripAccents()]
    if folds and fields.get("normalizer.lowercase", pre.lowercase):
        steps.append(normalizers.Lowercase())
    replacements = list(pre.replacements)
    if fields.get("remove_extra_whitespaces"):
        replacements += [(" {2,}", " "), (r"\A | \z", "")]
    return steps + [normalizers.Replace(Regex(old), new) for old, new in replacements]


def _metaspace_decoder(*, strips_prefix: bool) -> Any:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)] if strips_prefix else steps)
