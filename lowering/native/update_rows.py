"""An optimizer's row program as one kernel that sums duplicates and updates the state."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.row_program import Arrays, RowProgram
from jaxops._base.rows import is_live, masked
from jaxops._base.summation import Summation
from jaxops._base.target import Target
from jaxops.lowering import small_tables
from jaxops.lowering.native.runs import apply_to_runs
from jaxops.lowering.native.runtime import row_code
from jaxops.lowering.native.runtime.processor import float_refusal


def _code(program: RowProgram, grad: jax.Array, state: Arrays, read: Arrays, shared: Arrays) -> Any:
    return row_code.trace(program, *row_code.types_of(grad, state, read, shared))


def refusal(
    rows: Any, grad: Any, summation: Any, *arrays: Arrays, program: RowProgram, **_: Any
) -> str | None:
    code = float_refusal(grad.dtype, program.update_dtype) or _code(program, grad, *arrays)
    return code if isinstance(code, str) else None


def update_rows(
    rows: jax.Array,
    grad: jax.Array,
    summation: Summation | None,
    state: Arrays,
    read: Arrays,
    shared: Arrays,
    *,
    height: int,
    program: RowProgram,
    target: Target,
) -> Arrays:
    # An update must come out of a kernel that reads a table, or XLA would copy the table to add it.
    if summation is None and state and not read and program.passes_gradient_on:
        # The kernel then writes no update, so XLA can drop that, and a gradient that it ignores.
        code = _code(program, grad, state, read, shared)
        _, fresh = apply_to_runs(
            code._replace(results=code.results[1:]),
            rows,
            grad if program.state_reads_gradient else jnp.zeros_like(grad[:1]),
            None,
            height=height,
            target=target,
            state=state,
            read=read,
            shared=shared,
        )
        return masked(is_live(rows, height), grad).astype(program.update_dtype), *fresh
    if summation is not None and small_tables.sums_without_sorting(summation, height, target):
        wide = grad.astype(accumulator_dtype(grad.dtype))
        grad, summation = small_tables.sums(rows, wide, summation, height), None
    update, fresh = apply_to_runs(
        _code(program, grad, state, read, shared),
        rows,
        grad,
        summation,
        height=height,
        target=target,
        update=jax.ShapeDtypeStruct((rows.size, *grad.shape[1:]), program.update_dtype),
        state=state,
        read=read,
        shared=shared,
    )
    return update, *fresh
