"""Decoding log-quantized codes."""

from typing import Any

import numpy as np

from jaxops._frontend.arguments import as_array, host_integers, is_on_device
from jaxops._frontend.values import cast
from jaxops.dense_tensor import rewrap, unwrap
from jaxops.primitives.dequantize_log import dequantize_log_p


def dequantize_log(x: Any, dict: Any) -> Any:
    """Decode int8 codes: ``dict[x]`` where ``x >= 0``, and ``-dict[x + 128]`` elsewhere.

    The result has the dtype of ``dict``, and is linear in it. A code past its end reads NaN.

    Args:
        x: int8 codes of any shape. A `DenseTensor` gives one with the same LoD.
        dict: A floating vector of up to 128 entries.

    Example:
        >>> jaxops.dequantize_log(jnp.int8([1, -128]), jnp.array([0.5, 2.0]))
        Array([ 2. , -0.5], dtype=float32)
    """
    op = "dequantize_log"
    codes = unwrap(x)
    # Python integers have no dtype to be wrong, so they need only fit.
    if not is_on_device(codes) and not hasattr(codes, "dtype"):
        codes = cast(op, host_integers(op, "x", codes).tolist(), np.dtype("int8"))
    decoded = dequantize_log_p(
        as_array(op, "x", codes), as_array(op, "dict", dict), nan_past_end=True
    )
    return rewrap(decoded, x)
