"""Turning a function of rows, such as an optimizer's `RowProgram`, into vector code.

The function is traced on one row. Each value is then either a whole row, of which a vector holds
one band, or a single number, which is a vector of one lane.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jaxops._base.rounding import Places
from jaxops._base.row_program import Arrays
from jaxops._jax import sharding
from jaxops.lowering.native.runtime import vectors
from jaxops.lowering.native.runtime.buffers import Memory
from jaxops.lowering.native.runtime.operations import REDUCTIONS, emit_operation, operation_refusal
from jaxops.lowering.native.runtime.pointers import WORD, emits
from jaxops.lowering.native.runtime.processor import float_refusal
from jaxops.lowering.native.runtime.vectors import Banding

# A function that does more than map elements needs its whole row in one vector.
_WIDEST_WHOLE_ROW = 4096
_ONE_LANE = Banding(1, ragged=False)


class Instruction(NamedTuple):
    """One value of the function. It is a constant if it has no primitive.

    Attributes:
        primitive: What computes it.
        operands: The numbers of earlier values. The function's arguments come first.
        dtype: Its dtype.
        number: The bytes of a constant in hexadecimal, or the exponent of ``integer_pow``.
    """

    primitive: Any
    operands: tuple[int, ...]
    dtype: np.dtype
    number: str | int | None


class RowCode(NamedTuple):
    """A traced function of ``(grad, state, read, shared, places)`` to an update and a state.

    It names no height, so tables that differ only in height share a kernel.

    Attributes:
        banding: How its rows are cut.
        is_row: For each array before ``places``, whether it is a whole row and not one number.
        instructions: Its other values.
        results: The numbers of the update, if there is one, and of each new state.
    """

    banding: Banding
    is_row: tuple[bool, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]


def types_of(
    grad: jax.Array, state: Arrays = (), read: Arrays = (), shared: Arrays = ()
) -> tuple[Any, ...]:
    """The arguments for `trace`: the types of one row of each array, and of all that is shared."""

    def one_row(x: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype)

    whole = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in shared)
    return one_row(grad), tuple(map(one_row, state)), tuple(map(one_row, read)), whole


@functools.lru_cache(maxsize=256)
def trace(
    function: Callable[..., Any], grad: Any, state: Any, read: Any, shared: Any
) -> RowCode | str:
    """The code of ``function``, or the reason why it has none."""
    width = grad.size
    places = jax.eval_shape(lambda: Places.of(jnp.zeros(1, jnp.int32), grad.shape[1:]))
    jaxpr: Any = jax.make_jaxpr(function)(grad, state, read, shared, places).jaxpr
    atoms: list[Any] = [
        *jaxpr.invars,
        *(x for eqn in jaxpr.eqns for x in (*eqn.invars, *eqn.outvars)),
    ]
    for x in atoms:
        if x.aval.size not in (1, width):
            return f"the update works on part of a row, of shape {x.aval.shape[1:]}"
        if x.aval.dtype.name not in ("bool", "int32") and (reason := float_refusal(x.aval.dtype)):
            return reason
    if reason := next(filter(None, map(operation_refusal, jaxpr.eqns)), None):
        return reason

    is_row = tuple(x.size == width for x in (grad, *state, *read, *shared))
    # A number in the state must be written once, after every band has read it.
    needs_whole_row = not all(is_row[: 1 + len(state)]) or any(
        eqn.primitive in REDUCTIONS for eqn in jaxpr.eqns
    )
    if needs_whole_row and width > _WIDEST_WHOLE_ROW:
        return f"the update is not elementwise, and a row has over {_WIDEST_WHOLE_ROW} elements"
    return RowCode(Banding.of(width, whole=needs_whole_row), is_row, *_instructions(jaxpr))


def _instructions(jaxpr: Any) -> tuple[tuple[Instruction, ...], tuple[int, ...]]:
    numbers = {x: i for i, x in enumerate(jaxpr.invars)}
    instructions: list[Instruction] = []

    def append(instruction: Instruction) -> int:
        instructions.append(instruction)
        return len(jaxpr.invars) + len(instructions) - 1

    def number_of(atom: Any) -> int:
        if not isinstance(atom, Literal):
            return numbers[atom]
        dtype = np.dtype(sharding.aval(atom.aval).dtype)
        return append(Instruction(None, (), dtype, np.asarray(atom.val, dtype).tobytes().hex()))

    for eqn in jaxpr.eqns:
        operands, (result,) = tuple(map(number_of, eqn.invars)), eqn.outvars
        if eqn.primitive in REDUCTIONS and eqn.invars[0].aval.size == result.aval.size:
            numbers[result] = operands[0]
        else:
            dtype = np.dtype(result.aval.dtype)
            numbers[result] = append(
                Instruction(eqn.primitive, operands, dtype, eqn.params.get("y"))
            )
    results = tuple(map(number_of, jaxpr.outvars))
    return tuple(instructions), results


def row_function(code: RowCode) -> Callable[..., None]:
    """A kernel's ``apply(grad, band, row, state, read, shared, update, slot)``.

    It reads a band of ``row``, and writes the new state there and the update to ``slot``.
    """

    @intrinsic
    def apply(
        _: Any,
        grad: Any,
        band: Any,
        row: Any,
        state: Any,
        read: Any,
        shared: Any,
        update: Any,
        slot: Any,
    ) -> Any:
        def emit(
            context: Any, builder: ir.IRBuilder, bits: Any, column: Any, row: Any, *rest: Any
        ) -> None:
            *values, slot = rest
            states, reads, shareds, updates = (
                Memory.each(context, builder, kind, x)
                for kind, x in zip((state, read, shared, update), values)
            )

            def place(is_row: bool) -> tuple[ir.Value, Banding]:
                return (column, code.banding) if is_row else (WORD(0), _ONE_LANE)

            sources = [(x, row) for x in (*states, *reads)] + [(x, WORD(0)) for x in shareds]
            arguments = [vectors.to_working(builder, bits, grad.element)] + [
                vectors.to_working(builder, vectors.load(x, at, *place(is_row)), x.dtype)
                for (x, at), is_row in zip(sources, code.is_row[1:])
            ]
            arguments += _places(builder, row, column, code.banding.lanes)
            width = next(iter((*updates, *states))).width
            results = _evaluate(builder, code, arguments, width)

            sinks = [(x, slot, True) for x in updates]
            sinks += [(x, row, is_row) for x, is_row in zip(states, code.is_row[1:])]
            for (x, at, is_row), result in zip(sinks, results):
                column_and_banding = place(is_row)
                result = vectors.spread(builder, result, column_and_banding[1].lanes)
                vectors.store(
                    x, at, *column_and_banding, vectors.to_memory(builder, result, x.dtype)
                )

        return emits(
            types.void(grad, band, types.int64, state, read, shared, update, types.int64), emit
        )

    return apply


def _places(builder: ir.IRBuilder, row: ir.Value, column: ir.Value, lanes: int) -> list[ir.Value]:
    """The `Places` of a band that starts at ``column``."""
    row, column = (builder.trunc(x, vectors.INT32) for x in (row, column))
    columns = builder.add(vectors.spread(builder, column, lanes), vectors.numbers(0, lanes))
    return [vectors.spread(builder, row, 1), columns]


def _evaluate(
    builder: ir.IRBuilder, code: RowCode, arguments: list[ir.Value], width: ir.Value
) -> list[ir.Value]:
    values = list(arguments)
    for primitive, operands, dtype, number in code.instructions:
        if isinstance(number, str):
            item = np.frombuffer(bytes.fromhex(number), dtype)[0].item()
            values.append(vectors.constant(vectors.working_type(dtype), item, 1))
            continue
        # A number that was broadcast is still one lane, but a reduction must count it in each.
        lanes = max(values[i].type.count for i in operands)
        lanes = code.banding.lanes if primitive in REDUCTIONS else lanes
        given = [vectors.spread(builder, values[i], lanes) for i in operands]
        values.append(emit_operation(builder, primitive, given, dtype, number, width))
    return [values[i] for i in code.results]
