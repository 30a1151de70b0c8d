"""CPU kernels, written in Python, compiled by Numba, and called through XLA's FFI."""
