"""Summing the values of duplicate rows."""

import jax

from jaxops._base.summation import Summation
from jaxops._base.target import Target
from jaxops.lowering.native.runs import apply_to_runs
from jaxops.lowering.native.runtime import row_code
from jaxops.lowering.native.runtime.processor import float_refusal


def refusal(values: jax.Array, summation: Summation, **_: object) -> str | None:
    return float_refusal(values.dtype)


def _keep(total: jax.Array, *_: object) -> jax.Array:
    return total


def merge_selected_rows(
    values: jax.Array, summation: Summation, *, slots: int, target: Target
) -> jax.Array:
    """This is an update without a state."""
    code = row_code.code_of(_keep, values)
    total = jax.ShapeDtypeStruct((slots, *values.shape[1:]), values.dtype)
    return apply_to_runs(
        code, None, values, summation, height=1, slots=slots, target=target, update=total
    )[0]
