"""The keys that say how an embedder attends and pools, against transformers."""

import numpy as np
import pytest
import torch
import transformers

from tests.support.architectures import GEMMA
from tests.support.gguf_writer import adding, convert
from tests.support.runs import open_llm, random_ids, refusal
from tests.support.tiny import SHAPE, save_model, train_tokenizer

IDS = random_ids(300)  # Attention works in spans of 256 keys.
POOLS = {1: lambda x: x.mean(0), 2: lambda x: x[0], 3: lambda x: x[-1]}
BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"]}


def assert_embeds_as(model, folder, pool, **options):
    with torch.no_grad():
        reference = transformers.AutoModel.from_pretrained(folder)
        expected = pool(reference(torch.tensor([IDS])).last_hidden_state[0]).numpy()
    with open_llm(model, **options) as llm:
        got = llm.embed({"prompt_token_ids": IDS})[0].outputs.embedding
    np.testing.assert_allclose(got, expected / np.linalg.norm(expected), atol=1e-3)


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize("pooling", POOLS)
def test_a_gguf_file_states_its_pooling_and_causality(tmp_path, pooling, is_causal):
    save_model(tmp_path, "qwen3", is_causal=is_causal)
    edit = adding({"qwen3.pooling_type": pooling, "qwen3.attention.causal": is_causal})
    file = convert(tmp_path, tmp_path / "m.gguf", "F32", edit=edit)
    assert_embeds_as(file, tmp_path, POOLS[pooling])
    if not is_causal:
        assert "qwen3.attention.causal" in refusal(file, runner="generate")


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma3_text", GEMMA | BOTH_KINDS | {"use_bidirectional_attention": True}),
        ("mistral", {"sliding_window": 20, "is_causal": False}),
    ],
)
def test_a_window_has_two_sides_where_attention_has(tmp_path, model_type, settings, backend):
    assert_embeds_as(
        save_model(tmp_path, model_type, **settings), tmp_path, POOLS[3], backend=backend
    )


def test_bert_as_a_decoder_is_causal(tmp_path):
    torch.manual_seed(0)
    config = transformers.BertConfig(**SHAPE, is_decoder=True, initializer_range=0.15)
    transformers.BertModel(config).save_pretrained(tmp_path)
    train_tokenizer().save(str(tmp_path / "tokenizer.json"))
    assert_embeds_as(tmp_path, tmp_path, POOLS[2])
