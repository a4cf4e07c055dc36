"""How the offline API names an adapter."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """Names an adapter for a call. Its files are read again when its id or path changes."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: str | os.PathLike[str] = ""  # May be left out for one of `lora_modules`.
