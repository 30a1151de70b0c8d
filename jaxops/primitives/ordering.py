"""Keeping the write to a table after its reads when the update does not depend on them."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.rows import per_row


def order_after(value: jax.Array, rows: jax.Array, gradient: jax.Array) -> jax.Array:
    """The values of some slots, which XLA must now compute after ``gradient``.

    XLA copies a donated table unless its update depends on all that read it. The gradient does,
    but the zeros that freeze a table do not. They are tied to it by a choice that is never made: no
    operator writes the least integer for a row, and it would be an empty slot.
    """
    if not isinstance(gradient, jax.core.Tracer):
        return value
    never = per_row(rows == np.iinfo(rows.dtype).min, value.ndim)
    return jnp.where(never, gradient.sum().real.astype(value.dtype), value)
