"""CPU kernels, emitted from Python, compiled by LLVM, and called through XLA's FFI."""
