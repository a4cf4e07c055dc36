"""The offline API, shaped like vLLM's."""

import itertools
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import closing
from numbers import Integral
from typing import Any, Self, TypeVar

from sapwood.chat.conversation import Conversation
from sapwood.chat.parts import as_message
from sapwood.chat.reader import Reader
from sapwood.chat.template import ChatTemplate
from sapwood.chat.tools import ToolChoice
from sapwood.chat.turn import Chat
from sapwood.core.constraints import Constraint
from sapwood.core.errors import RequestError
from sapwood.core.options import EngineOptions
from sapwood.core.outputs import CompletionOutput, RequestOutput, Update
from sapwood.core.sampling_params import SamplingParams
from sapwood.engine.engine import Engine
from sapwood.engine.loading import load
from sapwood.engine.request import Request
from sapwood.text.tokenizer import Tokenizer

T = TypeVar("T")
# Text, token ids, or {"prompt": text} or {"prompt_token_ids": ids} with an optional "cache_salt".
Prompt = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model in this process. Calls from several threads are batched together.

    `options` are the flags of `sapwood serve`, in snake case.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        settings = EngineOptions(os.fspath(model), **options)
        self._intake, stepper = load(settings)
        self._chat = Chat(self._intake.tokenizer, settings)
        self._engine = Engine(self._intake, stepper)
        self._request_ids = itertools.count()
        weakref.finalize(self, self._engine.close)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. A lower `priority` runs sooner."""
        batch: Any = prompts
        if isinstance(batch, str | Mapping) or (len(batch) and isinstance(batch[0], Integral)):
            batch = [batch]
        return self._run(batch, self._params(sampling_params, batch), priority, None, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One output for each conversation. Each choice has its raw `text`, and its `message`."""
        batch: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        settings = (
            tools,
            add_generation_prompt,
            continue_final_message,
            chat_template_kwargs or {},
            ToolChoice.parse(tool_choice),
        )
        params = self._params(sampling_params, batch)
        turns = [
            self._chat.turn(Conversation(list(each), *settings), own)
            for each, own in zip(batch, params, strict=True)
        ]
        constraints = [turn.constraint for turn in turns]
        outputs = self._run([turn.prompt for turn in turns], params, None, constraints, use_tqdm)
        for turn, output in zip(turns, outputs, strict=True):
            for choice in output.outputs:
                (reader := Reader(turn.layout)).feed(choice.text, choice.finish_reason)
                choice.message = as_message(reader.parts)
                if reader.finish_reason == "length":
                    choice.finish_reason = "length"
        return outputs

    def get_tokenizer(self) -> "PublicTokenizer":
        return PublicTokenizer(self._intake.tokenizer, self._chat.template)

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation config asks for. Applies when no params are passed."""
        return SamplingParams(**self._intake.defaults)

    def close(self) -> None:
        """Stops the engine's thread. The memory is freed with this object."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _params(self, params: Params, prompts: Sequence[Any]) -> Sequence[SamplingParams]:
        return _one_each(params or self.get_default_sampling_params(), prompts, "sampling_params")

    def _run(
        self,
        prompts: Sequence[Prompt],
        params: Sequence[SamplingParams],
        priority: Sequence[int] | None,
        constraints: Sequence[Constraint] | None,
        show_progress: bool,
    ) -> list[RequestOutput]:
        """Only chats have `constraints`."""
        contents = [_content(prompt) for prompt in prompts]
        priorities = _one_each(priority or 0, prompts, "priority")
        groups = [
            self._intake.requests(
                content,
                params[i],
                add_special_tokens=constraints is None,
                priority=priorities[i],
                cache_salt=salt,
                constraint=constraints[i] if constraints else None,
            )
            for i, (content, salt) in enumerate(contents)
        ]
        results = iter(self._collect([x for group in groups for x in group], show_progress))
        return [
            self._output(content, group[0], [next(results) for _ in group])
            for (content, _), group in zip(contents, groups, strict=True)
        ]

    def _collect(self, requests: list[Request], show_progress: bool) -> list[Update]:
        from tqdm.auto import tqdm

        results = [Update(index) for index in range(len(requests))]
        num_tokens = 0
        with (
            tqdm(
                total=len(requests), desc="Generating", unit="req", disable=not show_progress
            ) as bar,
            closing(self._engine.stream(requests)) as updates,
        ):
            for update in updates:
                results[update.index].extend(update)
                num_tokens += len(update.token_ids)
                bar.set_postfix_str(f"{num_tokens} tokens", refresh=False)
                bar.update(update.finish_reason is not None)
        return results

    def _output(self, content: object, first: Request, results: list[Update]) -> RequestOutput:
        table = self._intake.tokenizer.logprob_table
        has_logprobs = first.sampling.params.logprobs is not None
        scores = results[0].prompt_logprobs
        return RequestOutput(
            request_id=str(next(self._request_ids)),
            prompt=content if isinstance(content, str) else None,
            prompt_token_ids=first.prompt.token_ids,
            prompt_logprobs=None if scores is None else [None, *map(table, scores)],
            outputs=[
                CompletionOutput(
                    index,
                    result.text,
                    result.token_ids,
                    sum(x.logprob for x in result.logprobs) if has_logprobs else None,
                    list(map(table, result.logprobs)) if has_logprobs else None,
                    result.finish_reason,
                    result.stop_reason,
                )
                for index, result in enumerate(results)
            ],
            finished=True,
            num_cached_tokens=results[0].num_cached_tokens,
        )


class PublicTokenizer:
    """The part of a transformers tokenizer that programs use beside an engine."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        self.bos_token = tokenizer.named_tokens.get("bos_token")
        self.eos_token = tokenizer.named_tokens.get("eos_token")
        self.bos_token_id = tokenizer.token_id(self.bos_token) if self.bos_token else None
        self.eos_token_id = tokenizer.token_id(self.eos_token) if self.eos_token else None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def apply_chat_template(
        self,
        conversation: Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> str | list[int]:
        messages: Any = list(conversation)
        text = self._template.render(
            Conversation(messages, tools, add_generation_prompt, continue_final_message, variables)
        )
        return self.encode(text, add_special_tokens=False) if tokenize else text


def _content(prompt: Prompt) -> tuple[str | Sequence[int], str | None]:
    """A prompt's text or ids, and its cache salt."""
    if not isinstance(prompt, Mapping):
        return prompt, None
    if prompt.get("multi_modal_data"):
        raise RequestError("this model takes only text", "multi_modal_data")
    if (content := prompt.get("prompt_token_ids", prompt.get("prompt"))) is None:
        raise RequestError("a prompt needs the key prompt or prompt_token_ids", "prompt")
    return content, prompt.get("cache_salt")


def _one_each(value: T | Sequence[T], prompts: Sequence[Prompt], name: str) -> Sequence[T]:
    if not isinstance(value, Sequence):
        return [value] * len(prompts)
    if len(value) != len(prompts):
        raise RequestError(f"{name} has {len(value)} items for {len(prompts)} prompts", name)
    return value
