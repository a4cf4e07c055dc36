"""Each kind of vocabulary, laid out as llama.cpp's converter does, against its own tokenizer."""

import base64
import json
from pathlib import Path

import pytest
import tokenizers
import transformers
from huggingface_hub import hf_hub_download

from sapwood.text.from_gguf import tokenizer_from_gguf

TEXTS = [
    "",
    "Hello  unspeakable WORLD, it's 12345!",
    "  Naïve cafe\u0301 \ufb01sh \uff21\u00bd\t\n한국어 日本語 ",
    "a 🦩🦩 b " + "x" * 120,
]


def load(**fields):
    return tokenizer_from_gguf({f"tokenizer.ggml.{key}": value for key, value in fields.items()})


def published(name):
    text = Path(hf_hub_download(name, "tokenizer.json")).read_text()
    reference = tokenizers.Tokenizer.from_str(text)
    reference.no_padding()
    return json.loads(text), reference


def check(ours, reference, texts):
    for text in texts:
        ids = reference.encode(text).ids
        assert ours.encode(text, add_special_tokens=True) == ids, text
        assert ours.decode(ids, skip_special_tokens=True) == reference.decode(ids), text
    ids = reference.encode("so unspeakably quick", add_special_tokens=False).ids
    assert b"".join(map(ours.token_bytes, ids)).lstrip() == b"so unspeakably quick"
    pair = reference.encode("a fox", "the dog")
    [(ids, type_ids)] = ours.encode_passages([("a fox", "the dog")], None)
    assert ids == pair.ids
    return type_ids == pair.type_ids


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-cased", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_wordpiece(name):
    file, reference = published(name)
    special = {token["content"] for token in file["added_tokens"]}
    tokens = sorted(file["model"]["vocab"], key=file["model"]["vocab"].get)
    ours = load(
        model="bert",
        tokens=[x if x in special else x[2:] if x[:2] == "##" else f"▁{x}" for x in tokens],
        token_type=[3 if token in special else 1 for token in tokens],
        token_type_count=2,
    )
    assert check(ours, reference, [*TEXTS, "a [MASK]b"])


def test_unigram_with_a_charsmap():
    file, reference = published("google-t5/t5-small")
    special = {token["content"] for token in file["added_tokens"]}
    tokens, scores = zip(*file["model"]["vocab"], strict=True)
    charsmap = base64.b64decode(file["normalizer"]["precompiled_charsmap"])
    ours = load(
        model="t5",
        tokens=[*tokens, "[PAD32100]"],
        scores=[*scores, -10000.0],
        token_type=[*(3 if token in special else 1 for token in tokens), 5],
        precompiled_charsmap=list(memoryview(charsmap).cast("b")),
        add_space_prefix=True,
        remove_extra_whitespaces=True,
    )
    assert check(ours, reference, [*TEXTS, "a <extra_id_0> b"])
    assert ours.token_bytes(32100) == b""


def test_unigram_pairs_as_xlm_roberta_and_finds_its_unknown_token():
    pieces = [(x, -1.0) for x in ("<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefghijklnopqstuxy")]
    reference = transformers.XLMRobertaTokenizer(vocab=pieces).backend_tokenizer
    ours = load(
        model="t5",
        tokens=[token for token, _ in pieces],
        scores=[score for _, score in pieces],
        token_type=[3, 3, 3, 2] + [1] * (len(pieces) - 4),
        bos_token_id=0,
        eos_token_id=2,
        seperator_token_id=2,
        add_bos_token=True,
        remove_extra_whitespaces=True,
    )
    assert check(ours, reference, ["a ?? b", " a  b "])


MERGES = [("▁", "▁"), ("▁", "a"), ("\n", "\n"), ("o", "x"), ("f", "ox"), ("▁", "fox")]
TOKENS = [
    *("<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))),
    *(*"▁\nafox", *map("".join, MERGES)),
]
TYPES = [2, 3, 3] + [6] * 256 + [1] * (len(TOKENS) - 259)
SPACED = [*TEXTS, "fox</s>fox</s> a", " a\n\n\n   fox"]


def character_bpe(kind, **options):
    names = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    vocab = {token: i for i, token in enumerate(TOKENS)}
    return kind(vocab=vocab, merges=MERGES, **names, **options).backend_tokenizer


def test_gemma4():
    ours = load(
        model="gemma4",
        tokens=TOKENS,
        token_type=TYPES,
        merges=list(map(" ".join, MERGES)),
        bos_token_id=1,
        add_bos_token=False,
    )
    check(ours, character_bpe(transformers.GemmaTokenizer), SPACED)


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({"metaspace.prepend_scheme": "first"}, {"legacy": False}),
        ({"metaspace.prepend_scheme": "always"}, {"legacy": True}),
        ({"add_space_prefix": False}, {"add_prefix_space": False}),
    ],
)
def test_sentencepiece_prefixes(keys, options):
    scores = [-float(i) for i in range(len(TOKENS))]
    ours = load(model="llama", tokens=TOKENS, token_type=TYPES, scores=scores, **keys)
    check(ours, character_bpe(transformers.LlamaTokenizer, **options), SPACED)


def test_a_user_defined_run_of_spaces_is_spelled_with_spaces():
    ours = load(
        model="llama",
        tokens=[*TOKENS, "▁▁▁"],
        token_type=[*TYPES, 4],
        scores=[0.0] * (len(TOKENS) + 1),
    )
    assert ours.token_bytes(len(TOKENS)) == b"   "
