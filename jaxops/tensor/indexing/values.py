"""Casting a user's value to a dtype, by the rules of NumPy's assignment."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._frontend import x64
from jaxops._frontend.arguments import as_array, is_on_device
from jaxops._frontend.paddle_tensors import to_numpy


def cast(op: str, value: object, dtype: np.dtype) -> jax.Array | np.ndarray:
    """``value`` as an array of ``dtype``.

    An array is cast as NumPy casts it. A Python number arrives exactly or is rounded once, and is
    refused if it is out of the dtype's range. So is a 64-bit integer that only x64 could hold.
    """
    if isinstance(value, np.generic) and value.dtype != dtype:
        value = value.item()
    array: jax.Array | np.ndarray
    if isinstance(value, jax.Array):
        array = value
    elif is_on_device(value):
        array = as_array(op, "the value", value)
    elif hasattr(value, "__array__"):
        array = to_numpy(value)  # JAX would narrow a 64-bit array before the cast
    else:
        return _from_numbers(op, value, dtype)
    if array.dtype == dtype:
        return array
    if array.dtype == object:
        return _from_numbers(op, array.tolist(), dtype)
    if not jnp.issubdtype(array.dtype, jnp.number) and array.dtype != bool:
        raise TypeError(f"{op}: the value must hold numbers, got {array.dtype}")
    if array.dtype.kind == "c" and dtype.kind not in "cb":
        raise TypeError(f"{op}: cannot assign a {array.dtype} value to an array of {dtype}")
    if jnp.issubdtype(dtype, jnp.integer):
        x64.check_survives_narrowing(op, "the value", array, to=dtype)
    return array != 0 if dtype.kind == "b" else array.astype(dtype)


def _from_numbers(op: str, value: object, dtype: np.dtype) -> np.ndarray:
    """A Python number, or nested lists of them, as an array of ``dtype``."""
    # Left to choose a dtype, NumPy would round the large integers of a list that also has a float.
    items = np.asarray(value, object)
    numbers = items.ravel().tolist()
    if not set(map(type, numbers)) <= {bool, int, float}:
        numbers = [_as_python_number(op, item, dtype) for item in numbers]
    if dtype.kind == "b":
        array = np.array(numbers, bool)
    elif jnp.issubdtype(dtype, jnp.integer):
        array = _to_integers(op, numbers, dtype)
    elif dtype.kind == "c":
        parts = [part for number in numbers for part in (number.real, number.imag)]
        array = _to_floats(op, parts, dtype).view(dtype)
    else:
        array = _to_floats(op, numbers, dtype)
    return array.reshape(items.shape)


def _as_python_number(op: str, item: object, dtype: np.dtype) -> complex:
    number = item.item() if isinstance(item, np.generic | np.ndarray) else item
    if not isinstance(number, int | float | complex):
        raise TypeError(
            f"{op}: the value must be a number, an array or a rectangular list, "
            f"but holds a {type(number).__name__}"
        )
    if isinstance(number, complex) and dtype.kind not in "cb":
        raise TypeError(f"{op}: cannot assign the complex {number} to an array of {dtype}")
    return number


def _to_integers(op: str, numbers: list[float], dtype: np.dtype) -> np.ndarray:
    """Floats are truncated toward zero, as in NumPy."""
    info = jnp.iinfo(dtype)
    below, above = info.min - 1, info.max + 1
    for number in numbers:
        if not below < number < above:
            remedy = f". {x64.REMEDY}" if info.bits == 32 and not x64.has_x64() else ""
            raise ValueError(
                f"{op}: {number} does not fit {dtype}, from {info.min} to {info.max}{remedy}"
            )
    return np.array(list(map(int, numbers)), dtype)


def _to_floats(op: str, numbers: list[float], dtype: np.dtype) -> np.ndarray:
    """The nearest floats of ``dtype``, or of its parts if it is complex.

    A plain cast can round twice and so miss the nearest: a large integer passes through float64,
    and ml_dtypes 0.5 takes a float64 through float32 on its way to bfloat16 or float8.
    """
    info = jnp.finfo(dtype)

    def does_not_fit(number: float) -> ValueError:
        return ValueError(f"{op}: {number} does not fit {dtype}, whose largest value is {info.max}")

    try:
        doubles = np.array(numbers, np.float64)
    except OverflowError:
        raise does_not_fit(max((x for x in numbers if isinstance(x, int)), key=abs)) from None
    for i in np.flatnonzero(np.abs(doubles) >= 2**53):
        if isinstance(number := numbers[i], int):
            doubles[i] = _shorten_integer(number, bits=info.nmant + 3)

    # Round to a whole number of units in the last place, after which the cast is exact.
    with np.errstate(all="ignore"):
        last_place = np.maximum(np.frexp(doubles)[1] - 1, info.minexp) - info.nmant
        rounded = np.ldexp(np.rint(np.ldexp(doubles, -last_place)), last_place)
    too_large = np.isfinite(doubles) & (np.abs(rounded) > float(info.max))
    if too_large.any():
        raise does_not_fit(numbers[too_large.argmax()])
    return rounded.astype(info.dtype)


def _shorten_integer(number: int, *, bits: int) -> float:
    """The leading ``bits`` of an integer, with the last of them set if any later bit was.

    This is "rounding to odd". Rounding the result to two bits fewer gives what rounding the
    integer itself would, because the set bit tells a near tie from a true one.
    """
    dropped = max(number.bit_length() - bits, 0)
    kept, rest = divmod(number, 2**dropped)
    return math.ldexp(kept | (rest != 0), dropped)
