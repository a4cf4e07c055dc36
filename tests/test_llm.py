"""The shape of the offline API."""

import gc
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers

from sapwood import LLM, LoadError, RequestError, SamplingParams
from tests.support.runs import generate, open_llm

GREEDY = SamplingParams(temperature=0, max_tokens=4)
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def llm(tiny):
    with open_llm(tiny) as llm:
        yield llm


def test_every_form_of_prompt(llm):
    ids = llm.get_tokenizer().encode("the fox")
    forms = ["the fox", ids, {"prompt": "the fox"}, {"prompt_token_ids": np.array(ids)}]
    outputs = llm.generate(forms, GREEDY) + [llm.generate(form, GREEDY)[0] for form in forms]
    assert [output.prompt for output in outputs] == ["the fox", None] * 4
    assert all(x.finished and x.prompt_token_ids == ids for x in outputs)
    assert all(x.outputs == outputs[0].outputs for x in outputs)
    assert len({output.request_id for output in outputs}) == 8
    assert outputs[-1].num_cached_tokens == len(ids) - 1
    assert llm.generate({"prompt": "the fox", "cache_salt": "s"}, GREEDY)[0].num_cached_tokens == 0
    assert llm.generate([]) == []


def test_outputs_keep_the_order_of_their_prompts(llm):
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (9, 1, 5)]
    outputs = llm.generate(["a", "b", "c"], params, priority=[2, 1, 0])
    assert [(x.prompt, len(x.outputs[0].token_ids)) for x in outputs] == [
        ("a", 9),
        ("b", 1),
        ("c", 5),
    ]
    with pytest.raises(RequestError, match="3 items for 2 prompts"):
        llm.generate(["a", "b"], params)


def test_chat(llm):
    prompt = llm.get_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True)
    outputs = llm.chat(HELLO, GREEDY) + llm.chat([HELLO, HELLO], GREEDY)
    assert [output.prompt_token_ids for output in outputs] == [prompt] * 3
    assert outputs[0].prompt == "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"


def test_a_chat_gets_no_second_bos(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "bos")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="B $A", special_tokens=[("B", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ word }}y")
    with open_llm(folder) as llm:
        [output] = llm.chat(HELLO, chat_template_kwargs={"word": "x"})
        assert output.prompt_token_ids == generate(llm, "xy").prompt_token_ids
        assert output.prompt_token_ids.count(1) == 1


def test_the_progress_bar(llm, capsys):
    llm.generate(["a", "b"], GREEDY, use_tqdm=False)
    assert capsys.readouterr().err == ""
    llm.generate(["a", "b"], GREEDY)
    assert "2/2" in capsys.readouterr().err


def test_calls_from_several_threads(llm):
    def ask(i):
        return generate(llm, [10 + i], seed=i).outputs

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(12))) == [ask(i) for i in range(12)]


def test_dropping_an_llm_ends_its_thread(tiny):
    before = set(threading.enumerate())
    llm = open_llm(tiny)
    [thread] = set(threading.enumerate()) - before
    del llm
    gc.collect()
    assert not thread.is_alive()


@pytest.mark.parametrize(
    "option", [{"threads": 0}, {"max_num_seqs": 1.5}, {"load_format": "pt"}, {"hf_overrides": "[]"}]
)
def test_bad_options_are_named(tiny, option):
    with pytest.raises(LoadError, match=f"--{next(iter(option)).replace('_', '-')}"):
        LLM(tiny, **option)
