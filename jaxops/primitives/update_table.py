"""`update_rows`, with one more result: the table with the update added.

An optimizer returns an update, and the user's next call adds it to the table. One kernel can do
both, but only later is it known whether that sum is what the user wants. So this offers it, and
when JAX drops dead code, it becomes an `update_rows`: with the table for one more state if the sum
is used, and else without. Where JAX does not, it runs as two passes, and XLA drops the second.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxops._base.dtypes import accumulator_dtype, is_narrow_float
from jaxops._base.row_program import Arrays, RowOperands, RowProgram
from jaxops._base.summation import Summands
from jaxops._jax.extending import register_dce_rule
from jaxops._jax.sharding import aval
from jaxops.primitives import update_owners, update_rows
from jaxops.primitives.add_rows import add_rows_p
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import Implementation
from jaxops.primitives.rounding_seed import with_seed


def add_stochastically(
    table: jax.Array, update: Summands, step: jax.Array, levels: int | None
) -> jax.Array:
    """Add to a 16-bit table. ``step`` is an integer that differs from step to step."""
    if accumulator_dtype(update.values.dtype) != jnp.float32:
        update = update._replace(values=update.values.astype(jnp.float32))
    program = RowProgram.passing_on(table.dtype).writing_table(was_read=False).without_update()
    program = replace(program, levels=levels)
    operands = with_seed(RowOperands(update, state=(table,)), table.shape[0], step)
    return update_owners.run_program(program, operands, table.shape[0])[0]


def _update_table_abstract_eval(
    operands: RowOperands, table: jax.Array, *, program: RowProgram, reads_table: bool
) -> tuple[ShapedArray, ...]:
    op = update_owners.operator_for(operands)
    results = op.abstract_eval(operands, height=table.shape[0], program=program)
    return *results, aval(table).update(weak_type=False)


def _in_two_passes(
    operands: RowOperands, table: jax.Array, *, program: RowProgram, reads_table: bool, **_: object
) -> Arrays:
    operands = _reading(operands, table) if reads_table else operands
    update, *state = update_owners.run_program(program, operands, table.shape[0])
    steps = operands.grad.with_values(update)
    if is_narrow_float(table.dtype):
        return update, *state, add_stochastically(table, steps, operands.shared[-1], program.levels)
    merged = steps.has_distinct_rows
    return (
        update,
        *state,
        add_rows_p(
            table, steps.rows, update, merged=merged, onto_zeros=False, levels=program.levels
        ),
    )


def _reading(operands: RowOperands, table: jax.Array) -> RowOperands:
    return operands._replace(read=(table, *operands.read))


def _choose_form(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """The rule for dead code, which puts an `update_rows` in the place of this."""
    if not any(used):
        return [False] * len(eqn.invars), None
    call, program, reads_table = (eqn.params[name] for name in ("call", "program", "reads_table"))
    # Positions among the equation's operands stand for the arrays.
    operands, table = call.operands.unflatten(range(len(eqn.invars)))
    results = eqn.outvars
    if used[-1]:
        operands = operands._replace(state=(*operands.state, table))
        program = program.writing_table(was_read=reads_table)
    elif call.levels and not reads_table:  # The table may be all that gives a batch axis.
        return [True] * len(eqn.invars), eqn
    else:
        operands = _reading(operands, table) if reads_table else operands
        results, used = results[:-1], used[:-1]

    positions, tree = jax.tree.flatten((operands,))
    levels = tuple(tuple(level[i] for i in positions) for level in call.levels)
    height = aval(eqn.invars[table].aval).shape[sum(level[table] for level in call.levels)]
    plain = eqn.replace(
        primitive=update_owners.operator_for(operands).primitive,
        invars=[eqn.invars[i] for i in positions],
        outvars=results,
        params=dict(
            call=replace(call, operands=tree, levels=levels), height=height, program=program
        ),
    )
    is_needed = [i in positions for i in range(len(eqn.invars))]
    return is_needed, update_rows.drop_unused_update(used, plain)[1]


update_table_p = define(
    "update_table",
    abstract_eval=_update_table_abstract_eval,
    implementations=(Implementation("xla", lambda request: _in_two_passes),),
    reference=_in_two_passes,
    shard=lambda local, mesh, *operands, **params: _in_two_passes(*operands, **params),
)
register_dce_rule(update_table_p.primitive, _choose_form)
