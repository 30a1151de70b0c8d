"""One optimizer step on the touched rows: the mechanism behind every sparse optimizer.

``rows`` are merged. ``grad`` has a value for each of them, or, with a ``summation``, the values
that are to be summed first: a kernel can then sum and update in one pass. The results are the
update of each row, which is zero in an empty slot, and then the new state.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._base.dtypes import accumulator_dtype, is_narrow_float
from jaxops._base.rounding import Places, checksum
from jaxops._base.row_program import Arrays, RowProgram
from jaxops._base.rows import is_live, masked, scatter_set, take
from jaxops._base.summation import Summation, Sums
from jaxops._jax.sharding import per_shard, result_type, spec, vary_over, varying
from jaxops.primitives.core import shards
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import NATIVE, PALLAS, XLA
from jaxops.primitives.embedding import read_rows
from jaxops.primitives.merge_selected_rows import merge_selected_rows_p

# How many rows of an array enter the seed for stochastic rounding.
_SAMPLED_ROWS = 32


def run_program(
    program: RowProgram, grad: Sums, height: int, state: Arrays, read: Arrays, shared: Arrays
) -> Arrays:
    """`update_rows_p`, given a seed if the program rounds."""
    if program.rounds:
        shared = (*shared, _seed(grad, state, shared))
    results = update_rows_p(*grad, state, read, shared, height=height, program=program)
    return tuple(jax.tree.leaves(results))


def _seed(grad: Sums, state: Arrays, shared: Arrays) -> jax.Array:
    """A checksum of a step's own numbers.

    It has some of the rows that are about to be rounded, so that it changes between steps even
    when the gradient does not.
    """

    def sample(x: jax.Array) -> jax.Array:
        picks = jnp.arange(_SAMPLED_ROWS, dtype=jnp.int32) * (x.shape[0] // _SAMPLED_ROWS + 1)
        return read_rows(x, picks)

    rows = sample(grad.rows)
    rounded = [read_rows(x, rows) for x in state if is_narrow_float(x.dtype)]
    return checksum(rows, *map(jax.lax.stop_gradient, (sample(grad.values), *rounded, *shared)))


def _update_rows_abstract_eval(
    rows: ShapedArray,
    grad: ShapedArray,
    summation: Summation | None,
    state: tuple[ShapedArray, ...],
    read: tuple[ShapedArray, ...],
    shared: tuple[ShapedArray, ...],
    *,
    height: int,
    program: RowProgram,
) -> tuple[ShapedArray, ...]:
    axes = (None, *spec(grad)[1:])
    shape = (rows.size, *grad.shape[1:])
    update = result_type(grad, shape, program.update_dtype, axes, beside=(state, read))
    return update, *(x.update(weak_type=False) for x in state)


def _update_rows_reference(
    rows: jax.Array,
    grad: jax.Array,
    summation: Summation | None,
    state: Arrays,
    read: Arrays,
    shared: Arrays,
    *,
    height: int,
    program: RowProgram,
) -> Arrays:
    if summation is not None:
        wide = grad.astype(accumulator_dtype(grad.dtype))
        grad = merge_selected_rows_p(wide, summation, slots=rows.size)
    live = is_live(rows, height)
    # Ones, because the derivative of a root at zero would spread NaN from the empty slots.
    old, given = ([masked(live, take(x, rows), 1) for x in group] for group in (state, read))

    def apply(primitive: Primitive, *operands: Any, **params: Any) -> jax.Array:
        """Inside ``shard_map``, the program's constants must vary as the rows do."""
        return primitive.bind(*(vary_over(x, varying(rows)) for x in operands), **params)

    places = Places.of(rows, grad.shape[1:])
    update, fresh = program(masked(live, grad, 1), old, given, shared, places, apply)
    return masked(live, update), *(scatter_set(x, rows, new) for x, new in zip(state, fresh))


def _update_rows_shard_rule(
    local: Callable[..., Arrays],
    mesh: AbstractMesh,
    rows: jax.Array,
    grad: jax.Array,
    summation: Summation | None,
    state: Arrays,
    read: Arrays,
    shared: Arrays,
    *,
    height: int,
    program: RowProgram,
) -> Arrays | None:
    """Every shard sees all the slots, and updates the rows that it holds."""
    # Without a state, as in plain SGD, no row belongs to any one shard.
    tables = (*state, *read)
    widest = spec(max(tables, key=lambda x: x.ndim)) if tables else (None, *spec(grad)[1:])
    row_axis, *columns = widest
    if any(columns) and not program.elementwise:
        return None

    def body(
        rows: jax.Array,
        grad: jax.Array,
        summation: Summation | None,
        state: Arrays,
        read: Arrays,
        shared: Arrays,
    ) -> Arrays:
        own = (*state, *read)[0].shape[0] if tables else height
        rows = shards.local_rows(rows, own, row_axis)
        if summation is not None and summation.rows is not None:
            summation = summation._replace(rows=shards.local_rows(summation.rows, own, row_axis))
        update, *fresh = local(
            rows, grad, summation, state, read, shared, height=own, program=program
        )
        # The slots of other shards' rows are empty here, but their gradient is not zero.
        return shards.combine(masked(is_live(rows, own), update), row_axis), *fresh

    def like_table(group: Arrays) -> tuple[P, ...]:
        return tuple(P(row_axis, *columns[: x.ndim - 1]) for x in group)

    slots = P(None, *columns)
    in_specs = (P(), slots, P(), like_table(state), like_table(read), P())
    return per_shard(body, mesh, in_specs, (slots, *like_table(state)))(
        rows, grad, summation, state, read, shared
    )


update_rows_p = define(
    "update_rows",
    abstract_eval=_update_rows_abstract_eval,
    implementations=(PALLAS, NATIVE, XLA),
    reference=_update_rows_reference,
    shard=_update_rows_shard_rule,
)
