"""The GPU backend: PyTorch for memory and dense products, Triton for the rest."""
