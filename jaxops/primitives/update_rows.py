"""One optimizer step on the touched rows: the mechanism behind every sparse optimizer."""

from collections.abc import Callable
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._primitive import define
from jaxops._row_program import RowProgram
from jaxops._sharding import per_shard, result_type, spec
from jaxops.lowering import update_rows
from jaxops.lowering.rows import is_live, masked, put, take
from jaxops.lowering.target import Target
from jaxops.lowering.update_rows import Arrays
from jaxops.primitives import shards


def _infer(
    rows: ShapedArray,
    grad: ShapedArray,
    state: tuple[ShapedArray, ...],
    read: tuple[ShapedArray, ...],
    shared: tuple[ShapedArray, ...],
    *,
    height: int,
    program: RowProgram,
) -> tuple[ShapedArray, ...]:
    axes = (None, *spec(grad)[1:])
    update = result_type(grad, grad.shape, program.update_dtype, axes, beside=(state, read))
    return update, *(x.update(weak_type=False) for x in state)


def _reference(
    rows: jax.Array,
    grad: jax.Array,
    state: Arrays,
    read: Arrays,
    shared: Arrays,
    *,
    height: int,
    program: RowProgram,
) -> Arrays:
    live = is_live(rows, height)
    # Ones, because the derivative of a root at zero would spread NaN from the empty slots.
    old, given = ([masked(live, take(x, rows), 1) for x in group] for group in (state, read))
    update, fresh = program(masked(live, grad, 1), old, given, shared)
    return masked(live, update), *(put(x, rows, new, Target()) for x, new in zip(state, fresh))


def _shard(
    local: Callable[..., Any],
    mesh: AbstractMesh,
    rows: jax.Array,
    grad: jax.Array,
    state: Arrays,
    read: Arrays,
    shared: Arrays,
    *,
    height: int,
    program: RowProgram,
) -> Arrays | None:
    tables = (*state, *read)
    if not tables:
        return None
    row_axis, *columns = spec(max(tables, key=lambda x: x.ndim))
    if any(columns) and not program.elementwise:
        return None

    def body(rows: jax.Array, grad: jax.Array, state: Arrays, read: Arrays, shared: Arrays) -> Any:
        own = (*state, *read)[0].shape[0]
        rows = shards.local_rows(rows, own, row_axis)
        grad = masked(is_live(rows, own), grad)
        update, *fresh = local(rows, grad, state, read, shared, height=own, program=program)
        return shards.combine(update, row_axis), *fresh

    def like_table(group: Arrays) -> tuple[P, ...]:
        return tuple(P(row_axis, *columns[: x.ndim - 1]) for x in group)

    slots = P(None, *columns)
    in_specs = (P(), slots, like_table(state), like_table(read), (P(),) * len(shared))
    return per_shard(body, mesh, in_specs, (slots, *like_table(state)))(
        rows, grad, state, read, shared
    )


update_rows_p = define(
    "update_rows",
    infer=_infer,
    xla=update_rows.update_rows,
    kernel="update_rows.update_rows",
    reference=_reference,
    shard=_shard,
)
