"""Casting and aligning the value of an assignment, by NumPy's rules."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._frontend.arguments import as_array, is_on_device


def cast(op: str, value: Any, dtype: np.dtype) -> Any:
    """``value`` as an array of ``dtype``. Python numbers are converted exactly, or refused."""
    if isinstance(value, np.generic) and value.dtype != dtype:
        value = value.item()
    if not is_on_device(value) and not hasattr(value, "__array__"):
        return _from_numbers(op, value, dtype)
    # NumPy casts its own arrays: JAX would first narrow 64-bit ones.
    value = as_array(op, "the value", value) if is_on_device(value) else np.asarray(value)
    if value.dtype == dtype:
        return value
    if value.dtype == object:
        return _from_numbers(op, value.tolist(), dtype)
    if not jnp.issubdtype(value.dtype, jnp.number) and value.dtype != bool:
        raise TypeError(f"{op}: the value must hold numbers, got {value.dtype}")
    if value.dtype.kind == "c" and dtype.kind not in "cb":
        raise TypeError(f"{op}: cannot assign a {value.dtype} value to an array of {dtype}")
    return value != 0 if dtype.kind == "b" else value.astype(dtype)


def align(op: str, value: Any, target: Sequence[tuple[Any, int | None]], rank: int) -> Any:
    """``value`` with one axis for each of the array's.

    ``target`` lists the axes of the shape that it must broadcast to: the length of each, and the
    axis of the array that it stands for, or None for a new one.
    """
    shape = tuple(length for length, _ in target)
    surplus = max(0, value.ndim - len(shape))
    padded = (1,) * (len(shape) - value.ndim) + value.shape[surplus:]
    fits = all(n in (1, m) for n, m in zip(padded, shape))
    if not fits or any(n != 1 for n in value.shape[:surplus]):
        raise ValueError(
            f"{op}: the value must broadcast to the selection's shape {shape}, got {value.shape}"
        )
    lengths = {axis: n for n, (_, axis) in zip(padded, target)}
    aligned = tuple(lengths.get(axis, 1) for axis in range(rank))
    return value if value.shape == aligned else value.reshape(aligned)


def _from_numbers(op: str, value: Any, dtype: np.dtype) -> np.ndarray:
    items = np.asarray(value, object)
    numbers = [x.item() if isinstance(x, np.generic | np.ndarray) else x for x in items.flat]
    for number in numbers:
        if not isinstance(number, int | float | complex):
            raise TypeError(
                f"{op}: the value must be a number, an array or a rectangular list, "
                f"but holds a {type(number).__name__}"
            )
        if isinstance(number, complex) and dtype.kind not in "cb":
            raise TypeError(f"{op}: cannot assign the complex {number} to an array of {dtype}")
    if dtype.kind == "b":
        array = np.array([bool(x) for x in numbers], bool)
    elif jnp.issubdtype(dtype, jnp.integer):
        array = np.array([_to_integer(op, x, dtype) for x in numbers], dtype)
    else:
        parts = 2 if dtype.kind == "c" else 1
        reals = [_to_float(op, part, dtype) for x in numbers for part in (x.real, x.imag)[:parts]]
        array = np.array(reals, jnp.finfo(dtype).dtype).view(dtype)
    return array.reshape(items.shape)


def _to_integer(op: str, number: Any, dtype: np.dtype) -> int:
    info = jnp.iinfo(dtype)
    if not (-math.inf < number < math.inf and info.min <= int(number) <= info.max):
        raise ValueError(f"{op}: {number} does not fit {dtype}, from {info.min} to {info.max}")
    return int(number)


def _to_float(op: str, number: Any, dtype: np.dtype) -> float:
    """``number`` rounded once, to the precision of ``dtype``. Casts may round it twice."""
    info = jnp.finfo(dtype)
    if number == 0 or not -math.inf < number < math.inf:
        return float(number)
    if isinstance(number, int):
        rounded: Any = number
        if (excess := number.bit_length() - 1 - info.nmant) > 0:
            rounded = round(Fraction(number, 2**excess)) * 2**excess
    elif abs(number) / 2 > float(info.max):
        rounded = number
    else:
        unit = max(math.frexp(number)[1] - 1, info.minexp) - info.nmant
        rounded = math.copysign(math.ldexp(round(math.ldexp(number, -unit)), unit), number)
    if abs(rounded) > float(info.max):
        raise ValueError(f"{op}: {number} does not fit {dtype}, whose largest value is {info.max}")
    return float(rounded)
