"""Writes Q8_0.gguf and Q4_K_M.gguf of random weights in Qwen3.5-0.8B's shapes, for timing.

python benchmarks/random_qwen3_5.py LLAMA_CPP_SOURCE LLAMA_QUANTIZE CHAT_TEMPLATE OUT_FOLDER

transformers makes the model, and llama.cpp converts and quantises it. The vocabulary is that of
llama.cpp's test of Qwen3.5's tokenizer: Qwen2's tokens with Qwen3.5's rules, padded to Qwen3.5's
size. Replies are nonsense, in valid UTF-8, and run to their limit.
"""

import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import decoders

from sapwood.weights.gguf import read_gguf

CONFIG = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "tie_word_embeddings": True,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "linear_num_value_heads": 16,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262_144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
NORMAL_TOKEN, ADDED_TOKEN, UNUSED_TOKEN = 1, 4, 5  # GGUF's types of token.
TAGS = [f"<{end}{x}>" for x in ("think", "tool_call", "tool_response") for end in ("", "/")]


def read_vocabulary(source):
    """The tokenizer's keys, with the chat template's tags, and padding up to the model's rows."""
    metadata = read_gguf(source / "models/ggml-vocab-qwen35.gguf").metadata
    keys = {k.removeprefix("tokenizer.ggml."): x for k, x in metadata.items()}
    keys["tokens"] += TAGS
    keys["token_type"] += [ADDED_TOKEN] * len(TAGS)
    padding = range(len(keys["tokens"]), CONFIG["vocab_size"])
    keys["tokens"] += [f"[PAD{i}]" for i in padding]
    keys["token_type"] += [UNUSED_TOKEN] * len(padding)
    return keys


@torch.no_grad()
def save_model(folder, vocabulary):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **CONFIG)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for name, parameter in model.named_parameters():
        spread = 0.1 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5
        parameter.copy_(torch.randn(parameter.shape) * spread)
        if name.endswith("A_log"):  # Heads remember from a few tokens to hundreds.
            parameter += torch.linspace(-6, 0, len(parameter))
        elif name.endswith(("linear_attn.norm.weight", "model.norm.weight")):
            parameter += 1  # The first is not zero-centred, and the second spreads the logits.
    # Special tokens, and those that are part of a character, get logits too small to be chosen.
    decoder = decoders.ByteLevel()
    pairs = zip(vocabulary["tokens"], vocabulary["token_type"], strict=True)
    unwanted = [kind != NORMAL_TOKEN or "\ufffd" in decoder.decode([x]) for x, kind in pairs]
    model.get_input_embeddings().weight[torch.tensor(unwanted)] *= 0.1
    model.save_pretrained(folder)


def convert(source, folder, vocabulary, template):
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    import conversion

    def set_vocab(self):
        writer, tokens = self.gguf_writer, vocabulary["tokens"]
        writer.add_tokenizer_model(vocabulary["model"])
        writer.add_tokenizer_pre(vocabulary["pre"])
        writer.add_token_list(tokens)
        writer.add_token_types(vocabulary["token_type"])
        writer.add_token_merges(vocabulary["merges"])
        writer.add_eos_token_id(tokens.index("<|im_end|>"))
        writer.add_pad_token_id(tokens.index("<|endoftext|>"))
        writer.add_add_bos_token(False)
        writer.add_chat_template(template)

    converter = conversion.get_model_class("Qwen3_5ForCausalLM")
    converter.set_vocab = set_vocab
    converter._SHARED_INPUT_MERGES = ()  # ik_llama.cpp cannot read Gated DeltaNet's merged inputs.
    sys.argv = ["", str(folder), f"--outfile={folder}/BF16.gguf", "--outtype=bf16", "--no-mtp"]
    sys.argv += ["--model-name=Random weights in Qwen3.5-0.8B's shapes"]
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
    return folder / "BF16.gguf"


if __name__ == "__main__":
    source, quantize, template, out = map(Path, sys.argv[1:])
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as folder:
        save_model(Path(folder), vocabulary := read_vocabulary(source))
        whole = convert(source, Path(folder), vocabulary, template.read_text())
        for kind in ("Q8_0", "Q4_K_M"):
            subprocess.run([quantize, whole, out / f"{kind}.gguf", kind], check=True)
