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
    one, many = (render(conversation.with_documents(x)) for x in ([SPACER], spaced))
    marks = [found.start() for found in re.finditer(SPACER["text"], many)]
    if len(marks) != len(conversation.documents) + 2:
        problem = "needs a chat template that shows each document's text once"
        raise RequestError(f"document_reuse independent {problem}", "document_reuse")
    spacer_size, *sizes = (after - before for before, after in pairwise(marks))
    # The tag that follows the documents may begin as a document's does.
    shared = commonprefix([one, many]).removesuffix("\n<")  # noqa: RUF071  # Not paths.
    bounds = accumulate((x - spacer_size for x in sizes), initial=len(shared) - spacer_size)
    return [found.end() for x in bounds if (found := _SPACE.match(prompt, max(0, x)))]
