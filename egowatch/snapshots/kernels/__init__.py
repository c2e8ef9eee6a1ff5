"""Compilation, arrays and hashing for the numba kernels."""
