"""Running an internal row-local function on some or all rows of a table and its state.

A `RowFunction` takes a tree of arrays that have the table's rows and a tree of scalars, and returns
a tree like the first. It is traced once for each shape and dtype of a row, whatever the number of
rows, so many tables take little more time to trace than one.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxops._base import rounding, stacks
from jaxops._base.dtypes import is_narrow_float
from jaxops._base.row_program import Arrays, RowOperands, RowProgram, Source, Step, WholeOperands
from jaxops._base.summation import Summands
from jaxops._jax import jaxprs, kinds, sharding
from jaxops._jax.pytrees import PyTree, TreeDef
from jaxops.primitives.rounding_seed import with_seed
from jaxops.primitives.update_all_rows import update_all_rows_p
from jaxops.primitives.update_owners import run_program

RowFunction: TypeAlias = Callable[[PyTree, PyTree], PyTree]
_Types: TypeAlias = tuple[tuple[tuple[int, ...], np.dtype], ...]

# A placeholder height for tracing. The resulting program runs on any number of rows.
_TRACED_HEIGHT = 2


class Arguments(NamedTuple):
    """The arguments of a function for one table.

    Attributes:
        with_rows: Arrays with an entry for each row of the table.
        scalars: Values that all rows share.
        levels: For a stack of tables, the number of tables. The function sees them as one table.
    """

    with_rows: PyTree
    scalars: PyTree
    levels: int | None = None

    def with_results(self, arrays: Sequence[jax.Array]) -> PyTree:
        old, tree = jax.tree.flatten(self.with_rows)
        return jax.tree.unflatten(tree, [x.reshape(y.shape) for x, y in zip(arrays, old)])


def on_some_rows(fun: RowFunction, arguments: Arguments, rows: Summands, counts: Arrays) -> PyTree:
    """Apply ``fun`` to the rows that a gradient touches. ``counts`` seed stochastic rounding."""
    program, (state, shared) = _prepared(fun, arguments)
    operands, height = RowOperands(rows, state, (), shared), len(state[0])
    if program.rounds:
        operands = with_seed(operands, height, *counts)
    return arguments.with_results(run_program(program, operands, height))


def on_all_rows(
    fun: RowFunction, tables: Sequence[Arguments], is_needed: jax.Array, counts: Arrays = ()
) -> list[PyTree]:
    """Apply ``fun`` to every row of each table if ``is_needed``. Otherwise no row is read."""
    programs, operands = zip(*(_prepared(fun, x) for x in tables))
    seed = rounding.checksum(*counts) if any(x.rounds for x in programs) else None
    operands = tuple(
        x._replace(shared=(*x.shared, seed)) if program.rounds else x
        for x, program in zip(operands, programs)
    )
    results = iter(jax.tree.leaves(update_all_rows_p(is_needed, operands, programs=programs)))
    return [
        table.with_results([next(results) for _ in x.state]) for table, x in zip(tables, operands)
    ]


def _prepared(fun: RowFunction, arguments: Arguments) -> tuple[RowProgram, WholeOperands]:
    trees = arguments.with_rows, arguments.scalars
    state, shared = (tuple(map(jnp.asarray, jax.tree.leaves(x))) for x in trees)
    if arguments.levels is not None:
        state = tuple(map(stacks.flattened, state))
    types = tuple(((_TRACED_HEIGHT, *x.shape[1:]), x.dtype) for x in state)
    types += tuple(((), x.dtype) for x in shared)
    program = _program(fun, jax.tree.structure(trees), types, len(state))
    if arguments.levels is not None:
        program = replace(program, levels=arguments.levels)
    return program, WholeOperands(state, shared)


@functools.lru_cache(maxsize=256)
def _program(fun: RowFunction, tree: TreeDef, types: _Types, count: int) -> RowProgram:
    """The program of ``fun``, whose first ``count`` arguments have rows."""
    closed = jax.make_jaxpr(fun)(*tree.unflatten(jax.ShapeDtypeStruct(*x) for x in types))
    steps: list[Step] = []
    constants: list[tuple[np.dtype, bytes]] = []

    def constant(atom: jaxprs.Atom, value: np.ndarray) -> Source:
        dtype = sharding.aval(atom.aval).dtype
        constants.append((dtype, np.asarray(value, dtype).tobytes()))
        return Source("constant", len(constants) - 1)

    def apply(_: int, eqn: JaxprEqn, sources: list[Source]) -> list[Source]:
        if (body := jaxprs.callee(eqn)) is not None:
            return jaxprs.interpret(body, sources, apply, constant)
        if eqn.primitive in kinds.PLACEMENTS:  # Under a mesh, `full_like` places its result.
            return sources
        steps.append(Step.of(eqn, sources))
        return [Source("step", len(steps) - 1)]

    inputs = [Source("state", i) for i in range(count)]
    inputs += [Source("shared", i) for i in range(len(types) - count)]
    fresh = tuple(jaxprs.interpret(closed, inputs, apply, constant))
    rounds = any(is_narrow_float(dtype) for _, dtype in types[:count])
    # The program reads no gradient and makes no update, but the kernels still need a dtype for
    # them.
    _, dtype = max(types[:count], key=lambda x: len(x[0]))
    dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else np.dtype("float32")
    return RowProgram(
        tuple(steps),
        tuple(constants),
        None,
        fresh,
        dtype,
        elementwise=False,
        rounds=rounds,
        has_fixed_constants=True,
    )
