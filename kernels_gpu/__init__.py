"""Pallas/Triton kernels. Each has the signature of its lowering, and is imported on demand."""
