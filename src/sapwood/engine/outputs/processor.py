"""Gives one request's tokens their text, and ends it at a stop string."""

from sapwood.core.errors import EngineError
from sapwood.core.outputs import Admission, Update
from sapwood.engine.inputs.spec import RequestSpec
from sapwood.engine.messages import EngineOutput
from sapwood.text.stream import TextStream


class OutputProcessor:
    """Turns one request's `EngineOutput`s into `Update`s."""

    def __init__(self, spec: RequestSpec, text: TextStream) -> None:
        self._text, sampling, params = text, spec.sampling, spec.sampling.params
        self._stop_ids = sampling.stop_ids
        self._hidden_ids = () if params.include_stop_str_in_output else sampling.end_ids
        self._num_before_stops = params.min_tokens  # Tokens to go before a stop string counts.
        self._admission: Admission | None = None

    def process(self, output: EngineOutput) -> Update:
        """The update may have a finish reason that `output` lacks: the engine knows no text."""
        self._admission = self._admission or output.admission
        update = Update(
            output.request_id.position,
            "",
            output.token_ids,
            output.logprobs,
            output.prompt_logprobs,
            self._admission,
            output.finish_reason,
            None,
            output.error,
        )
        try:
            self._add_text(update)
        except EngineError as error:
            update.finish_reason, update.error = "error", error.with_traceback(None)
        return update

    def _add_text(self, update: Update) -> None:
        for count, token_id in enumerate(update.token_ids, 1):
            self._num_before_stops -= 1
            if token_id not in self._hidden_ids:
                update.text += self._text.push(token_id, may_stop=self._num_before_stops < 0)
            if token_id in self._stop_ids:
                update.stop_reason = token_id
            elif self._text.stopped_by is not None:
                del update.token_ids[count:], update.logprobs[count:]
                update.finish_reason, update.stop_reason = "stop", self._text.stopped_by
                break
        if update.finish_reason in ("stop", "length"):
            update.text += self._text.flush()
