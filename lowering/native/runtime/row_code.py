"""Tracing a function of rows, such as an optimizer's `RowProgram`, into what a kernel can emit.

The function is traced on one row. Each value is then either a whole row or a single number.
"""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, Primitive, Var

from jaxops._base.rounding import Places
from jaxops._base.row_program import Arrays
from jaxops._jax import sharding
from jaxops.lowering.native.runtime.operations import REDUCTIONS, is_known
from jaxops.lowering.native.runtime.processor import float_refusal

# A function that does more than map elements needs its whole gradient at once, on the stack.
WIDEST_WHOLE_ROW = 4096

Types = tuple[jax.ShapeDtypeStruct, ...]


class Level(enum.IntEnum):
    """How often a value must be computed."""

    CALL = 0  # a number that all rows share
    ROW = 1  # a number for each row, known before its gradient is
    REDUCED = 2  # a number for each row, known after a reduction
    ELEMENT = 3


class Value(NamedTuple):
    """One value of the function. Without a primitive it is an argument or a constant.

    Attributes:
        dtype: Its dtype.
        level: How often it changes.
        primitive: What computes it.
        operands: The numbers of earlier values.
        exponent: That of ``integer_pow``.
        constant: The bytes of a constant.
    """

    dtype: np.dtype
    level: Level
    primitive: Primitive | None = None
    operands: tuple[int, ...] = ()
    exponent: int | None = None
    constant: bytes | None = None


class RowCode(NamedTuple):
    """A traced function of ``(grad, state, read, shared, places)`` to an update and a state.

    It names no height, so tables that differ only in height share a kernel.

    Attributes:
        width: The elements of a row.
        values: Its arguments, flattened, and then all else.
        results: The numbers of the update, if there is one, and of each new state.
    """

    width: int
    values: tuple[Value, ...]
    results: tuple[int, ...]


def types_of(
    grad: jax.Array, state: Arrays = (), read: Arrays = (), shared: Arrays = ()
) -> tuple[jax.ShapeDtypeStruct, Types, Types, Types]:
    """The arguments for `trace`: the types of one row of each array, and of all that is shared."""

    def one_row(x: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype)

    whole = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in shared)
    return one_row(grad), tuple(map(one_row, state)), tuple(map(one_row, read)), whole


def code_of(function: Callable[..., object], grad: jax.Array, state: Arrays = ()) -> RowCode:
    """`trace` for a function that is known to have code."""
    code = trace(function, *types_of(grad, state))
    if isinstance(code, str):
        raise NotImplementedError(code)
    return code


@functools.lru_cache(maxsize=256)
def trace(
    function: Callable[..., object],
    grad: jax.ShapeDtypeStruct,
    state: Types,
    read: Types,
    shared: Types,
) -> RowCode | str:
    """The code of ``function``, or the reason why it has none."""
    width = grad.size
    places = jax.eval_shape(
        lambda rows: Places.of(rows, grad.shape[1:]), jax.ShapeDtypeStruct((1,), np.int32)
    )
    jaxpr = jax.make_jaxpr(function)(grad, state, read, shared, places).jaxpr
    if reason := _refusal(jaxpr, width):
        return reason
    # A number in the state must be written once, after every element has read it.
    needs_whole_row = any(x.size != width for x in state) or any(
        eqn.primitive in REDUCTIONS for eqn in jaxpr.eqns
    )
    if needs_whole_row and width > WIDEST_WHOLE_ROW:
        return f"the update is not elementwise, and a row has over {WIDEST_WHOLE_ROW} elements"
    levels = [
        *(Level.ELEMENT if x.size == width else Level.ROW for x in (grad, *state, *read)),
        *(Level.CALL if x.size == 1 else Level.ELEMENT for x in shared),
        Level.ROW,
        Level.ELEMENT,
    ]
    return RowCode(width, *_values(jaxpr, levels))


def _dtype(atom: Var | Literal) -> np.dtype:
    return np.dtype(sharding.aval(atom.aval).dtype)


def _refusal(jaxpr: Jaxpr, width: int) -> str | None:
    atoms = [*jaxpr.invars, *(x for eqn in jaxpr.eqns for x in (*eqn.invars, *eqn.outvars))]
    for x in dict.fromkeys(sharding.aval(atom.aval) for atom in atoms):
        if x.size not in (1, width):
            return f"the update works on part of a row, of shape {x.shape[1:]}"
        if x.dtype.name not in ("bool", "int32") and (reason := float_refusal(x.dtype)):
            return reason
    for eqn in jaxpr.eqns:
        dtype = _dtype([*eqn.invars, *eqn.outvars][0])
        if not is_known(eqn.primitive, dtype, _dtype(eqn.outvars[0])):
            return f"the kernel does not compute {eqn.primitive} on {dtype}"
    return None


def _values(jaxpr: Jaxpr, levels: list[Level]) -> tuple[tuple[Value, ...], tuple[int, ...]]:
    values = [Value(_dtype(x), level) for x, level in zip(jaxpr.invars, levels, strict=True)]
    numbers = {x: i for i, x in enumerate(jaxpr.invars)}
    seen: dict[Value, int] = {}

    def include(value: Value) -> int:
        if value not in seen:
            seen[value] = len(values)
            values.append(value)
        return seen[value]

    def number_of(atom: Var | Literal) -> int:
        if not isinstance(atom, Literal):
            return numbers[atom]
        dtype = _dtype(atom)
        return include(Value(dtype, Level.CALL, constant=np.asarray(atom.val, dtype).tobytes()))

    for eqn in jaxpr.eqns:
        operands, (result,) = tuple(map(number_of, eqn.invars)), eqn.outvars
        reduces = eqn.primitive in REDUCTIONS
        if reduces and sharding.aval(eqn.invars[0].aval).size == sharding.aval(result.aval).size:
            numbers[result] = operands[0]
            continue
        level = Level.REDUCED if reduces else max(values[i].level for i in operands)
        value = Value(_dtype(result), level, eqn.primitive, operands, eqn.params.get("y"))
        numbers[result] = include(value)
    results = tuple(map(number_of, jaxpr.outvars))
    return tuple(values), results
