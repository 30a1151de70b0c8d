"""Making on the host an array that is to become JAX's."""

import math

import numpy as np

# On a CPU, JAX adopts NumPy's memory without a copy if it is aligned to so many bytes.
_ALIGNMENT = 64


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
