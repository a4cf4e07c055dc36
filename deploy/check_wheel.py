"""Checks an installed wheel, with no network and no test dependencies."""

import json
import platform
import tempfile
from importlib.resources import files
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from sapwood import LLM, SamplingParams
from sapwood.backends.cpu import _native

SHAPE = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
}

for name in ("server/playground/index.html", "bench/report.html"):
    assert files("sapwood").joinpath(name).is_file(), f"the wheel lacks {name}"

with tempfile.TemporaryDirectory() as folder:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "config.json").write_text(json.dumps(SHAPE))

    # Every set of kernels that this processor can run gives a prompt the same bits in any batch.
    params = SamplingParams(seed=1, max_tokens=8, logprobs=0)
    for name in _native.instruction_sets():
        options = {"load_format": "dummy", "instruction_set": name, "enable_prefix_caching": False}
        llm = LLM(folder, device="cpu", **options)
        [alone] = llm.generate("oak", params, use_tqdm=False)
        beside, _ = llm.generate(["oak", "mountain ash"], params, use_tqdm=False)
        assert len(alone.outputs[0].token_ids) == 8 and alone.outputs == beside.outputs, name
        print(f"{platform.machine()}: the {name} kernels work")
