"""Cutting a matrix into tiles whose sides are powers of two, one for each program."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxops.kernels_gpu.runtime.program import NARROW_POSITIONS

# Four warps with sixteen elements for each thread: four 16-byte accesses of float32 in flight.
ELEMENTS = 2048


class Tiling(NamedTuple):
    """Tiles of ``rows`` by ``columns`` over a matrix of ``height`` by ``width``."""

    height: int
    width: int
    rows: int
    columns: int

    @classmethod
    def of(cls, height: int, width: int, elements: int = ELEMENTS, rows: int = 0) -> "Tiling":
        """Tiles of about ``elements``, as wide as they can be."""
        columns = min(power_of_two(width), elements // max(rows, 1))
        return cls(height, width, rows or min(power_of_two(height), elements // columns), columns)

    @property
    def across(self) -> int:
        return -(-self.width // self.columns)

    @property
    def programs(self) -> int:
        return -(-self.height // self.rows) * self.across

    def band(self, number: jax.Array) -> jax.Array:
        """Which band of rows a program has."""
        return lax.div(number, jnp.asarray(self.across, number.dtype))

    def row_numbers(self, number: jax.Array, dtype: DTypeLike = jnp.int32) -> jax.Array:
        """A program's rows, as a column vector. Those past the height need masking."""
        first = self.band(number).astype(dtype) * self.rows
        return (first + lax.iota(jnp.int32, self.rows).astype(dtype))[:, None]

    def column_numbers(self, number: jax.Array, dtype: DTypeLike = jnp.int32) -> jax.Array:
        """A program's columns, as a row vector. Those past the width need masking."""
        first = lax.rem(number, jnp.asarray(self.across, number.dtype)).astype(dtype) * self.columns
        return (first + lax.iota(jnp.int32, self.columns).astype(dtype))[None, :]


def power_of_two(n: int) -> int:
    """The least that is at least ``n``."""
    return 1 << max(n - 1, 0).bit_length()


def as_matrix(x: jax.Array) -> jax.Array:
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


def count_refusal(count: int) -> str | None:
    """Why a kernel that numbers its ids or slots in int32 cannot take ``count`` of them."""
    return "there are 2**30 ids or more" if count >= NARROW_POSITIONS else None
