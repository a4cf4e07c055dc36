"""Embedders and rerankers, which take whole passages and generate nothing."""
