"""Running row programs on whole arrays, with the kernels that run them on some rows."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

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
    run = partial(_one_table, target, max(len(x.widest) for x in tables))
    return xla.update_all_rows(is_needed, tables, programs=programs, target=target, run=run)


def _one_table(target: Target, tallest: int, program: RowProgram, whole: WholeOperands) -> Arrays:
    """All tables count their rows with the same ``iota``, so that XLA compiles only one."""
    height, *row_shape = whole.widest.shape
    zeros = jnp.zeros((1, *row_shape), program.update_dtype)
    operands = RowOperands(
        Sums(lax.iota(jnp.int32, tallest), zeros, None), whole.state, (), whole.shared
    )
    if update_rows.refusal(operands, program=program):
        return program.on_whole_arrays(whole)
    return update_rows.update_rows(
        operands, height=height, program=program, target=target, slots=height
    )
