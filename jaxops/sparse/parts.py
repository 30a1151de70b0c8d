"""The form in which the library computes on a row-sparse array."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.dtypes import past_end_value
from jaxops._base.summation import Summands
from jaxops._jax.pytrees import PyTree
from jaxops.sparse.roles import MaybeTracedRole, Role, refuse_change_of_final_update


class FusedAddition(NamedTuple):
    """A table, and its sum with an update, which the optimizer's own kernel can write."""

    table: jax.Array
    total: jax.Array


@dataclass(frozen=True, eq=False)
class Parts:
    """What a `SelectedRows` holds, with int32 rows. This is not a pytree.

    The last five fields are hints. They only save time, and flattening a `SelectedRows` loses
    them.

    Attributes:
        rows: The row of each slot, after any batch axes.
        height: The number of rows of the array that this stands for.
        value: The value of each slot.
        role: Whether this is an optimizer's update, and of what kind.
        step: For an update, the optimizer's step count, from which rounding draws random bits.
        levels: For a stack of tables, their number. ``height`` then counts the rows of them all.
        caught_up: Whether `optim.catch_up` has just been given all of these rows.
        zeroed: Whether every slot is known to be empty, as after ``optax.freeze``. Such slots do
            not depend on the table's reads, so XLA would copy the table to write them.
        merged: Whether the rows are known to be merged, which saves a sort.
        summands: What ``rows`` and ``value`` were computed from. Under ``jit``, if only an
            optimizer reads a gradient, its kernel sums these, and ``value`` is dead code.
        fused: For an update, its sum with the table. If the user adds the update to that very
            table, ``value`` is dead code too.
    """

    rows: jax.Array
    height: int
    value: jax.Array
    role: MaybeTracedRole = Role.PLAIN
    step: int | jax.Array = 0
    levels: int | None = None
    caught_up: bool = False
    zeroed: bool = False
    merged: bool = False
    summands: Summands | None = None
    fused: FusedAddition | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.rows.shape[:-1], *self.row_axes, *self.value.shape[self.rows.ndim :])

    @property
    def row_axes(self) -> tuple[int, ...]:
        return (self.height,) if self.levels is None else (self.levels, self.height // self.levels)

    @property
    def flat_shape(self) -> tuple[int, ...]:
        """`shape`, with a stack of tables as one table."""
        return (*self.rows.shape[:-1], self.height, *self.value.shape[self.rows.ndim :])

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype

    @property
    def is_empty(self) -> bool:
        """Whether it is known while tracing that no row has a value."""
        return self.zeroed or self.rows.size == 0

    def with_slots(self, rows: jax.Array, value: jax.Array, *, merged: bool = False) -> "Parts":
        """The same kind of array, with slots for some or all of the same rows."""
        return replace(self, rows=rows, value=value, merged=merged, summands=None, fused=None)

    def like(self, other: "Parts") -> "Parts":
        """These slots, with the role and the levels of ``other``."""
        return replace(self, role=other.role, step=other.step, levels=other.levels)

    def nan_if(self, is_wrong: jax.Array) -> "Parts":
        """NaN for every value if a traced scalar is true, since a traced fault cannot raise."""
        value = jnp.where(is_wrong, past_end_value(self.dtype), self.value)
        return self.with_slots(self.rows, value, merged=self.merged)

    def changeable(self, op: str) -> "Parts":
        """These parts, for an operation that computes other values in place of theirs."""
        if not isinstance(self.role, Role):
            return self.nan_if(self.role == Role.FINAL.value)
        if self.role is Role.FINAL:
            refuse_change_of_final_update(op)
        return self

    def over_batch(self, fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """``fun``, mapped over the batch axes."""
        for _ in self.rows.shape[:-1]:
            fun = jax.vmap(fun)
        return fun
