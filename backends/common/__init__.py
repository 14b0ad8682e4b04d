"""Triton kernels and launch code that use nothing particular to one vendor. Not a plugin."""
