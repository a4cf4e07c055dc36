"""Logprobs against PEFT's."""

import json
from contextlib import nullcontext
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from sapwood import LoadError, LoRARequest, RequestError, SamplingParams
from sapwood.core.options import EngineOptions
from sapwood.engine.adapters.loading import open_registry
from sapwood.engine.startup.checkpoints import open_checkpoint
from sapwood.models.registry import build_model
from tests.support.adapters import convert_adapter, save_adapter
from tests.support.architectures import CASES
from tests.support.gguf_writer import convert
from tests.support.native import INSTRUCTION_SETS
from tests.support.pictures import asking, data_url, noise, save_gemma
from tests.support.runs import edited_copy, logprob_errors, open_llm, random_ids
from tests.support.tiny import reference_logprobs, save_model

IDS = random_ids(70)


def errors(llm, adapter, expected, ids=IDS):
    params = SamplingParams(max_tokens=0, prompt_logprobs=3)
    wanted = adapter and LoRARequest(str(adapter), 1, adapter)
    [output] = llm.generate(ids, params, lora_request=wanted, use_tqdm=False)
    return logprob_errors(output.prompt_logprobs[1:], expected)


def check(model, adapter, reference, bound=0.02, ids=IDS, **options):
    expected = reference_logprobs(reference, ids)
    with open_llm(model, enable_lora=True, **options) as llm:
        own, without = errors(llm, adapter, expected, ids), errors(llm, None, expected, ids)
    assert own.mean() < min(bound, without.mean() / 10)
    return own.mean()


@pytest.mark.parametrize(
    "settings",
    [
        {"r": 5, "use_rslora": True},
        {"rank_pattern": {"v_proj": 17}, "alpha_pattern": {r"layers\.1\..*up_proj": 40}},
        {"layers_to_transform": [1], "target_modules": ["o_proj", "gate_proj"]},
    ],
    ids=["rslora", "patterns", "one-layer"],
)
def test_options_that_change_the_arithmetic(tiny, tmp_path, settings):
    reference = save_adapter(tiny, tmp_path, **settings)
    for isa in INSTRUCTION_SETS:
        check(tiny, tmp_path, reference, 0.002, instruction_set=isa)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", ["qwen2", "qwen3", "gemma2", "phi3-long", "granite", "gpt2"])
def test_architectures(tmp_path, name):
    model = save_model(tmp_path / "base", CASES[name][0], **CASES[name][1])
    ids = random_ids(140)  # Past the point at which LongRoPE changes.
    reference = save_adapter(model, tmp_path / "adapter")
    for backend in ("native", "torch"):
        check(model, tmp_path / "adapter", reference, 0.004, ids, backend=backend)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_head_that_is_not_tied_to_the_embeddings(tmp_path):
    model = save_model(tmp_path / "base", "llama", tie_word_embeddings=False)
    reference = save_adapter(model, tmp_path / "with_copy", target_modules=["lm_head"])
    with pytest.raises(LoadError, match=r"lm_head\.base_layer"):
        open_llm(model, lora_modules=[f"x={tmp_path / 'with_copy'}"])
    reference.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    for backend in ("native", "torch"):
        check(model, tmp_path / "adapter", reference, 0.004, backend=backend)


@pytest.mark.sweep(0)
def test_triton_and_tensor_parallelism(tiny, tmp_path):
    reference = save_adapter(tiny, tmp_path, rank_pattern={"v_proj": 17})
    small = {"max_lora_rank": 32, "max_num_seqs": 1, "enforce_eager": True}
    check(tiny, tmp_path, reference, 0.004, IDS[:6], backend="triton", **small)
    check(tiny, tmp_path, reference, 0.004, backend="torch", tensor_parallel_size=2)


def test_any_format_of_adapter_on_any_format_of_model(tiny, tiny_gguf, tmp_path):
    reference = save_adapter(tiny, folder := tmp_path / "peft", size=1)
    pickled = edited_copy(folder, tmp_path / "pickled", "adapter_config.json")
    torch.save(load_file(folder / "adapter_model.safetensors"), pickled / "adapter_model.bin")
    (pickled / "adapter_model.safetensors").unlink()
    exact = convert(tiny, tmp_path / "base.gguf", "F32")
    for adapter in (folder, pickled, convert_adapter(folder, tmp_path / "adapter.gguf")):
        for model, bound in ((tiny, 0.004), (exact, 0.004), (tiny_gguf, 0.15)):
            check(model, adapter, reference, bound)


