"""Telling whether a function moved the slots of a `SelectedRows`, or computed on them.

Under a trace, the equations that made the new rows say so. Outside one, the new slots are looked
for among the old.
"""

import enum
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxops._jax import jaxprs, kinds, primitives, tracers
from jaxops._jax.jaxprs import array_type


class Leaves(NamedTuple):
    """The two leaves of a `SelectedRows`."""

    rows: Any
    value: Any


class Origin(enum.Flag):
    """Where slots came from. A choice between origins, or a join of them, has several."""

    MOVED = enum.auto()
    ZEROED = enum.auto()
    COMPUTED = enum.auto()


_ARITHMETIC = (kinds.ELEMENTWISE | kinds.REDUCTIONS | kinds.CUMULATIVE | kinds.COMBINING) - {
    primitives.stop_gradient_p,
    primitives.convert_element_type_p,
}
# For those that write one array into another, where the two are among the operands.
_WRITES = {primitives.dynamic_update_slice_p: (0, 1), primitives.scatter_p: (0, 2)}


def origin(new: Leaves, sources: Sequence[Leaves], height: int) -> Origin:
    """How a function made ``new`` from ``sources``."""
    if sources and not jnp.issubdtype(sources[0].rows.dtype, jnp.integer):
        return Origin.MOVED  # These were not row numbers to begin with.
    if not jnp.issubdtype(new.rows.dtype, jnp.integer):
        return Origin.COMPUTED
    rows, value = map(tracers.innermost, new)
    old = [Leaves(*map(tracers.innermost, leaves)) for leaves in sources]
    if isinstance(rows, jax.core.Tracer):
        found = _traced_origin(rows, [x.rows for x in old])
        if found is Origin.ZEROED and _traced_origin(value, [x.value for x in old]) is not found:
            return Origin.COMPUTED
        return found
    if not all(map(_is_readable, (rows, *(x.rows for x in old)))):
        return Origin.MOVED
    leaves = [*new, *(x for source in sources for x in source)]
    if all(map(_is_readable, leaves)):
        return _concrete_origin(jax.device_get(new), jax.device_get(list(sources)), height)
    # Under an eager `vmap` or `shard_map`, the axes of the rows need not line up with the values'.
    rows, *old_rows = jax.device_get([rows, *(x.rows for x in old)])
    if not rows.any():
        if _is_readable(value) and not jax.device_get(value).any():
            return Origin.ZEROED
        return Origin.COMPUTED if all(x.any() for x in old_rows) else Origin.MOVED
    return Origin.MOVED if _only_moved(rows, old_rows) else Origin.COMPUTED


def _only_moved(new: np.ndarray, old: Sequence[np.ndarray]) -> bool:
    """Whether each example has the rows of an old one, or if it changed length, some old rows."""

    def examples(rows: np.ndarray) -> set[tuple[int, ...]]:
        return {tuple(sorted(x)) for x in np.reshape(rows, (-1, rows.shape[-1])).tolist()}

    if new.ndim and (as_long := [x for x in old if x.shape[-1:] == new.shape[-1:]]):
        return not any(map(any, examples(new).difference(*map(examples, as_long))))
    return bool(np.isin(new, np.concatenate([np.zeros(1, int), *map(np.ravel, old)])).all())


def _is_readable(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer):
        return False
    return not isinstance(x, jax.Array) or (not x.is_deleted() and x.is_fully_addressable)


def _concrete_origin(new: Leaves, sources: Sequence[Leaves], height: int) -> Origin:
    """Every new slot must be an old one, row and value, or all zero."""
    if any(all(map(_same_elements, new, old)) for old in sources):
        return Origin.MOVED
    if not (new.rows.any() or new.value.any()):
        return Origin.ZEROED
    if all(_is_placeholder(old, height) for old in sources) and new.value.any():
        return Origin.MOVED  # A checkpoint is being restored into it.
    if new.value.shape[: new.rows.ndim] != new.rows.shape:
        return Origin.COMPUTED
    unknown = _slots(new).difference(
        *(_slots(Leaves(old.rows, old.value.astype(new.value.dtype))) for old in sources)
    )
    if not unknown:
        return Origin.MOVED
    are_zero = all(row == 0 and not any(data) for row, data in unknown)
    return Origin.MOVED | Origin.ZEROED if are_zero else Origin.COMPUTED


