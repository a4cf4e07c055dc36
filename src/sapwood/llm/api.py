"""`LLM`, which generates, chats, embeds and scores in the caller's process."""

import itertools
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, Self

from sapwood.chat.conversation import Conversation
from sapwood.chat.parser import ReplyParser
from sapwood.chat.parts import as_message
from sapwood.chat.processor import ChatProcessor
from sapwood.chat.tools import ToolChoice
from sapwood.core.errors import RequestError
from sapwood.core.foreign_flags import engine_options
from sapwood.core.lora_request import LoRARequest
from sapwood.core.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    Update,
)
from sapwood.core.sampling_params import SamplingParams
from sapwood.core.weight import Floats
from sapwood.engine.adapters.registry import Adapter
from sapwood.engine.cache_view import EngineCacheView
from sapwood.engine.encoders.batcher import Passage
from sapwood.engine.encoders.encoder import Encoder
from sapwood.engine.encoders.scoring import Scoring
from sapwood.engine.engine import Engine
from sapwood.engine.inputs.group import RequestGroup
from sapwood.engine.inputs.processor import InputProcessor
from sapwood.engine.inputs.spec import RequestSpec
from sapwood.engine.loaded_models import LoadedModels
from sapwood.llm.prompts import (
    Documents,
    Input,
    Messages,
    Prompt,
    one_each,
    read_document_lists,
    read_prompts,
)
from sapwood.llm.tokenizer import PublicTokenizer

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A model in this process. Calls from several threads are batched together.

    `options` are the flags of `sapwood serve`, in snake case.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        settings = engine_options(os.fspath(model), options)
        self._models = LoadedModels(settings)
        weakref.finalize(self, self._models.close)
        self._chat = ChatProcessor(self._models.tokenizer, settings, takes_images=self._models.sees)
        self._request_ids = itertools.count()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. A lower `priority` runs sooner."""
        inputs = read_prompts(prompts)
        params = self._params(sampling_params, len(inputs))
        return self._run(RequestGroup(), inputs, params, priority, lora_request, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        documents: Documents | Sequence[Documents] | None = None,
        document_reuse: str | None = None,
    ) -> list[RequestOutput]:
        """One output for each conversation. Each choice has its raw `text`, and its `message`.

        `documents` is one list for all of the conversations, or a list for each.
        """
        batch: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        chosen, variables = ToolChoice.parse(tool_choice), chat_template_kwargs or {}
        params = self._params(sampling_params, len(batch))
        passages = read_document_lists(documents, len(batch))
        adapters = one_each(lora_request, len(batch), "lora_request")
        group, turns = RequestGroup(), []
        for i, each in enumerate(batch):
            conversation = Conversation(
                list(each), tools, add_generation_prompt, continue_final_message, variables, chosen
            )
            given = conversation.given_documents(passages[i], document_reuse)
            cache = EngineCacheView(self._engine, group, self._adapter(adapters[i]))
            turns.append(self._chat.turn(self._chat.arrange(given, cache), params[i]))
        inputs = [Input(turn.prompt, None, turn.images, turn.constraint) for turn in turns]
        outputs = self._run(group, inputs, params, None, lora_request, use_tqdm)
        for turn, output in zip(turns, outputs, strict=True):
            output.document_order = turn.document_order
            for choice in output.outputs:
                (parser := ReplyParser(turn.reply_format)).feed(choice.text, choice.finish_reason)
                choice.message = as_message(parser.parts)
                if parser.finish_reason == "length":
                    choice.finish_reason = "length"
        return outputs

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """One output for each prompt. `use_tqdm` has no effect here, or in `score`."""
        _, encoder = self._models.encoder(None, scores=False)
        encoder.check_dimensions(dimensions)
        inputs = read_prompts(prompts)
        if any(each.images for each in inputs):
            raise RequestError("an embedder takes only text", "multi_modal_data")
        if not inputs:
            return []
        contents, prompt = [x.content for x in inputs], encoder.pooling.prompt(prompt_name)
        passages = encoder.passages(contents, truncate_prompt_tokens, "prompts", prompt=prompt)
        rows = encoder.embeddings(_wait(encoder, passages), dimensions).tolist()
        return [
            PoolingRequestOutput(str(next(self._request_ids)), EmbeddingOutput(row), x.token_ids)
            for row, x in zip(rows, passages, strict=True)
        ]

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """One output for each document, against the one query or its own."""
        _, encoder = self._models.encoder(None, scores=True)
        job = Scoring(encoder, queries, documents, truncate_prompt_tokens, instruction=instruction)
        scores = job.scores(_wait(encoder, job.passages))
        return [
            PoolingRequestOutput(str(next(self._request_ids)), ScoringOutput(score), x.token_ids)
            for score, x in zip(scores, job.passages[-len(scores) :], strict=True)
        ]

    def get_tokenizer(self) -> PublicTokenizer:
        return PublicTokenizer(self._models.tokenizer, self._chat.template)

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation config asks for. Applies when no params are passed."""
        return SamplingParams(**self._input_processor.defaults)

    def close(self) -> None:
        """Stops the engine's threads. The memory is freed with this object."""
        self._models.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        return self._models.engine

    @property
    def _input_processor(self) -> InputProcessor:
        return self._engine.input_processor

    def _params(self, params: Params, count: int) -> Sequence[SamplingParams]:
        return one_each(params or self.get_default_sampling_params(), count, "sampling_params")

    def _adapter(self, wanted: LoRARequest | None) -> Adapter | None:
        if wanted is None:
            return None
        if (registry := self._input_processor.adapters) is None:
            raise RequestError("lora_request needs LLM(..., enable_lora=True)", "lora_request")
        return registry.find_or_add(
            wanted.lora_name, os.fspath(wanted.lora_path), wanted.lora_int_id
        )

    def _run(
        self,
        group: RequestGroup,
        inputs: Sequence[Input],
        params: Sequence[SamplingParams],
        priority: Sequence[int] | None,
        lora_request: Adapters,
        show_progress: bool,
    ) -> list[RequestOutput]:
        priorities = one_each(priority or 0, len(inputs), "priority")
        adapters = one_each(lora_request, len(inputs), "lora_request")
        choices = [
            self._input_processor.add(
                group,
                each.content,
                params[i],
                add_special_tokens=each.constraint is None,
                priority=priorities[i],
                cache_salt=each.cache_salt,
                constraint=each.constraint,
                adapter=self._adapter(adapters[i]),
                images=each.images,
            )
            for i, each in enumerate(inputs)
        ]
        results = iter(self._collect(group, show_progress))
        return [
            self._output(each.content, specs[0], [next(results) for _ in specs])
            for each, specs in zip(inputs, choices, strict=True)
        ]

    def _collect(self, group: RequestGroup, show_progress: bool) -> list[Update]:
        from tqdm.auto import tqdm

        results = [Update(index) for index in range(len(group.specs))]
        num_tokens = 0
        with (
            tqdm(
                total=len(group.specs), desc="Generating", unit="req", disable=not show_progress
            ) as bar,
            closing(self._engine.stream(group)) as updates,
        ):
            for update in updates:
                results[update.index].extend(update)
                num_tokens += len(update.token_ids)
                bar.set_postfix_str(f"{num_tokens} tokens", refresh=False)
                bar.update(update.finish_reason is not None)
        return results

    def _output(self, content: object, first: RequestSpec, results: list[Update]) -> RequestOutput:
        table = self._input_processor.tokenizer.logprob_table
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


def _wait(encoder: Encoder, passages: Sequence[Passage]) -> list[Floats]:
    future = encoder.submit(passages)
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C.
