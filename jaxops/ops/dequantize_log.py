"""Decoding log-quantized codes."""

from typing import overload

import jax
import numpy as np

from jaxops._base.log_codes import LogCodec
from jaxops._frontend.arguments import as_array, host_integers, is_on_device
from jaxops._frontend.input_types import ArrayInput, IntegerInput
from jaxops.primitives.dequantize_log import dequantize_log_p
from jaxops.tensor.dense_tensor import DenseTensor, tensor_like
from jaxops.tensor.indexing.values import cast


@overload
def dequantize_log(x: DenseTensor, dict: ArrayInput) -> DenseTensor: ...  # type: ignore[overload-overlap]
@overload
def dequantize_log(x: IntegerInput, dict: ArrayInput) -> jax.Array: ...
def dequantize_log(x: IntegerInput | DenseTensor, dict: ArrayInput) -> jax.Array | DenseTensor:
    """Decode int8 codes: ``dict[x]`` where ``x >= 0``, and ``-dict[x + 128]`` elsewhere.

    It is linear in ``dict``. A code past the end of ``dict`` reads NaN.

    Args:
        x: int8 codes of any shape.
        dict: A floating vector of up to 128 entries, as an array or a `DenseTensor`.

    Returns:
        Values with the shape of ``x`` and the dtype of ``dict``. If ``x`` is a `DenseTensor` so is
        the result, with the same LoD.

    Raises:
        TypeError: If an array of codes is not int8, or ``dict`` is not floating.
        ValueError: If a Python integer does not fit int8, or ``dict`` is not such a vector.

    Example:
        >>> jaxops.dequantize_log(jnp.int8([1, -128]), jnp.array([0.5, 2.0]))
        Array([ 2. , -0.5], dtype=float32)
    """
    op = "dequantize_log"
    codes: object = x
    # An array must already be int8. Python integers have no dtype, so they need only fit.
    if not is_on_device(codes) and not hasattr(codes, "dtype"):
        codes = cast(op, host_integers(op, "x", codes).tolist(), np.dtype("int8"))
    decoded = dequantize_log_p(
        as_array(op, "x", codes), LogCodec(as_array(op, "dict", dict)), nan_past_end=True
    )
    return tensor_like(x, decoded, x.lod) if isinstance(x, DenseTensor) else decoded
