"""How the offline API names an adapter."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """A name's files are read again when its id or its path changes."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: str | os.PathLike[str] = ""  # May be left out for one of `lora_modules`.
