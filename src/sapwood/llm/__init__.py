"""The offline API, shaped like vLLM's."""
