"""What every route works with."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from sapwood.chat.conversation import Conversation
from sapwood.chat.turn import Chat, Turn
from sapwood.core.constraints import Constraint
from sapwood.core.errors import NotFoundError
from sapwood.core.sampling_params import SamplingParams
from sapwood.engine.engine import Engine
from sapwood.engine.request import Request
from sapwood.server.bodies import GenerationBody
from sapwood.server.capture import CaptureFile
from sapwood.server.mailbox import Mailbox


@dataclass
class Service:
    engine: Engine
    chat: Chat
    source: str  # What the model was loaded from.
    names: list[str]
    created: int = field(default_factory=lambda: int(time.time()))
    mailbox: Mailbox = field(default_factory=Mailbox)
    capture: CaptureFile | None = None

    def model_name(self, requested: str | None) -> str:
        if requested and requested not in self.names:
            raise NotFoundError(
                f"The model {requested!r:.200} does not exist; this server has {self.names[0]!r}.",
                "model",
            )
        return requested or self.names[0]

    def begin_turn(
        self,
        body: GenerationBody,
        conversation: Conversation,
        params: SamplingParams,
        param: str = "messages",
    ) -> tuple[Turn, list[Request]]:
        turn = self.chat.turn(conversation, params)
        return turn, self.requests(body, turn.prompt, params, param, turn.constraint)

    def requests(
        self,
        body: GenerationBody,
        prompt: str | Sequence[int],
        params: SamplingParams,
        param: str,
        constraint: Constraint | None = None,
    ) -> list[Request]:
        add_special = body.add_special_tokens
        return self.engine.intake.requests(
            prompt,
            params,
            add_special_tokens=constraint is None if add_special is None else add_special,
            priority=body.priority or 0,
            cache_salt=body.cache_salt,
            param=param,
            constraint=constraint,
        )
