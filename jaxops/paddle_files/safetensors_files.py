"""What ``paddle.save(..., safetensors=True)`` writes."""

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxops.paddle_files.reader import Reader, UnreadableError

# The package's own reader for NumPy has no float8.
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def is_safetensors(start: bytes) -> bool:
    """Such a file starts with the length of its header, which is JSON."""
    return start[8:9] == b"{" and 0 < int.from_bytes(start[:8], "little") < 2**32


def read_safetensors(reader: Reader) -> dict[str, np.ndarray]:
    try:
        tensors = dict(safetensors.deserialize(reader.file.read()))
    except safetensors.SafetensorError as error:
        raise UnreadableError(f"its safetensors are truncated or damaged: {error}") from error
    return {key: _array(key, **tensors[key]) for key in sorted(tensors)}


def _array(key: str, dtype: str, shape: list[int], data: bytearray) -> np.ndarray:
    if dtype not in _DTYPES:
        raise UnreadableError(f"{key!r} has the dtype {dtype}, which is not one of Paddle's")
    try:
        return np.frombuffer(data, jnp.dtype(_DTYPES[dtype])).reshape(shape)
    except ValueError as error:
        raise UnreadableError(f"it is damaged: {key!r} has the shape {shape}") from error
