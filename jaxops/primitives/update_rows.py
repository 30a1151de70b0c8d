"""One optimizer step on the touched rows: the mechanism behind every sparse optimizer.

The gradient may come as terms that are still to be summed, so that a kernel sums and updates in one
pass. The results are the update of each row, if the program has one, and then the new state. The
update is zero in an empty slot.
"""

import math
from collections.abc import Callable

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.rounding import Places, seed_for_shard
from jaxops._base.row_program import Arrays, RowOperands, RowProgram
from jaxops._base.rows import is_live, masked, scatter_set, take
from jaxops._base.summation import Summands, Sums
from jaxops._jax.extending import register_dce_rule
from jaxops._jax.sharding import aval, names, per_shard, result_type, spec, vary_over, varying
from jaxops.primitives.core import shards
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import NATIVE, PALLAS, XLA
from jaxops.primitives.merge_selected_rows import merge_selected_rows_p


def result_types(
    operands: RowOperands, *, height: int, program: RowProgram
) -> tuple[ShapedArray, ...]:
    grad, state, read, _ = operands
    rows, values = grad.rows, grad.values
    fresh = tuple(aval(x).update(weak_type=False) for x in state)
    if program.update is None:
        return fresh
    shape, axes = (rows.size, *values.shape[1:]), (None, *spec(values)[1:])
    return result_type(
        aval(values), shape, program.update_dtype, axes, beside=(state, read)
    ), *fresh


def _update_rows_reference(operands: RowOperands, *, height: int, program: RowProgram) -> Arrays:
    (rows, grad, summation), state, read, shared = operands
    if summation is not None:
        wide = grad.astype(accumulator_dtype(grad.dtype))
        grad = merge_selected_rows_p(wide, summation, slots=rows.size)
    live = is_live(rows, height)

    def gather(tables: Arrays) -> list[jax.Array]:
        # Ones, because the derivative of a root at zero would spread NaN from the empty slots.
        return [masked(live, take(x, rows), 1) for x in tables]

    def apply(primitive: Primitive, *operands: jax.Array, **params: object) -> jax.Array:
        """Inside ``shard_map``, the program's constants must vary as the rows do."""
        return primitive.bind(*(vary_over(x, varying(rows)) for x in operands), **params)

    places = Places.of(rows, grad.shape[1:])
    grad = masked(live, grad, 1)
    update, fresh = program(grad, gather(state), gather(read), shared, places, apply)
    state = tuple(scatter_set(x, rows, new) for x, new in zip(state, fresh))
    return state if update is None else (masked(live, update), *state)


def _update_rows_shard_rule(
    local: Callable[..., Arrays],
    mesh: AbstractMesh,
    operands: RowOperands,
    *,
    height: int,
    program: RowProgram,
) -> Arrays | None:
    """Every shard sees all the slots, and updates the rows that it holds."""
    tables = (*operands.state, *operands.read)
    if tables:
        row_axis, *columns = spec(max(tables, key=lambda x: x.ndim))
    else:  # As in plain SGD. No row then belongs to any one shard.
        row_axis, columns = None, list(spec(operands.grad.values)[1:])
    if any(columns) and not program.elementwise:
        return None

    def body(operands: RowOperands) -> Arrays:
        own_height = (*operands.state, *operands.read)[0].shape[0] if tables else height
        rows, values, summation = operands.grad
        rows = shards.local_rows(rows, own_height, row_axis)
        if summation is not None and summation.rows is not None:
            own_rows = shards.local_rows(summation.rows, own_height, row_axis)
            summation = summation._replace(rows=own_rows)
        operands = operands._replace(grad=Sums(rows, values, summation))
        results = local(operands, height=own_height, program=program)
        if program.update is None:
            return tuple(results)
        # The slots of other shards' rows are empty here, but their gradient is not zero.
        update = masked(is_live(rows, own_height), results[0])
        return shards.combine(update, row_axis), *results[1:]

    grad = Sums(P(), P(None, *columns), P())  # type: ignore[arg-type]
    return on_each_shard(body, mesh, operands, height, program, grad, P(row_axis, *columns))


def on_each_shard(
    body: Callable[[RowOperands], Arrays],
    mesh: AbstractMesh,
    operands: RowOperands,
    height: int,
    program: RowProgram,
    grad_specs: Summands,
    table_spec: P,
) -> Arrays:
    """Run ``body`` with the state split like the table, and the update like the gradient."""

    def like_table(group: Arrays) -> tuple[P, ...]:
        return tuple(P(*table_spec[: x.ndim]) for x in group)

    def with_own_seed(operands: RowOperands) -> Arrays:
        """Each shard counts its rows and columns from zero, and would round as the others do."""
        row_axis, *columns = table_spec
        first_row = (
            0
            if row_axis is None
            else lax.axis_index(row_axis) * (height // lax.axis_size(row_axis))
        )
        shard = lax.axis_index(names(columns)) if any(columns) else 0
        seed = seed_for_shard(
            operands.shared[-1], first_row, shard * math.prod(operands.grad.values.shape[1:])
        )
        return body(operands._replace(shared=(*operands.shared[:-1], seed)))

    state = like_table(operands.state)
    in_specs = RowOperands(grad_specs, state, like_table(operands.read), P())  # type: ignore[arg-type]
    out_specs = state if program.update is None else (grad_specs.values, *state)
    return per_shard(with_own_seed if program.rounds else body, mesh, (in_specs,), out_specs)(
        operands
    )


def drop_unused_update(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """The rule for dead code: a kernel need not write an update that nothing reads."""
    if not any(used):
        return [False] * len(eqn.invars), None
    program = eqn.params["program"]
    if program.update is not None and not used[0]:
        params = eqn.params | {"program": program.without_update()}
        eqn = eqn.replace(params=params, outvars=eqn.outvars[1:])
    return [True] * len(eqn.invars), eqn


update_rows_p = define(
    "update_rows",
    abstract_eval=result_types,
    implementations=(PALLAS, NATIVE, XLA),
    reference=_update_rows_reference,
    shard=_update_rows_shard_rule,
)
register_dce_rule(update_rows_p.primitive, drop_unused_update)
