"""Opens a checkpoint and builds an engine around it."""
