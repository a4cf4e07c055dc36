"""LoRA adapters: which exist, and which are loaded."""