def test_a_real_model(smollm, tmp_path):
    reference = save_adapter(smollm, tmp_path, size=0.2, r=16)
    with open_llm(smollm) as llm:
        ids = llm.get_tokenizer().encode((Path(__file__).parents[2] / "LICENSE").read_text()[:700])
    print(f"mean error {check(smollm, tmp_path, reference, 0.005, ids):.5f}")


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 1]]},
        {"alora_invocation_tokens": [5]},
        {"use_a_method_from_next_year": True},
    ],
    ids=lambda x: next(iter(x)),
)
def test_other_options_are_refused_by_name(tiny, shelf, tmp_path, setting):
    edited_copy(shelf / "a", tmp_path, "adapter_config.json", **setting)
    with pytest.raises(LoadError, match=next(iter(setting))):
        open_llm(tiny, lora_modules=[f"x={tmp_path}"])


def test_adapters_that_do_not_fit(tiny, shelf, tmp_path):
    save_adapter(save_model(tmp_path / "wide", "llama", hidden_size=192), tmp_path / "other")
    stray = edited_copy(shelf / "a", tmp_path / "stray", "adapter_config.json")
    tensors = load_file(shelf / "a/adapter_model.safetensors")
    renamed = {k.replace("layers.1.", "layers.7."): v for k, v in tensors.items()}
    save_file(renamed, stray / "adapter_model.safetensors")
    with open_llm(tiny, enable_lora=True, max_lora_rank=16) as llm:
        for path, cause in [
            (tmp_path / "other", r"another model: its layers\.0\S+ is \d+ by \d+"),
            (stray, r"match no layer.*layers\.7"),
            (shelf / "c", "rank is 40, and --max-lora-rank is 16"),
            (tmp_path / "none", "none"),
        ]:
            with pytest.raises(RequestError, match=cause):
                llm.generate("a", lora_request=LoRARequest("x", 1, path))
    with open_llm(tiny) as llm, pytest.raises(RequestError, match="enable_lora"):
        llm.generate("a", lora_request=LoRARequest("x", 1, shelf / "a"))
    entry = json.dumps({"name": "x", "path": str(shelf / "a")})
    with pytest.raises(LoadError, match="two adapters are called 'x'"):
        open_llm(tiny, lora_modules=[entry, f"x={shelf / 'b'}"])


@pytest.mark.parametrize("trains_tower", [False, True])
def test_a_gemma_3_adapter_that_also_names_vision_layers(tmp_path, trains_tower):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
    reference = peft.get_peft_model(save_gemma(base)[0], config)
    for name, parameter in reference.named_parameters():
        if "lora_B" in name and (trains_tower or "vision" not in name):
            torch.nn.init.normal_(parameter, std=0.15)
    reference.save_pretrained(adapter)
    assert any("vision" in name for name in load_file(adapter / "adapter_model.safetensors"))
    check(base, adapter, reference.eval())

    messages, wanted = asking("What?", data_url(noise())), LoRARequest("a", 1, adapter)
    refuses = pytest.raises(RequestError, match="changes the vision tower")
    with open_llm(base, enable_lora=True) as llm, refuses if trains_tower else nullcontext():
        llm.chat(messages, SamplingParams(max_tokens=1), lora_request=wanted)


def test_an_adapters_terms_outlast_its_file(tiny, tmp_path):
    save_adapter(tiny, tmp_path)
    options = EngineOptions(str(tiny), enable_lora=True)
    mapper = open_registry(build_model(open_checkpoint(options)[1]), options).mapper
    terms = mapper.adapter_weights(pairs := mapper.read(tmp_path)).values()
    before = [term.a.tobytes() + term.b.tobytes() for term in terms]
    (tmp_path / "adapter_model.safetensors").write_bytes(b"")
    assert [term.a.tobytes() + term.b.tobytes() for term in terms] == before
    with pytest.raises(LoadError, match="was overwritten"):
        mapper.adapter_weights(pairs)
