"""Tensor, pipeline and expert parallelism: the ranks' processes, and what they do together."""
