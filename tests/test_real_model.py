"""SmolLM2-135M-Instruct against transformers."""

from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from sapwood import SamplingParams
from tests.support.gguf_writer import convert
from tests.support.runs import logprob_errors, open_llm, score
from tests.support.tiny import reference_logprobs, reference_model

TEXT = (Path(__file__).parents[1] / "LICENSE").read_text()[:3000]
MESSAGES = [{"role": "user", "content": "Name 3 trees, in 2024's style 🌲.\n\n  Thanks!"}]


@pytest.fixture(scope="module")
def reference(smollm):
    return transformers.AutoTokenizer.from_pretrained(smollm), reference_model(smollm, "eager")


def test_logprobs(smollm, reference):
    tokenizer, model = reference
    ids = tokenizer.encode(TEXT)
    assert len(ids) > 512
    with open_llm(smollm) as llm:
        errors = logprob_errors(score(llm, ids), reference_logprobs(model, ids))
    print(f"mean error {errors.mean():.5f}, largest {errors.max():.5f}")
    assert errors.mean() < 0.005


def test_chat_from_safetensors_and_from_gguf(smollm, reference, tmp_path):
    tokenizer, model = reference
    ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    expected = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=20)[0].tolist()
    # transformers 5 rebuilds this tokenizer without its rule for digits, so ask the file itself.
    own_tokenizer = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    for source in (smollm, convert(smollm, tmp_path / "model.gguf")):
        with open_llm(source) as llm:
            [output] = llm.chat(MESSAGES, SamplingParams(temperature=0, max_tokens=20))
            assert llm.get_tokenizer().encode(TEXT) == own_tokenizer.encode(TEXT).ids
        assert output.prompt_token_ids + output.outputs[0].token_ids == expected
        text = tokenizer.decode(expected[len(ids) :], skip_special_tokens=True)
        assert output.outputs[0].text == text.rstrip("\ufffd")  # The limit may cut a character.
