"""Writes updates as a text completion, whole or in chunks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

from sapwood.core.batch import SampledToken
from sapwood.core.outputs import Update
from sapwood.engine.inputs.spec import RequestSpec
from sapwood.server.fields.bodies import Json
from sapwood.server.openai.bodies import CompletionBody
from sapwood.server.openai.replies import OpenAiReply
from sapwood.server.replies.logprobs import LOGPROB_FLOOR
from sapwood.server.replies.size_limits import check_prompt_output
from sapwood.text.tokenizer import Tokenizer


class CompletionReply(OpenAiReply):
    """Writes each choice's text, after its prompt if the body asks for an echo."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        body: CompletionBody,
        model: str,
        tokenizer: Tokenizer,
        requests: Sequence[RequestSpec],
        echoes: Sequence[str],
    ) -> None:
        """`echoes` has a text for each prompt."""
        super().__init__(body, model, tokenizer, requests)
        self.echoes = echoes
        self.num_prompt_logprobs = check_prompt_output(
            requests,
            "prompt",
            repeats_prompt=bool(body.return_token_ids),
            echo_chars=sum(map(len, echoes)) * self.params.n,
        )
        self._held: dict[int, list[Update]] = defaultdict(list)
        self._offsets: dict[int, int] = {}
        self._scores: dict[int, list[SampledToken]] = {}  # By prompt, from its first choice.

    def whole(self, outputs: Sequence[Update]) -> Json:
        return self.wrap_whole([self._choice(output) for output in outputs])

    def chunks(self, update: Update) -> Iterator[Json]:
        prompt_index = update.index // self.params.n
        self._note_scores(update)
        self._held[prompt_index].append(update)
        if self.params.prompt_logprobs is not None and prompt_index not in self._scores:
            return  # A choice that hit the cache has overtaken the one that scores the prompt.
        for each in self._held.pop(prompt_index):
            if each.index not in self._begun or each.text or self.needs_chunk(each):
                yield self.wrap_chunk(self._choice(each))
            else:
                self.count_usage(each)

    def _note_scores(self, update: Update) -> None:
        if update.prompt_logprobs is not None:
            self._scores[update.index // self.params.n] = update.prompt_logprobs

    def _choice(self, update: Update) -> Json:
        prompt_index = update.index // self.params.n
        self._note_scores(update)
        is_first, scores = self.count_usage(update), self._scores.get(prompt_index)
        rows: list[SampledToken | int] = list(update.logprobs)
        if is_first and self.body.echo:  # Nothing precedes the first token, so it has no score.
            rows = [self.prompts[prompt_index].token_ids[0], *(scores or ()), *rows]
        logprobs = partial(self._logprobs, update.index, rows)  # Made only as it is encoded.
        text = self.echoes[prompt_index] + update.text if is_first else update.text
        choice = self.choice(
            update, "text", text, None if self.params.logprobs is None else logprobs
        )
        return choice | self.prompt_fields(prompt_index, scores) if is_first else choice

    def _logprobs(self, index: int, rows: list[SampledToken | int]) -> Json:
        tokens = [self.tokenizer.token_text(x if isinstance(x, int) else x.token_id) for x in rows]
        *offsets, self._offsets[index] = accumulate(
            map(len, tokens), initial=self._offsets.get(index, 0)
        )
        return {
            "tokens": tokens,
            "token_logprobs": [
                None if isinstance(x, int) else max(x.logprob, LOGPROB_FLOOR) for x in rows
            ],
            "top_logprobs": [None if isinstance(x, int) else partial(self._top, x) for x in rows],
            "text_offset": offsets,
        }

    def _top(self, sampled: SampledToken) -> dict[str, float]:
        top: dict[str, float] = {}  # Where two tokens read the same, the likelier one stands.
        for token_id, logprob in (*sampled.top, (sampled.token_id, sampled.logprob)):
            top.setdefault(self.tokenizer.token_text(token_id), max(logprob, LOGPROB_FLOOR))
        return top
