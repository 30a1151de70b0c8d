"""Keeping one leaf's gradients from several micro-batches, for `accumulate`."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._base.dtypes import accumulator_dtype, from_bits, to_bits
from jaxops._base.summation import Terms
from jaxops._jax import sharding
from jaxops.primitives.find_runs import plan_sums
from jaxops.sparse.selected_rows import (
    SelectedRows,
    assemble,
    is_sparse,
    map_values,
    unsummed,
    wide_sums,
)
from jaxops.sparse.sums import is_scattered

Gradient: TypeAlias = jax.Array | SelectedRows


class Store(NamedTuple):
    """The gradients of one leaf since the last step.

    For a sparse leaf, ``rows`` is ``(capacity, slots)`` and ``values`` is ``(capacity, slots,
    ...)``. For a dense leaf, ``rows`` is one zero and ``values`` is the running sum. Both are
    scalars until the shape of the gradient is known. None is empty, which Orbax could not save.
    """

    rows: jax.Array
    values: jax.Array

    @classmethod
    def unused(cls) -> "Store":
        return cls(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32))

    def with_room_for(
        self, g: Gradient, capacity: int, sum_dtype: DTypeLike | None, dense_like: jax.Array
    ) -> "Store":
        """A store that ``g`` fits. It grows if a micro-batch is larger than any before."""
        is_unused = self.rows.ndim == 0
        if not is_unused and is_sparse(g) != (self.rows.ndim == 2):
            raise ValueError(
                "accumulate: a leaf's gradient must be sparse in every micro-batch or dense in "
                "every one, got both. Fix the choice with the sparse argument of jaxops.grad."
            )
        if not isinstance(g, SelectedRows):
            if not is_unused:
                return self
            dtype = accumulator_dtype(jnp.result_type(g)) if sum_dtype is None else sum_dtype
            return Store(jnp.zeros(1, jnp.int32), jnp.zeros_like(dense_like, dtype))
        store = self
        if is_unused:
            rows = jnp.zeros((capacity, 0), jnp.int32)
            store = Store(rows, jnp.zeros((capacity, 0, *g.shape[1:]), g.dtype))
        slots = max(g.rows.shape[0], 1)
        return (
            store if slots <= store.rows.shape[1] else store._padded(slots, g.height)._split_like(g)
        )

    def add(self, g: Gradient, index: jax.Array, skip: jax.Array | None) -> "Store":
        """Record ``g`` as micro-batch number ``index``. If ``skip``, that number comes again."""
        if not isinstance(g, SelectedRows):
            total = jnp.where(index == 0, 0, self.values) + jnp.asarray(g, self.values.dtype)
            return Store(self.rows, total if skip is None else jnp.where(skip, self.values, total))
        g = unsummed(g)
        new = Store(g.rows[None], g.value[None])._padded(self.rows.shape[1], g.height)
        is_split = any(sharding.spec(self.rows))
        new = Store(*map(sharding.place_like, new, self)) if is_split else new._unsplit()
        rows, values = map(sharding.place_like, self, new)
        bits = lax.dynamic_update_slice_in_dim(to_bits(values), to_bits(new.values), index, 0)
        rows = lax.dynamic_update_slice_in_dim(rows, new.rows, index, 0)
        return Store(rows, from_bits(bits, values.dtype))

    def total(self, like: Gradient, count: ArrayLike, divisor: ArrayLike) -> Gradient:
        """The sum of the first ``count`` micro-batches over ``divisor``, rounded once."""

        def divide(total: jax.Array) -> jax.Array:
            return (total / jnp.asarray(divisor, total.dtype)).astype(dtype)

        if not isinstance(like, SelectedRows):
            dtype = jnp.result_type(like)
            return divide(self.values)
        rows, dtype = self.rows, like.dtype
        if not isinstance(count, int):  # The later ones are left from a longer step.
            rows = jnp.where(lax.broadcasted_iota(jnp.int32, rows.shape, 0) < count, rows, -1)
        if (axis := sharding.spec(rows)[1]) is None:
            rows, values = rows.reshape(rows.size), self.values.reshape(rows.size, *like.shape[1:])
        else:
            rows, values = (sharding.flatten_split(x, 2, axis) for x in (rows, self.values))
        return map_values(divide, wide_sums(assemble(rows, like.height, values)))

    def without(self, dropped: SelectedRows) -> "Store":
        """The store with empty slots in place of those of some rows. A dense one has no slots."""
        if self.rows.ndim != 2 or dropped.rows.size == 0:
            return self

        def emptied(rows: jax.Array, ascending: jax.Array) -> jax.Array:
            nearest = ascending.at[jnp.searchsorted(ascending, rows)].get(mode="clip")
            return jnp.where(nearest == rows, -1, rows)

        ids = sharding.unsplit(dropped.rows)
        ascending, _ = plan_sums(ids, Terms(ids), dropped.height, ids.size)
        empty = sharding.automatic(emptied, sharding.mesh_of(self.rows, ids), self.rows)
        return self._replace(rows=empty(self.rows, ascending))

    def _split_like(self, g: SelectedRows) -> "Store":
        """Slots that are scattered over a mesh stay on their devices."""
        (axis,) = sharding.spec(g.rows)
        if not (
            is_scattered(g.rows, g.height) and sharding.divides(g.rows, axis, self.rows.shape[1])
        ):
            return self._unsplit()
        axes = (None, axis, *sharding.without(sharding.spec(g.value)[1:], (axis,)))
        return Store(*(sharding.split_like(x, g.rows, axes[: x.ndim]) for x in self))

    def _unsplit(self) -> "Store":
        return Store(sharding.unsplit(self.rows, 2), sharding.unsplit(self.values, 2))

    def _padded(self, slots: int, height: int) -> "Store":
        if self.rows.shape[1] == slots:
            return self
        widths = [(0, 0), (0, slots - self.rows.shape[1]), *[(0, 0)] * (self.values.ndim - 2)]
        rows = jnp.pad(sharding.unsplit(self.rows, 2), widths[:2], constant_values=height)
        return Store(rows, jnp.pad(sharding.unsplit(self.values, 2), widths))
