"""Telling whether a row program leaves a row alone if the row's gradient is zero.

If so, running it on the touched rows alone gives the dense result, as for clipping or Adagrad. If
not, as for momentum or weight decay, the lazy result differs from the dense one.
"""

import enum

import numpy as np

from jaxops._base.row_program import RowProgram, Source, Step
from jaxops._jax import kinds, primitives

# Primitives whose result is zero if their first operand is zero.
_KEEPS_ZERO = kinds.named(
    """abs broadcast_in_dim conj convert_element_type div imag neg real reduce_max reduce_min
    reduce_sum reshape round sign sqrt square squeeze stop_gradient tanh transpose"""
)


class _Known(enum.Enum):
    ZERO = enum.auto()


# The result of a step when the gradient is zero: either zero, or equal to some `Source`. A step
# about which nothing is known is its own source.
_Value = _Known | Source


def leaves_idle_rows(program: RowProgram) -> bool:
    """Whether a zero gradient is sure to give a zero update and an unchanged state."""
    constants, values = program.constant_arrays(), dict[Source | None, _Value]()
    values[Source("grad")] = _Known.ZERO
    values |= {Source("constant", i): _Known.ZERO for i, x in enumerate(constants) if x == 0}
    for number, step in enumerate(program.steps):
        if (
            found := _on_zero(step, [values.get(x, x) for x in step.sources], constants)
        ) is not None:
            values[Source("step", number)] = found
    keeps_state = all(values.get(x, x) == Source("state", i) for i, x in enumerate(program.fresh))
    return keeps_state and values.get(program.update) is _Known.ZERO


def _on_zero(step: Step, operands: list[_Value], constants: list[np.ndarray]) -> _Value | None:
    primitive, zero = step.primitive, _Known.ZERO
    first, last = operands[0], operands[-1]
    if primitive is None or primitive in _KEEPS_ZERO:
        return zero if first is zero else None
    if primitive is primitives.select_n_p:
        return last if len(set(operands[1:])) == 1 else None
    if zero not in operands:
        return None
    other = last if first is zero else first
    if primitive is primitives.mul_p:
        return zero
    if primitive is primitives.add_p or (primitive is primitives.sub_p and last is zero):
        return other
    if primitive is primitives.integer_pow_p:
        return zero if dict(step.params)["y"] > 0 else None  # type: ignore[operator]
    if primitive in (primitives.max_p, primitives.min_p):
        # A bound that is computed at run time is assumed to include zero, as clipping bounds do.
        if not isinstance(other, Source) or other.kind == "shared":
            return zero
        is_lower_bound = primitive is primitives.max_p
        allows_zero = other.kind == "constant" and (constants[other.number] < 0) == is_lower_bound
        return zero if allows_zero else None
    return None
