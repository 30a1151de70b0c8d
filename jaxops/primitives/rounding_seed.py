"""The seed for stochastic rounding: a checksum of some of a step's own numbers.

It is a primitive so that a GPU can compute it in one launch, where XLA would take fifteen.
"""

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxops._base.dtypes import is_narrow_float
from jaxops._base.rounding import checksum, sample_count
from jaxops._base.row_program import Arrays, RowOperands
from jaxops._base.rows import is_live
from jaxops._jax.sharding import result_type
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import PALLAS, Implementation
from jaxops.primitives.embedding import read_rows


def with_seed(operands: RowOperands, height: int, *others: jax.Array) -> RowOperands:
    """``operands`` for a program that rounds, with the seed as the last that is shared.

    It must change between steps even when the gradient does not. So it has some touched rows of
    the state, and of ``others``: the table, and scalars such as the count of steps.
    """
    rows, values = operands.grad.rows, operands.grad.values
    narrow = [x for x in operands.state[1:] if is_narrow_float(x.dtype)]
    arrays = (*operands.state[:1], *narrow, *others)
    merged = operands.grad.has_distinct_rows
    seed = rounding_seed_p(rows, values, arrays, height=height, merged=merged)
    return operands._replace(shared=(*operands.shared, seed))


def _rounding_seed_abstract_eval(rows: ShapedArray, *others: object, **_: object) -> ShapedArray:
    return result_type(rows, (), jnp.int32, beside=others)


def _from_lookups(
    rows: jax.Array, values: jax.Array, arrays: Arrays, *, height: int, merged: bool, **_: object
) -> jax.Array:
    size = sample_count(values)

    def sample(x: jax.Array, count: int | jax.Array) -> jax.Array:
        """Evenly spaced rows from the first ``count``."""
        return read_rows(x, jnp.arange(size, dtype=jnp.int32) * ((count + size - 1) // size))

    some = sample(rows, is_live(rows, height).sum(dtype=jnp.int32) if merged else rows.size)
    touched = [read_rows(x, some) if x.ndim else x for x in arrays]
    return checksum(*jax.lax.stop_gradient([some, sample(values, values.shape[0]), *touched]))


rounding_seed_p = define(
    "rounding_seed",
    abstract_eval=_rounding_seed_abstract_eval,
    implementations=(PALLAS, Implementation("xla", lambda request: _from_lookups)),
    reference=_from_lookups,
    shard=lambda local, mesh, *operands, **params: _from_lookups(*operands, **params),
)
