"""A vocabulary in which every word is one token, so that ids show where a text was cut.

`python -m tests.text.probe_vocabulary PATH/llama-tokenize` records llama.cpp's cuts for each name.
"""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
from tokenizers import pre_tokenizers

from sapwood.text.gguf_pre_tokenizers import PRE_TOKENIZERS

RECORDED = Path(__file__).with_name("llama_cpp_cuts.json")
PROBES = (
    "It's THEY'LL'd",
    "a 12 1234567.8",
    "a  5",
    "camelCase XMLs",
    "a.b(c)`$x~ --y",
    "a/\n/b;\n\n c",
    "a \n \n\t b  ",
    "a       b c d",
    "日本かな\uff0c한글。x",
    "हिन्दी ไป็",
    "é\u200cя [\u200cx",
    "ქ\U0001d41aa ©©x",
    "IMGIMGABZx",
    "whole",  # This one is a token that no merges lead to.
)
SPECIAL = ["<s>", "</s>", "<unk>"]


@functools.cache
def _tokens_and_merges(alphabet):
    if alphabet == "byte_level":
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        texts = [*PROBES, *(probe.replace("[\u200c", "[") for probe in PROBES)]
        texts = [to_bytes.pre_tokenize_str(text)[0][0] for text in texts]
    elif alphabet == "metaspace":
        texts = [f" {probe}".replace(" ", "▁").replace("\n", "\n▁") for probe in PROBES]
        texts += [f" {probe}".replace(" ", "▁") for probe in PROBES]
    else:
        texts = [*PROBES, *map(str.lower, PROBES)]
    pieces = {x[i:j] for x in texts for i in range(len(x)) for j in range(i + 1, len(x) + 1)}
    pieces = sorted(x for x in pieces if x == " " or " " not in x)
    merges = [f"{x[:i]} {x[i:]}" for x in pieces if x != "whole" for i in range(1, len(x))]
    return [*SPECIAL, *pieces], merges


def probe_metadata(name):
    tokens, merges = _tokens_and_merges(PRE_TOKENIZERS[name].alphabet)
    fields = {
        "model": "whitespace" if name == "whitespace" else "gpt2",
        "pre": name,
        "tokens": tokens,
        "token_type": [3 if token in SPECIAL else 1 for token in tokens],
        "merges": merges,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "unknown_token_id": 2,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def cuts(metadata, ids):
    """For each probe, the length of each token. The text was the probes, each followed by </s>."""
    tokens = (metadata["tokenizer.ggml.tokens"][i] for i in ids)
    lengths = " ".join(token if token in SPECIAL else str(len(token)) for token in tokens)
    return [part.strip() for part in lengths.split("</s>")[:-1]]


def record(llama_tokenize, folder):
    (folder / "text").write_text("".join(f"{probe}</s>" for probe in PROBES))
    names_by_cuts = {}
    for name in sorted(PRE_TOKENIZERS.keys() - {"gpt2"}):
        writer, metadata = gguf.GGUFWriter(folder / "probe.gguf", "llama"), probe_metadata(name)
        for key, value in metadata.items():
            adders = {str: writer.add_string, list: writer.add_array, int: writer.add_uint32}
            adders[type(value)](key, value)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        files = ["-m", folder / "probe.gguf", "-f", folder / "text"]
        command = [llama_tokenize, *files, "--ids", "--no-escape", "--log-disable"]
        ids = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        names_by_cuts.setdefault("|".join(cuts(metadata, ids)), []).append(name)
    table = {" ".join(names): found for found, names in names_by_cuts.items()}
    RECORDED.write_text(json.dumps(table, indent=0) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(sys.argv[1], Path(scratch))
