"""How the slots of a row-sparse value are summed into distinct rows."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.export import is_symbolic_dim

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.rows import per_row, scatter_set, take
from jaxops._jax.shapes import Dim


def most_distinct_rows(slots: Dim, height: Dim) -> Dim:
    """How many slots are sure to hold the merged form of ``slots`` slots."""
    return slots if is_symbolic_dim(slots) or is_symbolic_dim(height) else min(slots, height)


class Terms(NamedTuple):
    """A value for each slot, without an array of them all: ``weights[i] * values[picks[i]]``.

    This is the natural form of a bag's gradient, in which all the ids of a bag share one row of
    the cotangent. The term of an empty slot may be anything.

    Attributes:
        values: The rows to pick from.
        picks: For each slot, its row of ``values``. None if each slot has its own.
        weights: A factor for each slot, in the dtype that ``values`` are summed in, or None.
    """

    values: jax.Array
    picks: jax.Array | None = None
    weights: jax.Array | None = None

    def expand(self, read: Callable[[jax.Array, jax.Array], jax.Array] = take) -> jax.Array:
        """A row for each slot, which weights leave in their own dtype. ``read`` gathers rows."""
        rows = self.values if self.picks is None else read(self.values, self.picks)
        if self.weights is None:
            return rows
        return rows.astype(accumulator_dtype(rows.dtype)) * per_row(self.weights, rows.ndim)


# Row numbers, and the term that each adds to its row. A slot whose row is out of range is empty.
Slots = tuple[jax.Array, Terms]


class Summation(NamedTuple):
    """Which terms go into each sum. A run is a stretch of equal rows among the sorted slots.

    Attributes:
        order: For each position in a stable sort by row, the slot that it came from.
        run: For each position, the number of its run. Empty slots come last, and have the number
            of slots instead.
        picks: As in `Terms`.
        weights: As in `Terms`.
        rows: The row of each slot, if it is known. With it a small table needs no sort.
    """

    order: jax.Array
    run: jax.Array
    picks: jax.Array | None = None
    weights: jax.Array | None = None
    rows: jax.Array | None = None

    def terms(self, values: jax.Array) -> Terms:
        return Terms(values, self.picks, self.weights)

    def run_of_each_slot(self) -> jax.Array:
        return scatter_set(jnp.zeros_like(self.run), self.order, self.run)

    def run_of_first_slots(self) -> jax.Array:
        """The same for the first slot of each run, and -1 for the others."""
        starts_run = jnp.diff(self.run, prepend=-1) != 0
        return self._replace(run=jnp.where(starts_run, self.run, -1)).run_of_each_slot()


class Sums(NamedTuple):
    """Distinct rows and their sums, which a kernel can work out on its way.

    Attributes:
        rows: Ascending and distinct, then empty slots.
        values: The terms of the ``summation``, or without one a value for each of ``rows``.
        summation: Which terms go into each sum.
    """

    rows: jax.Array
    values: jax.Array
    summation: Summation | None

    @property
    def has_distinct_rows(self) -> bool:
        return True

    def with_values(self, values: jax.Array) -> "Sums":
        """The same rows, with a value for each."""
        return Sums(self.rows, values, None)


class Scattered(NamedTuple):
    """Slots that stay on the devices that made them. They are unsorted, and rows may repeat."""

    rows: jax.Array
    values: jax.Array

    @property
    def has_distinct_rows(self) -> bool:
        return False

    def with_values(self, values: jax.Array) -> "Scattered":
        """The same slots, with other values."""
        return Scattered(self.rows, values)


# A row-sparse value in the form in which an optimizer's kernel takes it.
Summands: TypeAlias = Sums | Scattered
