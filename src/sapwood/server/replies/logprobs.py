"""Logprobs as OpenAI's chat and Responses APIs list them."""

from collections.abc import Sequence

from sapwood.core.batch import SampledToken
from sapwood.server.bodies import Json
from sapwood.text.tokenizer import Tokenizer

LOGPROB_FLOOR = -9999.0


def chat_logprobs(tokenizer: Tokenizer, rows: Sequence[SampledToken]) -> list[Json]:
    def entry(token_id: int, logprob: float) -> Json:
        return {
            "token": tokenizer.token_text(token_id),
            "logprob": max(logprob, LOGPROB_FLOOR),
            "bytes": list(tokenizer.token_bytes(token_id)),
        }

    return [
        entry(row.token_id, row.logprob) | {"top_logprobs": [entry(*pair) for pair in row.top]}
        for row in rows
    ]
