"""Running row programs on whole arrays, with the kernels that run them on some rows."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.row_program import Arrays, RowOperands, RowProgram, WholeOperands
from jaxops._base.summation import Sums
from jaxops._base.target import Target
from jaxops.lowering import update_all_rows as xla
from jaxops.lowering.native import update_rows


def update_all_rows(
    is_needed: jax.Array,
    tables: Sequence[WholeOperands],
    *,
    programs: Sequence[RowProgram],
    target: Target,
) -> list[Arrays]:
    run = partial(_one_table, target)
    return xla.update_all_rows(is_needed, tables, programs=programs, target=target, run=run)


def _one_table(target: Target, program: RowProgram, whole: WholeOperands) -> Arrays:
    height, *row_shape = whole.widest.shape
    zeros = jnp.asarray(np.zeros((1, *row_shape), program.update_dtype))
    operands = RowOperands(
        Sums(jnp.asarray(np.zeros(1, np.int32)), zeros, None), whole.state, (), whole.shared
    )
    if update_rows.refusal(operands, program=program):
        return program.on_whole_arrays(whole)
    return update_rows.update_rows(
        operands, height=height, program=program, target=target, slots=height
    )
