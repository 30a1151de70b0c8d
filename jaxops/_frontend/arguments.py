"""Turning what users pass into arrays and integers, without losing anything on the way."""

import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim

from jaxops._base.checks import MAX_HEIGHT, check_integer


def as_array(op: str, name: str, x: Any) -> jax.Array:
    """``x`` as ``jax.numpy`` would take it, and lists too."""
    if isinstance(x, jax.Ref):
        raise TypeError(f"{op}: {name} must be an array, got a Ref. Read it first: {name}[...]")
    if isinstance(x, jax.Array):
        return x
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{op}: {name} must be an array, got {type(x).__name__}") from error


def is_on_device(x: Any) -> bool:
    """Whether ``x`` is or holds a JAX array, whose values we never look at."""
    if isinstance(x, list | tuple):
        return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))
    return isinstance(x, jax.Array | jax.Ref)


def host_integers(op: str, name: str, x: Any) -> np.ndarray:
    """A list, scalar or NumPy-like array as NumPy integers, Python's own if they need the room."""
    array = np.asarray(x)
    if array.size == 0 and not hasattr(x, "dtype"):
        return array.astype(np.int32)
    if array.dtype != object or not all(type(item) is int for item in array.flat):
        check_integer(op, name, array)
    return array


def as_ids(op: str, name: str, ids: Any, height: Any = None) -> jax.Array:
    """Integer ids. Those held by the host must lie below ``height``, if one is given."""
    if is_on_device(ids):
        ids = as_array(op, name, ids)
        check_integer(op, name, ids)
        return ids
    array = host_integers(op, name, ids)
    low, high = int(array.min(initial=0)), int(array.max(initial=0))
    if isinstance(height, int) and array.size and int(array.max()) >= height:
        raise IndexError(f"{op}: {name} must be below the height {height}, got {int(array.max())}")
    if low < -MAX_HEIGHT or high > MAX_HEIGHT:
        array = np.asarray(np.clip(array, max(low, -1), min(high, MAX_HEIGHT)))
    # A primitive takes a NumPy array as it is, and sooner than `jnp.asarray` converts it.
    return array.astype(np.int32)  # type: ignore[return-value]


def as_int(op: str, name: str, x: Any) -> Any:
    """A static integer or a symbolic dimension."""
    if type(x) is int or is_symbolic_dim(x):
        return x
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{op}: {name} must be a static integer, got a traced value")
    if isinstance(x, bool | np.bool_):
        raise TypeError(f"{op}: {name} must be an integer, got {x!r}")
    try:
        return operator.index(x)
    except TypeError:
        raise TypeError(f"{op}: {name} must be an integer, got {x!r}") from None


def as_ints(op: str, name: str, xs: Any) -> tuple[int, ...]:
    if not isinstance(xs, Iterable) or getattr(xs, "ndim", 1) == 0:
        raise TypeError(f"{op}: {name} must be a sequence of integers, got {xs!r}")
    return tuple(as_int(op, f"each of {name}", x) for x in xs)


def as_padding(op: str, padding_idx: Any) -> Any:
    return -1 if padding_idx is None else as_int(op, "padding_idx", padding_idx)
