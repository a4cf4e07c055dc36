"""A model's tokenizer, with the special tokens and chat template that came with it."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate

import tokenizers

from sapwood.core.batch import SampledToken
from sapwood.core.errors import RequestError
from sapwood.core.outputs import Logprob
from sapwood.text.control_tokens import ControlTokens, RenderedPrompt
from sapwood.text.token_bytes import choose_spelling

# These may be special tokens, but they are a reply's own syntax, so grammars and readers see text.
MARKERS = {
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"),
    *("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
}

# Tokenising takes some 300 bytes for each token, so long texts take turns.
LONG_CHARS, ALWAYS_ALLOWED_CHARS, MAX_CHARS_PER_TOKEN = 1 << 17, 1 << 20, 16
MAX_TOKENS = (1 << 20) + (1 << 16)
_one_long_text = threading.Lock()


class Tokenizer:
    """Turns text into token ids and back, with the `tokenizers` library."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        named_tokens: Mapping[str, str] | None = None,
        end_token_ids: Iterable[int] = (),
        suppressed_ids: Iterable[int] = (),
        chat_template: str | None = None,
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self.named_tokens = dict(named_tokens or {})  # bos_token, eos_token and so on.
        self.chat_template = chat_template
        self.end_token_ids = frozenset(end_token_ids)
        self.suppressed_ids = frozenset(suppressed_ids)  # The model must never sample these.
        self._added = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in self._added.items() if token.special)
        self.control_ids = frozenset(
            i for i in self.special_ids if self._added[i].content not in MARKERS
        )
        self.control_tokens = ControlTokens(backend, self._added, self.end_token_ids)
        self._spell = choose_spelling(backend)
        self._bytes: dict[int, bytes] = {}  # At most one entry for each id of the model.

    def encode(self, text: str, *, add_special_tokens: bool, param: str = "prompt") -> list[int]:
        """In a `RenderedPrompt`, only what the template wrote can become a control token."""
        check_text(text, param)
        # The batch call is the one that releases the GIL.
        encode = self._backend.encode_batch_fast
        with self._room_for(text, param):
            if not isinstance(text, RenderedPrompt):
                return list(encode([text], add_special_tokens=add_special_tokens)[0].ids)
            ids: list[int] = encode([text], add_special_tokens=False)[0].ids
            if not self.control_tokens.are_all_from_template(ids, text):
                ids = self.control_tokens.encode(text)
        return self._with_special_tokens(ids) if add_special_tokens else ids

    @contextmanager
    def _room_for(self, text: str, param: str) -> Iterator[None]:
        """Bounds the memory that tokenising takes. A text that may be too long is first counted."""
        if len(text) <= LONG_CHARS:
            yield
            return
        with _one_long_text:
            if len(text.encode()) > MAX_TOKENS:
                slices = (text[i : i + LONG_CHARS] for i in range(0, len(text), LONG_CHARS))
                counts = (len(self._backend.encode_batch_fast([x])[0]) for x in slices)
                if any(total > MAX_TOKENS for total in accumulate(counts)):
                    raise RequestError(f"{param} has over {MAX_TOKENS:,} tokens", param)
            yield

    def _with_special_tokens(self, ids: list[int]) -> list[int]:
        probe = self._backend.encode("a")
        own = [i for i, is_added in enumerate(probe.special_tokens_mask) if not is_added]
        return [*probe.ids[: own[0]], *ids, *probe.ids[own[-1] + 1 :]]

    def encode_passages(
        self, texts: Sequence[str | tuple[str, str]], most_tokens: int | None
    ) -> list[tuple[list[int], list[int]]]:
        """The ids and types of texts or pairs, with special tokens, cut to fit if asked."""
        encodings = self._backend.encode_batch_fast(list(texts))
        for index, text in enumerate(texts):
            if most_tokens is not None and len(encodings[index]) > most_tokens:
                encodings[index] = self._cut([text] if isinstance(text, str) else text, most_tokens)
        return [(encoding.ids, encoding.type_ids) for encoding in encodings]

    def _cut(self, texts: Sequence[str], most_tokens: int) -> tokenizers.Encoding:
        """Truncates a text or a pair to fit. Of a pair, the longer text is cut first."""
        parts = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        room = max(
            len(texts), most_tokens - self._backend.num_special_tokens_to_add(len(texts) > 1)
        )
        for num_left, part in zip(range(len(parts), 0, -1), sorted(parts, key=len), strict=True):
            # Each cut keeps what it removes, and every piece of that would be paired off below.
            part.truncate(room // num_left + 1)
            part.truncate(room // num_left)
            room -= len(part)
        return self._backend.post_process(parts[0], parts[1] if len(parts) > 1 else None)

    def encode_briefly(self, text: str) -> list[int]:
        """Encodes a few words, for which releasing the GIL would cost more."""
        return list(self._backend.encode(text, add_special_tokens=False).ids) if text else []

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def encode_with_starts(self, text: str) -> tuple[list[int], list[int]]:
        """A prompt's ids, with no special tokens added, and the character at which each begins."""
        with self._room_for(text, "prompt"):
            [encoding] = self._backend.encode_batch([text], add_special_tokens=False)
            ids, starts = encoding.ids, [int(start) for start, _ in encoding.offsets]
            del encoding
            control = self.control_tokens
            if isinstance(text, RenderedPrompt) and not control.are_all_from_template(ids, text):
                ids, starts = control.encode(text), control.token_starts(text)
        return ids, starts

    def offset_from_end(self, text: str, num_tokens: int, last_id: int) -> int:
        """Finds where a text's last tokens begin. `last_id` may be an added EOS."""
        ids, starts = self.encode_with_starts(text)
        index = len(ids) - num_tokens + (ids[-1:] != [last_id])
        return starts[max(0, index)] if 0 < len(ids) > index else len(text)

    def token_id(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text: perhaps part of a character, or nothing if it is padding."""
        if (found := self._bytes.get(token_id)) is None:
            if token_id in self._added:
                found = self._spell(self._added[token_id].content)
            else:
                found = self._spell(self._backend.id_to_token(token_id) or "")
            self._bytes[token_id] = found
        return found

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def logprob_table(self, sampled: SampledToken) -> dict[int, Logprob]:
        """A position's own token first, then the likeliest ones."""
        table = {
            sampled.token_id: Logprob(
                sampled.logprob, sampled.rank, self.token_text(sampled.token_id)
            )
        }
        for rank, (token_id, logprob) in enumerate(sampled.top, 1):
            table.setdefault(token_id, Logprob(logprob, rank, self.token_text(token_id)))
        return table

    @cached_property
    def longest_token(self) -> int:
        """No token covers more characters than this."""
        return max(map(len, self._backend.get_vocab()), default=1)


class NoTokenizer(Tokenizer):
    """For a model that has none: token ids go in and out, and each spells nothing."""

    longest_token = 1

    def __init__(self) -> None:
        self.named_tokens, self.chat_template = {}, None
        self.end_token_ids = self.suppressed_ids = self.special_ids = self.control_ids = frozenset()
        self.control_tokens = ControlTokens(tokenizers.Tokenizer(tokenizers.models.BPE()), {}, ())

    def encode(self, text: str, *, add_special_tokens: bool, param: str = "prompt") -> list[int]:
        raise RequestError("this model has no tokenizer: send token ids", param)

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        return ""

    def token_bytes(self, token_id: int) -> bytes:
        return b""


def check_length(text: str, context_length: int, param: str) -> None:
    if len(text) > (limit := max(ALWAYS_ALLOWED_CHARS, MAX_CHARS_PER_TOKEN * context_length)):
        raise RequestError(f"{param} has {len(text):,} characters; the limit is {limit:,}", param)


def check_text(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{param} holds half of a UTF-16 surrogate pair", param) from None
