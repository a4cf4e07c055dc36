"""What `LLM.get_tokenizer` returns."""

from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.chat.conversation import Conversation
from sapwood.chat.template import ChatTemplate
from sapwood.llm.prompts import Messages
from sapwood.text.tokenizer import Tokenizer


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
        return self.encode(text, add_special_tokens=False) if tokenize else str(text)
