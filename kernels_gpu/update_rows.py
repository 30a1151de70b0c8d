"""An optimizer's row program as one fused kernel, which updates the state in place."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jaxops._base.dtypes import accumulator, is_narrow_float
from jaxops._base.row_program import Arrays, RowProgram
from jaxops._base.rows import is_live
from jaxops._base.summation import Summation
from jaxops.kernels_gpu.merge_selected_rows import merge_selected_rows
from jaxops.kernels_gpu.runtime.pallas import FLOATS, Program, Ref, launch
from jaxops.kernels_gpu.runtime.tiles import ELEMENTS, Tiling, as_matrix

DTYPES = FLOATS | {"bool", "int32"}

_LOWERABLE = frozenset(
    """abs add and convert_element_type div eq exp ge gt integer_pow le log lt mul ne neg not or
    pow rsqrt select_n sign sqrt square sub tanh""".split()  # noqa: SIM905
)


def refusal(*operands: Any, height: int, program: RowProgram) -> str | None:
    if not program.elementwise:
        return "the update is not elementwise"
    unknown = {step.primitive.name for step in program.steps if step.primitive} - _LOWERABLE
    return f"the kernel does not compute {', '.join(sorted(unknown))}" if unknown else None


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
    interpret: bool,
) -> Arrays:
    if summation is not None:
        grad = merge_selected_rows(grad, summation, slots=rows.size, interpret=interpret)
    # Half the usual tile, because several arrays are live at once.
    tiling = Tiling.of(rows.size, as_matrix(grad).shape[1], ELEMENTS // 2)

    def kernel(own: Program, inputs: tuple[Any, ...], update: Ref, *state: Ref) -> None:
        rows, grad, read, shared = inputs
        slots, columns = tiling.row_numbers(own.number), tiling.column_numbers(own.number)
        rows = own.load(rows, (slots,), slots < tiling.height, height)
        inside = (slots < tiling.height) & (columns < tiling.width)
        live = inside & is_live(rows, height)
        old, given = ([own.load(x, (rows, columns), live, 1) for x in xs] for xs in (state, read))
        scalars = [own.load(x, (jnp.int32(0),), True) for x in shared]
        step, fresh = program(own.load(grad, (slots, columns), live), old, given, scalars, _apply)
        own.store(update, (slots, columns), jnp.where(live, step, 0), inside)
        for ref, new in zip(state, fresh):
            own.store(ref, (rows, columns), new, live)

    inputs = (rows, as_matrix(grad), [*map(as_matrix, read)], [x.reshape(1) for x in shared])
    outputs = [jax.ShapeDtypeStruct(tiling[:2], program.update_dtype), *map(as_matrix, state)]
    results = launch("update_rows", kernel, tiling.programs, inputs, outputs, interpret=interpret)
    return tuple(x.reshape(like.shape) for x, like in zip(results, (grad, *state)))


def _apply(primitive: Primitive, *operands: Any, **params: Any) -> jax.Array:
    """Triton lacks some 16-bit arithmetic, so compute in float32 and round, as XLA does."""
    if not any(is_narrow_float(x.dtype) for x in operands):
        return primitive.bind(*operands, **params)
    dtype = primitive.abstract_eval(*map(jax.typeof, operands), **params)[0].dtype
    wide = [jnp.asarray(x).astype(accumulator(x.dtype)) for x in operands]
    return primitive.bind(*wide, **params).astype(dtype)
