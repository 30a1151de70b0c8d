"""Keeping one leaf's gradients from several micro-batches, for `accumulate`."""

from dataclasses import replace
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._base.dtypes import accumulator_dtype, from_bits, to_bits
from jaxops._base.summation import Terms
from jaxops._jax import sharding
from jaxops._jax.pytrees import PyTree
from jaxops.primitives.find_runs import plan_sums
from jaxops.sparse.arithmetic import add_to_dense, map_values
from jaxops.sparse.merging import unmerged, wide_sums
from jaxops.sparse.parts import Parts
from jaxops.sparse.sums import is_scattered

Gradient: TypeAlias = jax.Array | Parts


class Store(NamedTuple):
    """The gradients of one leaf since the last step.

    For a sparse leaf, ``rows`` has shape ``(capacity, slots)`` and ``values`` has shape
    ``(capacity, slots, ...)``. For a dense leaf, ``rows`` is ``[0]`` and ``values`` is the running
    sum. Both are scalars until the shape of the gradient is known. Neither array ever has size
    zero, because Orbax cannot save such an array.
    """

    rows: jax.Array
    values: jax.Array

    @classmethod
    def unused(cls) -> "Store":
        return cls(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32))

    @property
    def is_unused(self) -> bool:
        return self.rows.ndim == 0

    @property
    def is_dense(self) -> bool:
        return self.rows.ndim == 1

    def with_room_for(
        self,
        g: Gradient,
        count: ArrayLike,
        capacity: int,
        sum_dtype: DTypeLike | None,
        dense_like: PyTree,
    ) -> "Store":
        """Resize this store, which holds ``count`` micro-batches, so that ``g`` fits.

        The store grows if ``g`` has more slots than any earlier gradient, and becomes dense if
        ``g`` is dense.
        """
        if self.is_dense or (isinstance(g, Parts) and g.rows.shape == (0,)):
            return self
        if not isinstance(g, Parts):
            dtype = accumulator_dtype(jnp.result_type(g)) if sum_dtype is None else sum_dtype
            total = jnp.zeros_like(dense_like, dtype)
            if not self.is_unused:  # Earlier gradients were sparse, as in multi-task training.
                total = add_to_dense(total, self._slots(total.shape, count))
            return Store(jnp.zeros(1, jnp.int32), total)
        store = self
        if self.is_unused:
            rows = jnp.zeros((capacity, 0), jnp.int32)
            store = Store(rows, jnp.zeros((capacity, 0, *g.value.shape[1:]), g.dtype))
        slots = g.rows.shape[0]
        return (
            store if slots <= store.rows.shape[1] else store._padded(slots, g.height)._split_like(g)
        )

    def add(self, g: Gradient, index: jax.Array, skip: jax.Array | None) -> "Store":
        """Record ``g`` as micro-batch ``index``. If ``skip``, the next call reuses that index."""
        if self.is_dense or not isinstance(g, Parts):
            total = jnp.where(index == 0, 0, self.values)
            total = (
                add_to_dense(total, g)
                if isinstance(g, Parts)
                else total + jnp.asarray(g, total.dtype)
            )
            return Store(self.rows, total if skip is None else jnp.where(skip, self.values, total))
        if self.is_unused:  # No gradient so far has had a slot.
            return self
        if g.rows.size == 0:
            return self._replace(rows=self.rows.at[index].set(-1))
        g = unmerged(g)
        new = Store(g.rows[None], g.value[None])._padded(self.rows.shape[1], g.height)
        is_split = any(sharding.spec(self.rows))
        new = Store(*map(sharding.place_like, new, self)) if is_split else new._unsplit()
        rows, values = map(sharding.place_like, self, new)
        bits = lax.dynamic_update_slice_in_dim(to_bits(values), to_bits(new.values), index, 0)
        rows = lax.dynamic_update_slice_in_dim(rows, new.rows, index, 0)
        return Store(rows, from_bits(bits, values.dtype))

    def total(self, like: Gradient, count: ArrayLike, divisor: ArrayLike) -> Gradient:
        """The sum of the first ``count`` micro-batches, divided by ``divisor`` and rounded once."""

        dtype = like.dtype if isinstance(like, Parts) else jnp.result_type(like)

        def divide(total: jax.Array) -> jax.Array:
            return (total / jnp.asarray(divisor, total.dtype)).astype(dtype)

        if self.is_dense or not isinstance(like, Parts):
            return divide(self.values)
        if self.is_unused:
            return like
        return map_values(
            divide, wide_sums(replace(self._slots(like.shape, count), role=like.role))
        )

    def _slots(self, shape: tuple[int, ...], count: ArrayLike) -> Parts:
        """The slots of the first ``count`` micro-batches, for a parameter of this shape."""
        rows = self.rows
        if not isinstance(count, int):  # Mask stale entries from an earlier, longer step.
            rows = jnp.where(lax.broadcasted_iota(jnp.int32, rows.shape, 0) < count, rows, -1)
        if (axis := sharding.spec(rows)[1]) is None:
            rows, values = (
                rows.reshape(rows.size),
                self.values.reshape(rows.size, *self.values.shape[2:]),
            )
        else:
            rows, values = (sharding.flatten_split(x, 2, axis) for x in (rows, self.values))
        is_stack = values.ndim < len(shape)
        return (
            Parts(rows, shape[0] * shape[1], values, levels=shape[0])
            if is_stack
            else Parts(rows, shape[0], values)
        )

    def without(self, dropped: Parts) -> "Store":
        """Empty the slots whose rows are in ``dropped``. A dense store is returned unchanged."""
        if self.rows.ndim != 2 or dropped.rows.size == 0:
            return self

        def emptied(rows: jax.Array, ascending: jax.Array) -> jax.Array:
            nearest = ascending.at[jnp.searchsorted(ascending, rows)].get(mode="clip")
            return jnp.where(nearest == rows, -1, rows)

        ids = sharding.unsplit(dropped.rows)
        ascending, _ = plan_sums(ids, Terms(ids), dropped.height, ids.size)
        empty = sharding.automatic(emptied, sharding.mesh_of(self.rows, ids), self.rows)
        return self._replace(rows=empty(self.rows, ascending))

    def _split_like(self, g: Parts) -> "Store":
        """Shard the store like the slots of ``g``, so that each slot stays on its device."""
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
