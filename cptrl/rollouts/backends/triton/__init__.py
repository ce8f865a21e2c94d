"""Fused GPU kernels for the built-in policies. Only the `*kernels` modules import Triton."""
