"""The arithmetic: `plain` defines it in PyTorch, and `fused` launches the Triton kernels."""