def _same_elements(a: np.ndarray, b: np.ndarray) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


def _is_placeholder(x: Leaves, height: int) -> bool:
    return not x.value.any() and not ((x.rows > 0) & (x.rows < height)).any()


def _slots(x: Leaves) -> set[tuple[int, bytes]]:
    values = x.value.reshape(x.rows.size, x.value.size // max(x.rows.size, 1))
    return set(zip(x.rows.ravel().tolist(), (value.tobytes() for value in values)))


class _Result(NamedTuple):
    """The result of an equation. An operand is another of these, a tracer, or a constant."""

    eqn: JaxprEqn
    operands: Sequence[Any]


def _resolve(x: Any) -> Any:
    """``x`` as a `_Result` or a constant, if it is one."""
    if isinstance(x, jax.core.Tracer):
        if (literal := tracers.literal_value(x)) is not None:
            return literal
        made = tracers.producer(x)
        return x if made is None else _Result(*made)
    return x


def _called(eqn: JaxprEqn) -> jaxprs.AnyJaxpr | None:
    """The body of a call that has one result."""
    return jaxprs.callee(eqn) if len(eqn.outvars) == 1 else None


def _output_of(closed: jaxprs.AnyJaxpr, operands: Sequence[Any]) -> Any:
    """The only output of a jaxpr, in terms of its operands."""

    def defer(_: int, eqn: JaxprEqn, operands: list[object]) -> list[_Result]:
        return [_Result(eqn, operands)] * len(eqn.outvars)

    return jaxprs.interpret(closed, operands, defer)[0]


def _traced_origin(new: Any, old: Sequence[Any]) -> Origin:
    """Follow the elements of ``new`` back through the trace, as far as one of ``old``."""

    def follow(x: Any) -> Origin:
        if any(x is source for source in old):
            return Origin.MOVED
        x = _resolve(x)
        if not isinstance(x, _Result):
            if isinstance(x, jax.core.Tracer) or np.ndim(x):
                return Origin.MOVED  # It came from outside the trace.
            return Origin.COMPUTED if x else Origin.ZEROED
        eqn, operands = x
        if eqn.primitive is primitives.select_n_p:
            return join(operands[1:]) if _is_uniform(operands[0]) else Origin.COMPUTED
        if eqn.primitive in _ARITHMETIC or not operands or _casts_from_float(x):
            return Origin.COMPUTED
        if jaxprs.is_opaque(eqn):
            return Origin.COMPUTED
        if body := _called(eqn):
            return follow(_output_of(body, operands))
        if len(eqn.outvars) == 1 and eqn.primitive is primitives.cond_p:
            return join(_output_of(branch, operands[1:]) for branch in eqn.params["branches"])
        if eqn.primitive in kinds.JOINING:
            return join(operands)
        if eqn.primitive in _WRITES:
            return join(operands[i] for i in _WRITES[eqn.primitive])
        return follow(operands[0])

    def join(parts: Iterable[Any]) -> Origin:
        return functools.reduce(operator.or_, map(follow, parts))

    return follow(new)


def _casts_from_float(x: _Result) -> bool:
    """Whether an integer is made from an array of floats, which may have rounded it."""
    if x.eqn.primitive is not primitives.convert_element_type_p:
        return False
    before, after = array_type(x.eqn.invars[0]), array_type(x.eqn.outvars[0])
    is_inexact = [jnp.issubdtype(aval.dtype, jnp.inexact) for aval in (before, after)]
    return before.ndim > 0 and is_inexact == [True, False]


def _is_uniform(predicate: Any) -> bool:
    """Whether a predicate is the same for all slots, and so selects whole leaves."""
    x = _resolve(predicate)
    if not isinstance(x, _Result):
        return np.shape(x)[-1:] in ((), (1,))
    eqn, operands = x
    shape = array_type(eqn.outvars[0]).shape
    if shape[-1:] in ((), (1,)):
        return True
    if body := _called(eqn):
        return _is_uniform(_output_of(body, operands))
    if eqn.primitive is primitives.broadcast_in_dim_p:
        return len(shape) - 1 not in eqn.params["broadcast_dimensions"] or _is_uniform(operands[0])
    passes_on = kinds.COPIES | kinds.PLACEMENTS | kinds.ELEMENTWISE
    return eqn.primitive in passes_on and all(map(_is_uniform, operands))
