"""Telling whether a function moved the slots of a `SelectedRows`, or computed on them.

Under a trace, the equations that made the new rows say so. Outside one, the new slots are looked
for among the old.
"""

import enum
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from jaxops._jax import jaxprs, kinds, primitives, tracers
from jaxops._jax.jaxprs import array_type
from jaxops._jax.pytrees import PyTree

_SAMPLED_VALUES = 64


class Leaves(NamedTuple):
    """The two leaves of a `SelectedRows`."""

    rows: PyTree
    value: PyTree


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
    if all(_is_readable(x) for leaves in (new, *sources) for x in leaves):
        new, *sources = (Leaves(*map(np.asarray, x)) for x in (new, *sources))
        return _concrete_origin(new, sources, height)
    rows, value = map(tracers.innermost, new)
    old = [Leaves(*map(tracers.innermost, leaves)) for leaves in sources]
    if isinstance(rows, jax.core.Tracer):
        found = _traced_origin(rows, [x.rows for x in old])
        if found is Origin.ZEROED and _traced_origin(value, [x.value for x in old]) is not found:
            return Origin.COMPUTED
        return found
    if not all(map(_is_readable, (rows, *(x.rows for x in old)))):
        return Origin.MOVED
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


def _is_readable(x: object) -> bool:
    if isinstance(x, jax.core.Tracer):
        return False
    return not isinstance(x, jax.Array) or (not x.is_deleted() and x.is_fully_addressable)


def _concrete_origin(new: Leaves, sources: Sequence[Leaves], height: int) -> Origin:
    """Every new slot must be an old one, row and value, or all zero."""
    fits = new.value.shape[: new.rows.ndim] == new.rows.shape
    if fits and _has_only_old_examples(new, sources):
        return Origin.MOVED
    if not (new.rows.any() or new.value.any()):
        return Origin.ZEROED
    if all(_is_placeholder(old, height) for old in sources) and new.value.any():
        return Origin.MOVED  # A checkpoint is being restored into it.
    if not fits:
        return Origin.COMPUTED
    old_keys = [_keys(Leaves(old.rows, old.value.astype(new.value.dtype))) for old in sources]
    keys = _keys(new)
    unknown = keys[~np.isin(keys, np.concatenate([keys[:0], *old_keys]))]
    if not unknown.size:
        return Origin.MOVED
    return Origin.COMPUTED if unknown.any() else Origin.MOVED | Origin.ZEROED


def _has_only_old_examples(new: Leaves, sources: Sequence[Leaves]) -> bool:
    """The usual case, in which leaves were copied, chosen, stacked or joined whole.

    Every row number is compared, but only a sample of the values, or that would cost as much as
    the map did.
    """
    slots = max((old.rows.shape[-1] for old in sources if old.rows.ndim), default=0)
    if not slots or any(x.rows.size % slots or x.value.size % slots for x in (new, *sources)):
        return False

    def examples(x: Leaves) -> list[Leaves]:
        rows = x.rows.reshape(-1, slots)
        values = x.value.reshape(len(rows), x.value.size // max(len(rows), 1))
        return list(map(Leaves, rows, values[:, :: values.shape[1] // _SAMPLED_VALUES | 1]))

    def is_same(a: Leaves, b: Leaves) -> bool:
        return a.value.tobytes() == b.value.tobytes() and np.array_equal(a.rows, b.rows)

    known = [example for old in sources for example in examples(old)]
    return all(any(is_same(x, old) for old in known) for x in examples(new))


def _is_placeholder(x: Leaves, height: int) -> bool:
    return not x.value.any() and not ((x.rows > 0) & (x.rows < height)).any()


def _keys(x: Leaves) -> np.ndarray:
    """A hash of each slot's row and value, which is zero if both are."""
    values = np.ascontiguousarray(x.value).reshape(x.rows.size, x.value.size // max(x.rows.size, 1))
    words = values.view(f"u{min(values.itemsize, 4)}")
    factors = np.random.default_rng(0).integers(2**32, size=words.shape[1], dtype=np.uint32) | 1
    return x.rows.ravel().astype(np.int64) << 32 | np.einsum("ij,j->i", words, factors)


class _Result(NamedTuple):
    """The result of an equation."""

    eqn: JaxprEqn
    operands: Sequence["_Operand"]


# The other kinds are a tracer and a constant.
_Operand: TypeAlias = _Result | ArrayLike


def _resolve(x: _Operand) -> _Operand:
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


def _output_of(closed: jaxprs.AnyJaxpr, operands: Sequence[_Operand]) -> _Operand:
    """The only output of a jaxpr, in terms of its operands."""

    def defer(_: int, eqn: JaxprEqn, operands: list[_Operand]) -> list[_Operand]:
        return [_Result(eqn, operands)] * len(eqn.outvars)

    return jaxprs.interpret(closed, operands, defer)[0]


def _traced_origin(new: _Operand, old: Sequence[_Operand]) -> Origin:
    """Follow the elements of ``new`` back through the trace, as far as one of ``old``."""

    def follow(x: _Operand) -> Origin:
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

    def join(parts: Iterable[_Operand]) -> Origin:
        return functools.reduce(operator.or_, map(follow, parts))

    return follow(new)


def _casts_from_float(x: _Result) -> bool:
    """Whether an integer is made from an array of floats, which may have rounded it."""
    if x.eqn.primitive is not primitives.convert_element_type_p:
        return False
    before, after = array_type(x.eqn.invars[0]), array_type(x.eqn.outvars[0])
    is_inexact = [jnp.issubdtype(aval.dtype, jnp.inexact) for aval in (before, after)]
    return before.ndim > 0 and is_inexact == [True, False]


def _is_uniform(predicate: _Operand) -> bool:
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
