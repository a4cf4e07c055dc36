"""Runs a request's images through the vision tower, in the caller's thread, and keeps the rows."""

import hashlib
import logging
import re
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sapwood.backends.choice import Backend
from sapwood.core.batch import MAX_SPAN_TOKENS, Chunk, SampleSpec
from sapwood.core.errors import LoadError, RequestError
from sapwood.core.executor import Executor
from sapwood.core.weight import Floats
from sapwood.engine.inputs.prompt import ImageSpan, Prompt
from sapwood.models.base import Architecture
from sapwood.models.siglip import build_vision, vision_family
from sapwood.text.control_tokens import RenderedPrompt
from sapwood.text.tokenizer import Tokenizer
from sapwood.weights.files import read_json
from sapwood.weights.gguf import GgufFile

if TYPE_CHECKING:
    from sapwood.images.pictures import ImageInput

logger = logging.getLogger(__name__)

MAX_IMAGES = 32
CACHE_BYTES = 256 << 20


class VisionEncoder:
    """Turns a request's images into the embeddings that replace their tokens."""

    def __init__(
        self, folder: Path, model: Architecture, tokenizer: Tokenizer, backend: Backend
    ) -> None:
        from sapwood.images.layouts import LAYOUTS

        options, family = backend.options, vision_family(model.config)
        self._tower, self._connector = build_vision(model.checkpoint, model.width)
        self._tile_tokens, self._is_span = self._connector.context_length, family == "gemma3"
        self.span_tokens = self._tile_tokens if self._is_span else 0  # No step may cut so many.
        if self.span_tokens > MAX_SPAN_TOKENS:
            raise LoadError(
                f"an image takes {self._tile_tokens} tokens; the limit is {MAX_SPAN_TOKENS}"
            )
        settings = read_json(folder / "processor_config.json", required=False).get(
            "image_processor"
        )
        settings = settings or read_json(folder / "preprocessor_config.json", required=False)
        settings = {**settings, **(options.mm_processor_kwargs or {})}
        self._layout = LAYOUTS[str(family)](settings, self._tower.side, self._tile_tokens)
        if (filler := tokenizer.token_id(self._layout.filler)) is None:
            raise LoadError(f"the tokenizer lacks the image token {self._layout.filler}")
        self._filler_id, hosts = filler, options.allowed_media_domains or ()
        self._control_tokens = tokenizer.control_tokens
        self._hosts = [hosts] if isinstance(hosts, str) else hosts
        self._executors = [_open(backend, part) for part in (self._tower, self._connector)]
        self._encoding, self._caching = threading.Lock(), threading.Lock()
        self._cache: OrderedDict[tuple[str | None, bytes], tuple[Floats, int]] = OrderedDict()

    def expand(self, text: str, images: Sequence[object]) -> tuple[str, list["ImageInput"]]:
        """Writes each image out in place of its marker. Nothing is decoded yet."""
        from sapwood.images.pictures import ImageInput
        from sapwood.images.sources import ImageBudget

        if len(images) > MAX_IMAGES:
            raise RequestError(
                f"there are {len(images)} images; the limit is {MAX_IMAGES}", "messages"
            )
        marker, filler = self._layout.marker, self._layout.filler
        if isinstance(text, RenderedPrompt):
            prompt = text
        else:
            prompt = RenderedPrompt.of(re.split(f"({re.escape(marker)}|{re.escape(filler)})", text))
        tokens = prompt.pieces[1::2]
        num_markers = tokens.count(marker)
        if num_markers != len(images) or filler in {*tokens} - {marker}:
            raise RequestError(
                f"the prompt has {len(images)} images and {num_markers} of {marker}; "
                "its text must not hold the model's image tokens",
                "messages",
            )
        budget = ImageBudget()
        pictures = [ImageInput(image, self._hosts, budget) for image in images]
        written = (self._control_tokens.split(self._layout.text(x.size)) for x in pictures)
        prompt = prompt.expand(marker, written)
        return prompt if isinstance(text, RenderedPrompt) else str(prompt), pictures

    def fill(self, prompt: Prompt, pictures: Sequence["ImageInput"], salt: str | None) -> Prompt:
        places = np.flatnonzero(np.array(prompt.token_ids) == self._filler_id)
        starts, image_spans = iter(places[:: self._tile_tokens].tolist()), []
        for picture in pictures:
            rows, digest = self._encoded(picture, salt)
            for tile in np.split(rows, len(rows) // self._tile_tokens):
                image_spans.append(ImageSpan(next(starts), tile, digest, self._is_span))
        return replace(prompt, image_spans=image_spans)

    def _encoded(self, picture: "ImageInput", salt: str | None) -> tuple[Floats, int]:
        if found := self._recall(key := (salt, picture.digest())):
            return found
        with self._encoding:
            if found := self._recall(key):  # Another request has just encoded the same image.
                return found
            rows = np.concatenate([self._encode(x) for x in self._layout.tiles(picture.rgb())])
            # The digest is of the rows, not the image, so it covers the tower and its settings.
            found = rows, int.from_bytes(b"\1" + hashlib.sha256(rows.data).digest()[:16])
            with self._caching:
                self._cache[key] = found
                while sum(x.nbytes for x, _ in self._cache.values()) > CACHE_BYTES:
                    self._cache.popitem(last=False)
        return found

    def _recall(self, key: tuple[str | None, bytes]) -> tuple[Floats, int] | None:
        with self._caching:
            if key in self._cache:
                self._cache.move_to_end(key)
            return self._cache.get(key)

    def _encode(self, tile: Floats) -> Floats:
        states = _run(self._executors[0], self._tower.patches(tile))
        return _run(self._executors[1], self._connector.gather(states))


def open_vision_encoder(
    source: GgufFile | Path, model: Architecture, tokenizer: Tokenizer, backend: Backend
) -> VisionEncoder | None:
    if not (model.takes_images and isinstance(source, Path)):
        return None
    if backend.options.language_model_only:
        return None
    if find_spec("PIL") is None:
        logger.warning('serving text only: for images, run `pip install ".[vision]"`')
        return None
    return VisionEncoder(source, model, tokenizer, backend)


def _open(backend: Backend, model: Architecture) -> Executor:
    executor = backend.open_beside(model, model.context_length, model.context_length)
    if executor.num_pages * executor.page_tokens < model.context_length:
        raise LoadError(
            "there is too little memory for the vision tower; see --language-model-only"
        )
    return executor


def _run(executor: Executor, rows: Floats) -> Floats:
    count, pages = len(rows), list(range(executor.num_pages))
    return executor.logits(
        [Chunk([0] * count, 0, pages, [SampleSpec()] * count, -1, [(0, rows)], [(0, count)])]
    )
