"""Folders whose other files add to `tokenizer.json`, against transformers' AutoTokenizer."""

import json

import jinja2
import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from sapwood import LoadError
from sapwood.text.from_folder import tokenizer_from_folder
from tests.support.tiny import train_tokenizer

TEXTS = ["", "The <a> fox<b> <c>x <d> dog", " Fóx <|im_end|> the<|im_start|> </s>fox 字 <old> a"]
FLAGS = {"lstrip": False, "rstrip": False, "normalized": False, "single_word": False}
NEXT_ID = train_tokenizer().get_vocab_size() + 1  # After <old>.


def token(content, **flags):
    return {"content": content, "special": True} | FLAGS | flags


def listing(*tokens, start=NEXT_ID):
    """As transformers saves it: with those of `tokenizer.json` too."""
    old = dict(enumerate(map(token, ("<|endoftext|>", "<|im_start|>", "<|im_end|>"))))
    old[NEXT_ID - 1] = token("<old>", special=False)
    return {"added_tokens_decoder": old | dict(enumerate(tokens, start))}


def save(folder, backend, config, **files):
    backend.save(str(folder / "tokenizer.json"))
    for name, content in {"tokenizer_config": config, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def byte_level():
    backend = train_tokenizer()
    backend.add_tokens([AddedToken("<old>", normalized=False)])
    return backend


def check(folder):
    ours = tokenizer_from_folder(folder)
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert ours.encode(text, add_special_tokens=True) == reference.encode(text), text
    added = reference.added_tokens_decoder
    assert ours.special_ids == {i for i, token in added.items() if token.special}
    assert ours.named_tokens == reference.special_tokens_map


CASES = {
    "listed": (listing(token("<a>"), token("<b>", special=False)), {}),
    "stripping": (listing(token("<a>", lstrip=True), token("<b>", rstrip=True)), {}),
    "single word": (listing(token("<c>", single_word=True)), {}),
    "flags that differ": (listing(token("<|im_end|>", rstrip=True, lstrip=True), start=2), {}),
    "special in the config": (listing(token("<old>"), start=NEXT_ID - 1), {}),
    "listed and named": (listing(token("<a>", special=False)) | {"pad_token": "<a>"}, {}),
    "named": ({"pad_token": "<a>", "eos_token": "<b>", "image_token": "<c>"}, {}),
    "named and present": ({"pad_token": "<old>"}, {}),
    "named, present and listed": (listing() | {"pad_token": "<old>"}, {}),
    "named for the model and present": ({"image_token": "<old>"}, {}),
    "additional and present": ({"additional_special_tokens": ["<old>"]}, {}),
    "named with flags": ({"eos_token": token("<a>", lstrip=True) | {"__type": "AddedToken"}}, {}),
    "additional": ({"additional_special_tokens": ["<b>", "<a>"], "pad_token": "<c>"}, {}),
    "extra": ({"extra_special_tokens": ["<b>"], "additional_special_tokens": ["<a>"]}, {}),
    "extra by name": ({"extra_special_tokens": {"image_token": "<a>"}}, {}),
    "added_tokens.json": (
        {"eos_token": "<b>"},
        {"added_tokens": {"<b>": NEXT_ID + 1, "<a>": NEXT_ID}},
    ),
    "special_tokens_map.json": (
        {"eos_token": "<d>"},
        {"special_tokens_map": {"eos_token": token("<a>", rstrip=True), "pad_token": "<b>"}},
    ),
    "additional in the map": ({}, {"special_tokens_map": {"additional_special_tokens": ["<a>"]}}),
    "additional in both": (
        {"additional_special_tokens": ["<b>"]},
        {"special_tokens_map": {"additional_special_tokens": ["<a>"]}},
    ),
    "extra in both": (
        {"extra_special_tokens": ["<b>"]},
        {"special_tokens_map": {"extra_special_tokens": ["<a>"]}},
    ),
    "added and additional": (
        {"additional_special_tokens": ["<a>"]},
        {"added_tokens": {"<a>": NEXT_ID}},
    ),
    "older files are stale": (
        listing(token("<a>")),
        {"added_tokens": {"<b>": NEXT_ID + 1}, "special_tokens_map": {"pad_token": "<c>"}},
    ),
    "add_bos_token": ({"bos_token": "<|im_start|>", "add_bos_token": True}, {}),
    "add_eos_token": ({"eos_token": "<|im_end|>", "add_eos_token": True}, {}),
    "add_prefix_space": ({"add_prefix_space": True}, {}),
}


@pytest.mark.parametrize("class_name", ["PreTrainedTokenizerFast", "GPT2Tokenizer"])
@pytest.mark.parametrize("case", CASES)
def test_added_tokens_equal_transformers(tmp_path, class_name, case):
    config, files = CASES[case]
    check(save(tmp_path, byte_level(), config | {"tokenizer_class": class_name}, **files))


def test_the_post_processor_decides_on_bos(tmp_path):
    backend = byte_level()
    backend.post_processor = processors.TemplateProcessing("b $A", special_tokens=[("b", 1)])
    check(save(tmp_path, backend, {"bos_token": "<|im_start|>", "add_bos_token": False}))


def test_a_prefix_space_reaches_the_last_step_of_a_sequence(tmp_path):
    vocab = train_tokenizer().get_vocab()
    backend = transformers.Qwen2Tokenizer(vocab=vocab).backend_tokenizer
    check(save(tmp_path, backend, {"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": True}))


@pytest.mark.parametrize("model_type", ["llama", "mistral", "phi3"])
@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_options(tmp_path, model_type, options):
    tokens = ["<unk>", "<s>", "</s>", *"▁fox", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {token: i for i, token in enumerate(tokens)}
    backend = transformers.LlamaTokenizer(vocab=vocab).backend_tokenizer
    backend.pre_tokenizer = None
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    config = {"tokenizer_class": "LlamaTokenizerFast", **options}
    save(tmp_path, backend, config)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    check(tmp_path)


@pytest.mark.parametrize(
    "options",
    [{}, {"do_lower_case": False}, {"strip_accents": False}, {"tokenize_chinese_chars": False}],
)
def test_bert_options(tmp_path, options):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "fox", "fóx", "Fóx", "the", "字"]
    vocab = {token: i for i, token in enumerate(tokens)}
    backend = transformers.BertTokenizer(vocab=vocab).backend_tokenizer
    check(save(tmp_path, backend, {"tokenizer_class": "BertTokenizer", **options}))


@pytest.mark.parametrize(
    ("model_type", "version", "is_fixed"),
    [("mistral", "4.50.0", True), ("mistral", "5.1.0", False), ("llama", "4.50.0", False)],
)
def test_fix_mistral_regex(tmp_path, model_type, version, is_fixed):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "aB", *map("<{}>".format, range(10**5))]
    backend = Tokenizer(models.BPE({x: i for i, x in enumerate(tokens)}, [("a", "B")]))
    words = pre_tokenizers.Split(Regex(r"\p{L}+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "fix_mistral_regex": True}
    model = {"model_type": model_type, "transformers_version": version}
    (save(tmp_path, backend, settings) / "config.json").write_text(json.dumps(model))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("aB")
    assert tokenizer_from_folder(tmp_path).encode("aB", add_special_tokens=True) == expected
    assert len(expected) == 1 + is_fixed


def test_a_template_for_tools_as_transformers_saves_it(tmp_path):
    saved = transformers.TokenizersBackend(tokenizer_object=train_tokenizer())
    saved.chat_template = {"default": "plain", "tool_use": "with tools"}
    saved.save_pretrained(tmp_path)
    template = jinja2.Template(tokenizer_from_folder(tmp_path).chat_template)
    assert (template.render(), template.render(tools=[1])) == ("plain", "with tools")


def test_a_published_tokenizer_json_is_kept_where_a_class_would_rebuild_it(smollm):
    published = transformers.TokenizersBackend.from_pretrained(smollm)
    text = "a  1 ½<|im_end|>"
    ids = tokenizer_from_folder(smollm).encode(text, add_special_tokens=True)
    assert ids == published.encode(text)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (listing(token("<a>"), start=NEXT_ID + 5), f"'<a>' the id {NEXT_ID + 5}"),
        (listing(token("<renamed>"), start=2), "'<renamed>' the id 2"),
        ({"split_special_tokens": True}, "split_special_tokens"),
        ({"added_tokens_decoder": ["<a>"]}, "damaged"),
        ({"additional_special_tokens": [7]}, "damaged"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, config, cause):
    with pytest.raises(LoadError, match=cause):
        tokenizer_from_folder(save(tmp_path, byte_level(), config))
