"""A chat's `documents`, as vLLM and transformers take them."""

from typing import Any

from sapwood.server.fields.bodies import BodyConversation, Json
from sapwood.server.fields.chat_messages import ChatPromptBody


class DocumentsBody(ChatPromptBody):
    """The fields that shape a chat's prompt, with its retrieved passages."""

    documents: list[Any] | None = None
    document_reuse: str | None = None

    def conversation(self, messages: list[Json], **settings: Any) -> BodyConversation:
        conversation = super().conversation(messages, **settings)
        return conversation.given_documents(self.documents or [], self.document_reuse)
