"""Finds where a chat template puts each document, by rendering it with others between them."""

import re
from itertools import accumulate, pairwise
from os.path import commonprefix

from sapwood.chat.conversation import Conversation
from sapwood.chat.document_order import MARK, Render
from sapwood.core.errors import RequestError

SPACER = {"title": "a", "text": MARK[::-1]}  # Documents may hold MARK itself.
_SPACE = re.compile(r"\s*")


def passage_bounds(conversation: Conversation, prompt: str, render: Render) -> list[int]:
    """The character at which each document begins in `prompt`, and that at which the last ends.

    A document includes its tags and the whitespace after it, so its text is the same in any place.
    """
    spaced = [SPACER, SPACER, *(x for own in conversation.documents for x in (own, SPACER))]
    trials = [SPACER], spaced, [SPACER] * len(spaced)
    one, many, blank = (render(conversation.with_documents(x)) for x in trials)
    gaps, slots = _gaps(many), _gaps(blank)  # Slots differ if the template numbers its documents.
    if (len(gaps), len(slots)) != (len(spaced) // 2, len(spaced) - 1):
        problem = "needs a chat template that shows each document's text once"
        raise RequestError(f"document_reuse independent {problem}", "document_reuse")
    sizes = (
        x - sum(slots[2 * i + 1 : 2 * i + 3]) + slots[max(0, i - 1)] for i, x in enumerate(gaps[1:])
    )
    # The tag that follows the documents may begin as a document's does.
    shared = commonprefix([one, many]).removesuffix("\n<")  # noqa: RUF071  # Not paths.
    bounds = accumulate(sizes, initial=len(shared) - slots[0])
    return [found.end() for x in bounds if (found := _SPACE.match(prompt, max(0, x)))]


def _gaps(text: str) -> list[int]:
    """The distance from each spacer to the next."""
    marks = (found.start() for found in re.finditer(SPACER["text"], text))
    return [after - before for before, after in pairwise(marks)]
