"""A kernel's view of the GPU, which is the same on every route."""

import abc
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

FLOATS = frozenset({"float16", "bfloat16", "float32", "float64"})
INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))

# Positions below this fit in int32 together with a tile's overhang.
NARROW_POSITIONS = 2**30

# One array of integers for each axis. They broadcast to the shape of the tile.
Index = tuple[jax.Array, ...]


class Ref(Protocol):
    """An array in the GPU's memory, which only a `Program` can read or write."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


class Program(abc.ABC):
    """One of the many copies of a kernel that a launch runs, in no particular order.

    Every access is masked, because a GPU neither clamps nor wraps an index. Data that is updated
    in place must be read through its output ref.

    Attributes:
        number: Which copy this is, from zero.
    """

    def __init__(self, number: jax.Array) -> None:
        self.number = number

    def load(self, ref: Ref, index: Index, mask: ArrayLike, other: ArrayLike = 0) -> jax.Array:
        """``ref[index]`` where ``mask`` holds, and ``other`` elsewhere."""
        shape = jnp.broadcast_shapes(*map(jnp.shape, index))
        fill = jnp.full(shape, other, ref.dtype)
        return self._load(ref, index, jnp.broadcast_to(mask, shape), fill)

    def store(self, ref: Ref, index: Index, value: ArrayLike, mask: ArrayLike) -> None:
        """Set ``ref[index]`` where ``mask`` holds, rounding ``value`` to the dtype of ``ref``."""
        shape = jnp.broadcast_shapes(*map(jnp.shape, index))
        tile = jnp.broadcast_to(value, shape).astype(ref.dtype)
        self._store(ref, index, jnp.broadcast_to(mask, shape), tile)

    @abc.abstractmethod
    def _load(self, ref: Ref, index: Index, mask: jax.Array, fill: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def _store(self, ref: Ref, index: Index, mask: jax.Array, tile: jax.Array) -> None: ...


class Launch(NamedTuple):
    """A kernel and its grid, with flat operands and results.

    Attributes:
        name: The name that a profile shows.
        body: A function of a `Program`, a ref for each operand, and a ref for each result.
        programs: How many copies run.
        warps: How many warps of 32 threads each copy has.
        results: The type of each result.
        aliases: For each operand that is updated in place, the number of its result.
    """

    name: str
    body: Callable[..., None]
    programs: int
    warps: int
    results: tuple[jax.ShapeDtypeStruct, ...]
    aliases: dict[int, int]


# A way to run a kernel: from a launch and its operands to its results.
Route = Callable[..., list[jax.Array]]


def position_dtype(size: int) -> np.dtype:
    """The integers that hold any flat position in an array of ``size`` elements."""
    return np.dtype("int32" if size < NARROW_POSITIONS else "int64")
