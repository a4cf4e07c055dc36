"""Carries the engine's output back to HTTP clients."""
