"""How the offline API names an adapter."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """An adapter is known by its name and path, so `lora_int_id` has no effect."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: str | os.PathLike[str] = ""  # May be left out for one of `lora_modules`.
