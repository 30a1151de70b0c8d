"""The arrays that Paddle's files can hold."""

import math

import jax.numpy as jnp
import numpy as np

from jaxops.paddle_files.placeholder import Placeholder
from jaxops.tensor.dense_tensor import DenseTensor
from jaxops.tensor.holders import check_unbatched

BFLOAT16 = np.dtype(jnp.bfloat16)
MAX_RANK = 9
# The key under which a state dict maps its other keys to the internal names of their tensors.
NAME_TABLE = "StructuredToParameterName@@"

# The numbers that stand for the dtypes in a stream.
DTYPE_OF_CODE: dict[int, np.dtype] = {
    0: np.dtype("bool"),
    1: np.dtype("int16"),
    2: np.dtype("int32"),
    3: np.dtype("int64"),
    4: np.dtype("float16"),
    5: np.dtype("float32"),
    6: np.dtype("float64"),
    20: np.dtype("uint8"),
    21: np.dtype("int8"),
    22: BFLOAT16,
    23: np.dtype("complex64"),
    24: np.dtype("complex128"),
    32: np.dtype(jnp.float8_e4m3fn),
    33: np.dtype(jnp.float8_e5m2),
}
CODE_OF_DTYPE = {dtype: code for code, dtype in DTYPE_OF_CODE.items()}


def is_possible_shape(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """An empty array needs no bytes, so the size of a file does not bound its other axes."""
    are_lengths = all(type(n) is int and n >= 0 for n in shape)
    return are_lengths and dtype.itemsize * math.prod(n or 1 for n in shape) < 2**63


def as_tensor(x: object) -> object:
    """What a pickled tensor stands for: its uint16 is bfloat16."""
    return x.view(BFLOAT16) if isinstance(x, np.ndarray) and x.dtype == np.uint16 else x


def as_storable(name: str, x: object) -> np.ndarray:
    """``x`` as a NumPy array that Paddle reads back with the same dtype and shape."""
    if isinstance(x, Placeholder):
        raise TypeError(
            f"save_paddle: {name} is a placeholder for {x.name}, which only its own code could "
            "write again. Remove it, or save what it holds, such as its state."
        )
    if not hasattr(x, "__array__"):
        raise TypeError(f"save_paddle: {name} must be an array, got {type(x).__name__}")
    array = _elements_on_host(x) if isinstance(x, DenseTensor) else np.asarray(x)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    if array.dtype not in CODE_OF_DTYPE:
        raise TypeError(
            f"save_paddle: {name} has dtype {array.dtype}, which Paddle's files do not hold. Cast "
            f"it to one of {', '.join(map(str, CODE_OF_DTYPE))}."
        )
    if array.ndim > MAX_RANK:
        raise ValueError(
            f"save_paddle: {name} has {array.ndim} axes, and Paddle takes at most {MAX_RANK}"
        )
    return array


def _elements_on_host(x: DenseTensor) -> np.ndarray:
    """A view of the holder. ``to_array`` would copy it, and narrow it if x64 is now off."""
    check_unbatched("save_paddle", x.holder)
    holder = np.ascontiguousarray(x.holder)
    if x.numel == 0:
        return holder[:0].reshape(x.shape)
    strides = [stride * holder.itemsize for stride in x.strides]
    return np.ndarray(x.shape, holder.dtype, holder, x.offset * holder.itemsize, strides)
