"""The layers that families share. Each is read from a `Scope`, and records its own ops."""
