"""Measures any OpenAI-compatible server over HTTP, and prices the result."""
