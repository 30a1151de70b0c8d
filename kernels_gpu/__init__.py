"""GPU kernels, which Triton compiles. Each has the name and the operands of its primitive."""
