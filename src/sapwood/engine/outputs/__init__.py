"""Turns the engine's tokens into updates with text, on the caller's side."""
