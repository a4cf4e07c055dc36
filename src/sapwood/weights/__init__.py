"""Finding and mapping checkpoints."""
