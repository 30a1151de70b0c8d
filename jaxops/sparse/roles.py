"""Whether a row-sparse array is a gradient or an update, which decides what may be done to it."""

import enum
from typing import NoReturn, TypeAlias, TypeVar

import jax
import jax.numpy as jnp


class Role(enum.IntEnum):
    """What produced a row-sparse array. A sum of several has the greatest of their roles."""

    # A gradient, or anything else that no optimizer made.
    PLAIN = 0
    # An optimizer's update. Adding it to a 16-bit table rounds stochastically.
    UPDATE = 1
    # An update that omits rows which the dense transformation would move, as with momentum.
    LAZY = 2
    # The update of an optimizer with `catch_up=True`. It must reach its table unchanged.
    FINAL = 3


# After a `jit` or a `cond`, the role is an int32 scalar that was read from the sealed rows.
MaybeTracedRole: TypeAlias = Role | jax.Array


_Integer = TypeVar("_Integer", bound=int)


def greatest(a: _Integer | jax.Array, b: _Integer | jax.Array) -> _Integer | jax.Array:
    """The maximum of ``a`` and ``b``. It is a Python integer if both are."""
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    return jnp.maximum(*(int(x) if isinstance(x, int) else x for x in (a, b)))


def refuse_change_of_final_update(op: str) -> NoReturn:
    raise TypeError(
        f"{op}: the updates of an optimizer with catch_up=True must be applied as they are, "
        "because the same change could not be made to the steps that untouched rows take later. "
        "Put that optimizer last in its chain, with any scaling in its learning_rate. Freeze "
        "parameters with optax.partition, and skip steps by wrapping the optimizer in "
        "optax.apply_if_finite. Otherwise use catch_up=False."
    )
