"""One update of a row-local optax transformation, on the touched rows of each table.

The dense update is traced, and never run. `row_tracing` takes from it a program for each table's
rows, and `update_rows` runs that on the touched rows of the state.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.export import is_symbolic_dim
from jax.extend.core import Literal

from jaxops._base.dtypes import is_narrow_float
from jaxops._base.row_program import Arrays, RowOperands, RowProgram, Source
from jaxops._jax import jaxprs, sharding
from jaxops._jax.pytrees import PyTree, TreeDef
from jaxops.optim._lazy.idle_rows import leaves_idle_rows
from jaxops.optim._lazy.row_tracing import ProgramBuilder, RowValue, Value, computed, evaluate
from jaxops.optim._lazy.tables import SparseParam, find_tables
from jaxops.optim._trees import params_of, replace_leaves
from jaxops.primitives.ordering import order_after
from jaxops.primitives.rounding_seed import with_seed
from jaxops.primitives.update_owners import run_program
from jaxops.primitives.update_table import update_table_p
from jaxops.sparse.merging import from_summands, summands_of
from jaxops.sparse.parts import FusedAddition, Parts
from jaxops.sparse.roles import Role, greatest
from jaxops.sparse.selected_rows import is_sparse


class _Result(NamedTuple):
    """An update or a new state, as `evaluate` gives it, and the dtype that it was computed in."""

    value: Value
    dtype: np.dtype


def update_touched_rows(
    tx: optax.GradientTransformationExtraArgs,
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    extra: dict[str, PyTree],
    widen: Callable[[PyTree], PyTree],
    counts: Arrays,
) -> tuple[PyTree, PyTree]:
    """Run ``tx.update`` on the touched rows, and return each sparse update as `Parts`.

    ``widen`` casts 16-bit gradients, states and parameters to float32 before ``tx`` sees them.
    ``counts`` are the step counts that seed stochastic rounding to 16 bits.
    """
    grads_tree: TreeDef
    state_tree: TreeDef
    tables = find_tables(tx, grads, state, params)
    with_params = [table for table in tables if table.param is not None]
    named_grads, grads_tree = jax.tree.flatten_with_path(grads, is_sparse)
    state_inputs, state_tree = jax.tree.flatten(state)
    dense_params = {
        path: widen(param)
        for (path, g), param in zip(named_grads, params_of(grads, params))
        if not is_sparse(g)
    }

    def dense_update(grads: list[PyTree], state: list[PyTree], given: list[PyTree]) -> PyTree:
        own_params = dense_params | {table.path: x for table, x in zip(with_params, given)}
        updates, fresh = tx.update(
            grads_tree.unflatten(grads),
            state_tree.unflatten(widen(state)),
            replace_leaves(params, own_params),
            **extra,
        )
        return grads_tree.flatten_up_to(updates), state_tree.flatten_up_to(fresh)

    grad_inputs: list[PyTree] = [g if is_sparse(g) else widen(g) for _, g in named_grads]
    for table in tables:
        grad_inputs[table.position] = widen(table.dense_gradient_type())
        for number, x in table.state.items():
            state_inputs[number] = x
    widenings = [jax.make_jaxpr(widen)(table.param) for table in with_params]
    param_types = [widening.out_avals[0] for widening in widenings]
    jaxpr = jax.make_jaxpr(dense_update)(grad_inputs, state_inputs, param_types)

    # Evaluate the jaxpr with a `RowValue` in place of each array that has a table's rows.
    builders = {
        table: ProgramBuilder(table.name, table.shape, table.gradient.levels is not None)
        for table in tables
    }
    for table, builder in builders.items():
        grad_inputs[table.position] = RowValue(builder, Source("grad"))
        for number, x in table.state.items():
            state_inputs[number] = builder.add_operand("state", x)
    inputs = [*grad_inputs, *state_inputs]
    for table, widening, is_read in zip(with_params, widenings, _inputs_read(jaxpr)[len(inputs) :]):
        if is_read and table.param is not None:
            builders[table].reads_param = True
            inputs += evaluate(widening, [builders[table].add_operand("read", table.param)])
        else:
            inputs.append(table.param)
    dtypes = [sharding.aval(x).dtype for x in jaxpr.out_avals]
    results = list(map(_Result, evaluate(jaxpr, inputs), dtypes))
    updates = dict(enumerate(results[: len(grad_inputs)]))
    fresh = dict(enumerate(results[len(grad_inputs) :]))

    # Take out the update and the new state of each table. No other result may have rows.
    pending = [(t, updates.pop(t.position), [fresh.pop(n) for n in t.state]) for t in tables]
    new_updates: dict[int, PyTree] = {n: _without_rows(x) for n, x in updates.items()}
    new_state = {n: _without_rows(x) for n, x in fresh.items()}
    for table, update, own in pending:
        new_updates[table.position], arrays = _step(table, builders[table], update, own, counts)
        new_state.update(zip(table.state, arrays))
    return (
        grads_tree.unflatten(new_updates[n] for n in range(len(new_updates))),
        state_tree.unflatten(new_state[n] for n in range(len(new_state))),
    )


def _inputs_read(closed: jaxprs.AnyJaxpr) -> list[bool]:
    jaxpr, _ = jaxprs.open_jaxpr(closed)
    read = {x for eqn in jaxpr.eqns for x in eqn.invars if not isinstance(x, Literal)}
    return [x in read for x in jaxpr.invars]


def _without_rows(result: _Result) -> jax.Array:
    if isinstance(result.value, RowValue):
        raise result.value.builder.not_row_local("keeps rows in a state that is not theirs")
    return computed(result.value)


def _step(
    table: SparseParam,
    builder: ProgramBuilder,
    update: _Result,
    fresh: list[_Result],
    counts: Arrays,
) -> tuple[Parts, Arrays]:
    """Finish a table's program and run it, to get the update and the new state."""
    g = table.gradient
    # A wrapper such as `optax.apply_if_finite` selects between the update and zeros like the
    # gradient, so the update of a 16-bit gradient must keep that dtype.
    dtype = g.dtype if is_narrow_float(g.dtype) else update.dtype
    rounds = is_narrow_float(dtype) or any(
        is_narrow_float(old.dtype) and old.dtype != new.dtype
        for old, new in zip(table.state.values(), fresh)
    )
    program = builder.build(update.value, [x.value for x in fresh], dtype, rounds)
    role = greatest(g.role, Role.UPDATE if leaves_idle_rows(program) else Role.LAZY)
    if g.is_empty:  # The loss does not read this table, or the table is frozen.
        return replace(g.with_slots(g.rows, g.value.astype(dtype)), role=role), tuple(
            table.state.values()
        )
    summands = summands_of(g)
    operands, fused = builder.arrays_for(summands), None
    if table.param is not None and _can_fuse_addition(table.param, program, operands):
        flat = operands.read[0] if builder.reads_param else builder.flattened(table.param)
        values, *state, total = _run_and_add(program, operands, flat, counts)
        fused = FusedAddition(table.param, total.reshape(table.shape))
    else:
        operands = with_seed(operands, g.height, *counts) if rounds else operands
        values, *state = run_program(program, operands, g.height)
    if not program.update_reads_gradient:
        values = order_after(values, summands.rows, summands.values)
    if summands.has_distinct_rows:
        result = from_summands(summands.with_values(values), g.height, g.rows.size, dtype)
    else:
        result = Parts(summands.rows, g.height, values)
    state = [x.reshape(old.shape) for x, old in zip(state, table.state.values())]
    return replace(result, role=role, levels=g.levels, caught_up=g.caught_up, fused=fused), tuple(
        state
    )


def _can_fuse_addition(param: jax.Array, program: RowProgram, operands: RowOperands) -> bool:
    """Whether the kernel that computes the update can also write ``param + update``."""
    types = [jax.typeof(x) for x in jax.tree.leaves((param, operands))]
    is_split_alike = not operands.grad.has_distinct_rows and all(
        sharding.spec(x) == sharding.spec(param)[: x.ndim]
        for x in (operands.grad.rows, *operands.state, *operands.read)
    )
    return (
        isinstance(param, jax.core.Tracer)
        and param.dtype == program.update_dtype
        and program.update_reads_gradient
        and (is_split_alike or all(x.sharding.mesh.size <= 1 for x in types))
        and not any(is_symbolic_dim(size) for x in types for size in x.shape)
        and not any(x is param for x in (*operands.state, *operands.read[1:]))
    )


def _run_and_add(
    program: RowProgram, operands: RowOperands, param: jax.Array, counts: Arrays
) -> Arrays:
    reads_table = bool(operands.read) and operands.read[0] is param
    if reads_table:
        operands = operands._replace(read=operands.read[1:])
    operands = with_seed(operands, param.shape[0], param, *counts) if program.rounds else operands
    return update_table_p(operands, param, program=program, reads_table=reads_table)
