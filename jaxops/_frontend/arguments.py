"""Turning what users pass into arrays and integers, without losing anything on the way.

Here and throughout the front end, ``op`` and ``name`` are the function and the argument that an
error message names.
"""

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim

from jaxops._base.checks import MAX_HEIGHT, check_integer
from jaxops._frontend import x64
from jaxops._frontend.paddle_tensors import is_paddle_tensor, to_numpy
from jaxops._jax.shapes import Dim

_PYTHON_NUMBERS = {bool, int, float, complex}


def as_array(op: str, name: str, x: object) -> jax.Array:
    """``x`` as ``jax.numpy`` would take it, and lists too, but with no integer wrapped."""
    if isinstance(x, jax.Array) and x.dtype not in x64.WIDE_INTEGERS:
        return x
    if isinstance(x, jax.Ref):
        raise TypeError(f"{op}: {name} must be an array, got a Ref. Read it first: {name}[...]")
    try:
        leaves, lists = jax.tree.flatten(x, lambda item: not isinstance(item, list | tuple))
        leaves = [_readable(leaf) for leaf in leaves]
        array = jnp.asarray(jax.tree.unflatten(lists, leaves))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{op}: {name} must be an array, got {type(x).__name__}") from error
    except OverflowError as error:
        remedy = "" if x64.has_x64() else f" {x64.REMEDY}"
        raise ValueError(f"{op}: {name} holds too large an integer: {error}.{remedy}") from None
    if array.dtype.kind in "iu":
        for leaf in leaves:
            if type(leaf) not in _PYTHON_NUMBERS:  # JAX has checked those
                x64.check_survives_narrowing(op, name, leaf)
    return array


def _readable(x: object) -> object:
    """``x`` in a form that JAX and NumPy read alike."""
    if type(x) in _PYTHON_NUMBERS:
        return x
    x = unwrapped(x)
    return to_numpy(x) if is_paddle_tensor(x) else x


def unwrapped(x: Any) -> Any:
    """The array that a `DenseTensor` or a Flax variable stands for, and anything else as it is."""
    return x.__jax_array__() if _is_wrapper(x) else x


def _is_wrapper(x: Any) -> bool:
    return hasattr(x, "__jax_array__") and not isinstance(x, jax.Array) and not is_symbolic_dim(x)


def is_on_device(x: object) -> bool:
    """Whether ``x`` is or holds a JAX array, whose values may be traced or not yet computed."""
    if not isinstance(x, list | tuple):
        return isinstance(x, jax.Array | jax.Ref) or _is_wrapper(x)
    leaves = jax.tree.leaves(x)
    # `isinstance(leaf, jax.Array)` is slow, so a long list of numbers is settled by its types.
    if set(map(type, leaves)) <= _PYTHON_NUMBERS:
        return False
    return any(isinstance(leaf, jax.Array) for leaf in leaves)


def host_integers(op: str, name: str, x: object) -> np.ndarray:
    """A list, scalar or NumPy-like array as NumPy integers, of dtype object past 64 bits."""
    array = to_numpy(x)
    if array.size == 0 and not hasattr(x, "dtype"):  # NumPy takes an empty list for floats
        return array.astype(np.int32)
    if array.dtype != object or not all(type(item) is int for item in array.flat):
        check_integer(op, name, array)
    return array


def as_ids(op: str, name: str, ids: object, height: Dim | None = None) -> jax.Array:
    """Integer ids. Those held by the host must lie below ``height``, if one is given."""
    if is_on_device(ids):
        ids = as_array(op, name, ids)
        check_integer(op, name, ids)
        return ids
    array = host_integers(op, name, ids)
    low, high = int(array.min(initial=0)), int(array.max(initial=0))
    if isinstance(height, int) and array.size and int(array.max()) >= height:
        raise IndexError(f"{op}: {name} must be below the height {height}, got {int(array.max())}")
    # Narrowed to int32 as it is, a large id would wrap round to some other row.
    if low < -MAX_HEIGHT or high > MAX_HEIGHT:
        array = np.asarray(np.clip(array, max(low, -1), min(high, MAX_HEIGHT)))
    # This stays a NumPy array: a primitive takes one in less time than `jnp.asarray` converts it.
    return array.astype(np.int32)  # type: ignore[return-value]


def as_int(op: str, name: str, x: Any) -> Dim:
    """A static integer or a symbolic dimension."""
    if type(x) is int or is_symbolic_dim(x):
        return x
    if isinstance(x := unwrapped(x), jax.core.Tracer):
        raise TypeError(f"{op}: {name} must be a static integer, got a traced value")
    if isinstance(x, bool | np.bool_):
        raise TypeError(f"{op}: {name} must be an integer, got {x!r}")
    try:
        return operator.index(x)
    except TypeError:
        raise TypeError(f"{op}: {name} must be an integer, got {x!r}") from None


def on_host_if_known(x: object) -> object:
    """A JAX or Paddle array as NumPy's, whose elements stay static when it is indexed under jit."""
    is_known = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return to_numpy(x) if is_known or is_paddle_tensor(x) else x


def as_entries(op: str, name: str, xs: object) -> tuple[object, ...]:
    """The entries of a sequence of integers, unchecked."""
    xs = on_host_if_known(xs)
    if not isinstance(xs, Iterable) or getattr(xs, "ndim", 1) == 0:
        raise TypeError(f"{op}: {name} must be a sequence of integers, got {xs!r}")
    return tuple(xs)


def as_ints(op: str, name: str, xs: object) -> tuple[Dim, ...]:
    """A sequence of static integers or symbolic dimensions."""
    return tuple(as_int(op, f"each of {name}", x) for x in as_entries(op, name, xs))


def as_axes(op: str, name: str, axes: object, rank: int) -> list[int]:
    """Distinct axes of an array of this rank, with the negative ones counted from the front."""
    given = as_ints(op, name, axes)
    for axis in given:
        if not -rank <= axis < rank:
            raise ValueError(f"{op}: {name} has axis {axis}, out of range for rank {rank}")
    from_front = [axis % rank for axis in given]
    if len(set(from_front)) < len(from_front):
        raise ValueError(f"{op}: {name} must not repeat an axis, got {list(given)}")
    return from_front


def as_padding(op: str, padding_idx: SupportsIndex | None) -> int:
    """``padding_idx`` as the primitives take it, with -1 for none."""
    return -1 if padding_idx is None else as_int(op, "padding_idx", padding_idx)
