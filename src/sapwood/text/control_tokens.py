"""Tokenises a chat's prompt so that only what its template wrote becomes a control token."""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property

import tokenizers
from tokenizers import AddedToken

# Some structural tokens are not flagged as special: <tool_response>, <|User|>, [THINK], <|"|>.
_MARKUP = re.compile(r"[^\w\s▁].*[^\W_].*[^\w\s▁]|<\|.+\|>")
# Gemma adds these to its vocabulary, and means by them what any web page does.
_HTML_TAG = re.compile(
    r"</?(a|b|i|u|s|p|em|strong|su[bp]|code|pre|h[1-6r]|br|blockquote|span|div|[uo]l|li|img"
    r"|table|caption|t[rhd]|thead|tbody|tfoot|html|head|body|header|footer|iframe)>"
)
_ALIAS = f"\ue000{secrets.token_hex(8)}-{{}}\ue000"  # No client can guess it.


class RenderedPrompt(str):
    """A prompt's text, which also knows the control tokens that its chat template wrote.

    `pieces` alternates ordinary text with those tokens, and begins and ends with text.
    """

    pieces: Sequence[str]
    # For documents that are to be computed apart: where each begins, and where the last ends.
    passage_bounds: Sequence[int] = ()

    @classmethod
    def of(cls, pieces: Sequence[str]) -> "RenderedPrompt":
        prompt = cls("".join(pieces))
        prompt.pieces = pieces
        return prompt

    def expand(self, token: str, replacements: Iterable[Sequence[str]]) -> "RenderedPrompt":
        """Puts the next of `replacements`, each a list like `pieces`, in place of each `token`."""
        pieces, remaining = [self.pieces[0]], iter(replacements)
        for own, text in zip(self.pieces[1::2], self.pieces[2::2], strict=True):
            first, *rest = next(remaining) if own == token else ("", own, "")
            pieces[-1] += first
            pieces += rest
            pieces[-1] += text
        return self.of(pieces)


class ControlTokens:
    """The added tokens that give a conversation its structure, unlike a run of spaces."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        added: Mapping[int, AddedToken],
        end_ids: Collection[int],
    ) -> None:
        self._backend, self._added = backend, added
        self.ids = {x.content: i for i, x in added.items() if _is_control(x) or i in end_ids}
        self._id_set = frozenset(self.ids.values())
        self._lengths = sorted(set(map(len, self.ids)), reverse=True)
        self.first_characters = {token[0] for token in self.ids}

    def split(self, text: str) -> list[str]:
        """Cuts a text that no client wrote into `RenderedPrompt.pieces`."""
        pieces, done = [], 0
        for start in (i for i, x in enumerate(text) if x in self.first_characters):
            candidates = (text[start : start + length] for length in self._lengths)
            if start >= done and (token := next(filter(self.ids.__contains__, candidates), None)):
                pieces += [text[done:start], token]
                done = start + len(token)
        return [*pieces, text[done:]]

    def are_all_from_template(self, token_ids: Iterable[int], prompt: RenderedPrompt) -> bool:
        found = filter(self._id_set.__contains__, token_ids)
        return list(found) == [self.ids[token] for token in prompt.pieces[1::2]]

    def encode(self, prompt: RenderedPrompt) -> list[int]:
        """Control tokens within the ordinary pieces get the ids that they have as text."""
        backend, real_ids = self._aliased
        text, ids = "".join(self._with_aliases(prompt)), []
        for token_id in backend.encode_batch_fast([text], add_special_tokens=False)[0].ids:
            if token_id in real_ids:
                ids.append(real_ids[token_id])
            elif token_id in self._id_set:
                ids += self._spelled_out[token_id]
            else:
                ids.append(token_id)
        return ids

    def token_starts(self, prompt: RenderedPrompt) -> list[int]:
        """The character at which each of `encode`'s tokens begins."""
        backend, real_ids = self._aliased
        text = "".join(self._with_aliases(prompt))
        [encoding] = backend.encode_batch([text], add_special_tokens=False)
        starts, excess = [], 0
        for token_id, (start, _) in zip(encoding.ids, encoding.offsets, strict=True):
            is_spelled = token_id in self._id_set and token_id not in real_ids
            starts += [start - excess] * (len(self._spelled_out[token_id]) if is_spelled else 1)
            if (real_id := real_ids.get(token_id)) in self._id_set:
                excess += len(_ALIAS.format(real_id)) - len(self._added[real_id].content)
        return starts

    def _with_aliases(self, prompt: RenderedPrompt) -> list[str]:
        pieces = list(prompt.pieces)
        pieces[1::2] = [_ALIAS.format(self.ids[token]) for token in pieces[1::2]]
        return pieces

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer that knows control tokens only by aliases, and its added tokens' real ids.

        It sees the whole prompt at once, so merges and prefix spaces fall where they always do.
        """
        model = self._backend.model  # Shared, not copied.
        backend = tokenizers.Tokenizer(model)
        backend.normalizer = self._backend.normalizer
        backend.pre_tokenizer = self._backend.pre_tokenizer
        # New ids count on from the vocabulary's size. If it has gaps, some of those are taken.
        size = first_free = candidate = backend.get_vocab_size(with_added_tokens=False)
        while candidate < first_free + len(self._added):
            candidate += 1
            if model.id_to_token(candidate - 1) is not None:
                first_free = candidate
        backend.add_tokens([_ALIAS.format(f"gap-{i}") for i in range(size, first_free)])
        tokens = {
            i: AddedToken(_ALIAS.format(i), lstrip=x.lstrip, rstrip=x.rstrip, normalized=False)
            if i in self._id_set
            else x
            for i, x in self._added.items()
        }
        backend.add_tokens(list(tokens.values()))
        return backend, {backend.token_to_id(x.content) or 0: i for i, x in tokens.items()}

    @cached_property
    def _spelled_out(self) -> dict[int, list[int]]:
        """Each control token by its characters, for a vocabulary whose merges can reach one."""
        model, characters = self._backend.model, set("".join(self.ids))
        ids = {x: [token.id for token in model.tokenize(x)] for x in characters}
        spelled = {i: [j for x in token for j in ids[x]] for token, i in self.ids.items()}
        # The unknown token stands for other text than its own name.
        unknown = self._id_set & {token.id for token in model.tokenize("\U0010fffd")}
        return spelled | {i: [i] for i in unknown}


def _is_control(token: AddedToken) -> bool:
    text = token.content
    return bool(token.special or (_MARKUP.fullmatch(text) and not _HTML_TAG.fullmatch(text)))
