"""Translates a /generate request."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import Field

from sapwood.core.errors import RequestError
from sapwood.core.sampling_params import MAX_LOGPROBS, SamplingParams
from sapwood.server.fields.bodies import (
    Body,
    GenerationBody,
    Json,
    check_choices,
    read_body,
    split_prompts,
)

OTHER_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
}
FIELDS_PER_PROMPT = ("sampling_params", "lora_path", "cache_salt", "image_data", "rid")
MAX_RID_CHARS = 1024
UNSUPPORTED = (
    *("input_embeds", "audio_data", "video_data", "token_ids_logprob", "session_params"),
    *("return_hidden_states", "custom_logit_processor"),
)


class SamplingFields(GenerationBody):
    """The `sampling_params` of a /generate body."""

    n: int | None = None


class GenerateItem(NamedTuple):
    """One prompt of a batch."""

    prompt: str | list[int]
    fields: SamplingFields
    params: SamplingParams
    images: list[object]
    rid: str | None


class GenerateBody(Body):
    """A /generate body. In a batch, a field has one item for each prompt, or one for all."""

    text: str | list[Any] | None = None
    input_ids: list[Any] | None = None
    sampling_params: Any = None
    image_data: Any = None
    lora_path: Any = None
    rid: Any = None
    cache_salt: Any = None
    priority: int | None = None
    stream: bool | None = None
    return_logprob: bool | None = None
    logprob_start_len: int | None = Field(None, ge=-1)
    top_logprobs_num: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    return_text_in_logprobs: bool | None = None

    def prompts(self) -> list[str | list[int]]:
        if (self.text is None) == (self.input_ids is None):
            raise RequestError("send either text or input_ids", "text")
        self.refuse_fields(UNSUPPORTED)
        return split_prompts(self.input_ids or [] if self.text is None else self.text, self.param)

    @property
    def param(self) -> str:
        return "input_ids" if self.text is None else "text"

    @property
    def is_batch(self) -> bool:
        given = getattr(self, self.param)
        return isinstance(given, list) and bool(given) and isinstance(given[0], str | list)

    @property
    def scores_from(self) -> int | None:
        """The first prompt token whose logprob is wanted, if any is."""
        is_wanted = self.return_logprob and self.logprob_start_len not in (None, -1)
        return self.logprob_start_len if is_wanted else None

    def items(self, defaults: Json) -> Iterator[GenerateItem]:
        """What all the prompts share is read once, however many there are."""
        check_choices(len(prompts := self.prompts()), self.param)
        read: dict[int, tuple[SamplingFields, SamplingParams]] = {}
        for index, prompt in enumerate(prompts):
            given, lora_path, salt, images, rid = (
                self._own(name, index, len(prompts)) for name in FIELDS_PER_PROMPT
            )
            if id(given) not in read:
                read[id(given)] = self._read_params(given or {}, defaults)
            fields, params = read[id(given)]
            own = {"lora_path": lora_path, "cache_salt": salt}
            own |= {"model": self.model, "priority": self.priority}
            fields = read_body(
                SamplingFields, own | {"add_special_tokens": fields.add_special_tokens}
            )
            if isinstance(rid, str) and len(rid) > MAX_RID_CHARS:
                raise RequestError(f"rid has over {MAX_RID_CHARS} characters", "rid")
            images = [
                _url(x)
                for x in (images if isinstance(images, list) else [images] if images else [])
            ]
            yield GenerateItem(
                prompt, fields, params, images, rid if isinstance(rid, str) else None
            )

    def _own(self, name: str, index: int, count: int) -> Any:
        value = getattr(self, name)
        if not (self.is_batch and isinstance(value, list)):
            return value
        if len(value) != count:
            raise RequestError(f"{name} has {len(value)} items for {count} prompts", name)
        return value[index]

    def _read_params(self, given: Any, defaults: Json) -> tuple[SamplingFields, SamplingParams]:
        if not isinstance(given, dict):
            raise RequestError("sampling_params must be an object", "sampling_params")
        values: Json = {OTHER_NAMES.get(name) or name: value for name, value in given.items()}
        fields, depth = read_body(SamplingFields, values), self.top_logprobs_num or 0
        return fields, fields.sampling_params(
            defaults | ({"max_tokens": None} if "max_tokens" in values else {}),
            None,
            logprobs=depth if self.return_logprob else None,
            prompt_logprobs=None if self.scores_from is None else depth,
        )


def _url(image: object) -> object:
    """The URL of an image that SGLang's clients may send as bare base64."""
    return f"data:;base64,{image}" if isinstance(image, str) and ":" not in image[:8] else image
