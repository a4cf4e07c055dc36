"""The CPU backend, which binds the kernels in csrc/."""
