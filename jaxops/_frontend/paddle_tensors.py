"""Reading the tensors of a running Paddle, which is never imported here."""

import sys
from typing import Any

import jax.numpy as jnp
import numpy as np

# Paddle hands these to NumPy as the integers that have the same bits.
_DISGUISED = {"BF16": jnp.bfloat16, "FP8_E4M3FN": jnp.float8_e4m3fn, "FP8_E5M2": jnp.float8_e5m2}


def is_paddle_tensor(x: object) -> bool:
    return _dense_tensor_of(x) is not None


def to_numpy(x: object) -> np.ndarray:
    """``np.asarray(x)``, but a Paddle tensor keeps a dtype that NumPy lacks."""
    array, tensor = np.asarray(x), _dense_tensor_of(x)
    if tensor is None:
        return array
    return array.view(_DISGUISED.get(tensor._dtype().name, array.dtype))


def lod_of(x: object) -> list[list[int]]:
    """The LoD of a Paddle tensor. Anything else has none."""
    tensor = _dense_tensor_of(x)
    lod = [] if tensor is None else tensor.lod()
    # Paddle's Resize leaves the LoD of the old shape behind.
    return lod if lod and lod[-1][-1:] == tensor.shape()[:1] else []


def _dense_tensor_of(x: Any) -> Any:
    """Paddle's ``DenseTensor`` that ``x`` is or wraps, or None. It is valid while ``x`` lives."""
    if "paddle.base" not in sys.modules:  # Any folder named `paddle` imports as a package.
        return None
    paddle = sys.modules["paddle"]
    if isinstance(x, paddle.Tensor):
        return x.get_tensor() if x.is_dense() else None
    return x if isinstance(x, paddle.base.core.DenseTensor) else None
