"""Pictures drawn for tests, and tiny models that see."""

import base64
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

from tests.support.architectures import GEMMA
from tests.support.tiny import SHAPE, TEMPLATE, train_tokenizer

TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 2, "image_size": 64, "patch_size": 8}
GEMMA_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else 'MARKER' }}{% endfor %}{% endif %}"
)


def shape(kind="ellipse", colour="red", size=(320, 240)):
    image = Image.new("RGB", size, "white")
    x, y = size[0] // 2, size[1] // 2
    getattr(ImageDraw.Draw(image), kind)((x - 80, y - 80, x + 80, y + 80), colour)
    return image


def noise(seed=0, size=(90, 50)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image, kind="PNG", **options):
    data = image if isinstance(image, bytes) else encoded(image, kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}"


def asking(text, *urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def save_gemma(folder):
    """Returns transformers' model and processor."""
    torch.manual_seed(0)
    text = (
        SHAPE
        | GEMMA
        | {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
    )
    ids = {"boi_token_index": 330, "eoi_token_index": 331, "image_token_index": 332}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=TOWER, mm_tokens_per_image=16, **ids
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_plain_norm = "vision" in name and "norm" in name and "weight" in name
            parameter.normal_(float(is_plain_norm), 0.3 if parameter.ndim == 1 else 0.12)
    model.save_pretrained(folder)
    backend = train_tokenizer()
    backend.add_special_tokens(list(GEMMA_TOKENS.values()))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", extra_special_tokens=GEMMA_TOKENS
    )
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessorPil(size={"height": 64, "width": 64}),
        tokenizer,
        TEMPLATE.replace("{{ m.content }}", PARTS.replace("MARKER", GEMMA_TOKENS["boi_token"])),
        image_seq_length=16,
    )
    processor.save_pretrained(folder)
    assert json.loads((folder / "config.json").read_text())["model_type"] == "gemma3"
    return model, processor
