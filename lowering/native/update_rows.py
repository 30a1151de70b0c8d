"""An optimizer's row program as one kernel that sums duplicates and updates the state."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.row_program import Arrays, RowOperands, RowProgram
from jaxops._base.summation import Sums
from jaxops._base.target import Target
from jaxops._jax.pytrees import PyTree
from jaxops.lowering import small_tables
from jaxops.lowering.native.runs import apply_to_runs
from jaxops.lowering.native.runtime import row_code
from jaxops.lowering.native.runtime.processor import float_refusal


def _code(program: RowProgram, operands: RowOperands) -> tuple[row_code.RowCode | str, Arrays]:
    """The code, or why there is none, and its shared operands."""
    program, constants = program.with_shared_constants
    shared: PyTree = (*constants, *operands.shared)
    types = row_code.types_of(operands.grad.values, operands.state, operands.read, shared)
    return row_code.trace(program, *types), shared


def refusal(operands: RowOperands, *, program: RowProgram, **_: object) -> str | None:
    if reason := float_refusal(operands.grad.values.dtype, program.update_dtype):
        return reason
    code, _shared = _code(program, operands)
    return code if isinstance(code, str) else None


def update_rows(
    operands: RowOperands,
    *,
    height: int,
    program: RowProgram,
    target: Target,
    slots: int | None = None,
) -> Arrays:
    """If ``slots`` is the height, the gradient needs only one slot, and every row is updated."""
    rows, values, summation = operands.grad
    update_type = jax.ShapeDtypeStruct((rows.size, *values.shape[1:]), program.update_dtype)
    if not program.reads_gradient:  # XLA can then drop the gradient.
        values, summation = jnp.asarray(np.zeros((1, *values.shape[1:]), values.dtype)), None
    elif summation is not None and small_tables.beats_kernels(summation, height, target):
        wide = values.astype(accumulator_dtype(values.dtype))
        values, summation = small_tables.sums(rows, wide, summation, height), None
    code, shared = _code(program, operands._replace(grad=Sums(rows, values, summation)))
    assert not isinstance(code, str)
    update, fresh = apply_to_runs(
        code,
        rows,
        values,
        summation,
        height=height,
        levels=program.levels,
        slots=slots or rows.size,
        target=target,
        update=None if program.update is None else update_type,
        state=operands.state,
        read=operands.read,
        shared=shared,
    )
    return fresh if program.update is None else (update, *fresh)
