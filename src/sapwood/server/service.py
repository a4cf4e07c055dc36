"""What every route works with."""

import time
from dataclasses import dataclass, field

from sapwood.chat.template import ChatTemplate
from sapwood.core.errors import RequestError
from sapwood.engine.engine import Engine


class UnknownModelError(RequestError):
    pass


@dataclass
class Service:
    engine: Engine
    template: ChatTemplate
    source: str  # What the model was loaded from.
    names: list[str]
    created: int = field(default_factory=lambda: int(time.time()))

    def model_name(self, requested: str | None) -> str:
        if requested and requested not in self.names:
            raise UnknownModelError(
                f"The model {requested!r:.200} does not exist; this server has {self.names[0]!r}.",
                "model",
            )
        return requested or self.names[0]
