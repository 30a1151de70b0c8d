"""Running row programs on every row of several tables, if a scalar says that this is needed.

This is for passes that few steps take, over arrays that may be many. One equation covers them all,
and on a CPU tables of one width share a kernel, so the passes cost little to trace and to compile.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxops._base.row_program import Arrays, RowProgram, WholeOperands
from jaxops._jax.sharding import aval
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import NATIVE, XLA


def _update_all_rows_abstract_eval(
    is_needed: ShapedArray, tables: Sequence[WholeOperands], *, programs: Sequence[RowProgram]
) -> list[ShapedArray]:
    return [aval(x).update(weak_type=False) for table in tables for x in table.state]


def _update_all_rows_reference(
    is_needed: jax.Array, tables: Sequence[WholeOperands], *, programs: Sequence[RowProgram]
) -> Arrays:
    return tuple(
        jnp.where(is_needed, new, old)
        for table, program in zip(tables, programs)
        for new, old in zip(program.on_whole_arrays(table), table.state)
    )


update_all_rows_p = define(
    "update_all_rows",
    abstract_eval=_update_all_rows_abstract_eval,
    implementations=(NATIVE, XLA),
    reference=_update_all_rows_reference,
)
