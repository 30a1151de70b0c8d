"""Summing duplicate rows in a fixed order, with no atomics and no program that waits on a hot row.

XLA sorts the slots. Each program then sums the runs in one block of sorted positions. The part of
a run that continues from the block before goes to a carry array instead, one row for each block.
The carries are themselves sorted runs, so the same kernel sums them and adds them in, until one
block is left: four launches for 65,536 slots, whatever the ids are.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.dtypes import accumulator
from jaxops._base.summation import Summation
from jaxops.kernels_gpu.runtime.pallas import FLOATS, Program, Ref, launch
from jaxops.kernels_gpu.runtime.tiles import Tiling, as_matrix

DTYPES = FLOATS | {"int32"}

BLOCK = 16
# One warp, with four columns for each thread.
_COLUMNS = 128


def refusal(value: Any, summation: Any, *, slots: int) -> str | None:
    return None if value.dtype.name in FLOATS else "the kernel does not sum integers"


def merge_selected_rows(
    values: jax.Array, summation: Summation, *, slots: int, interpret: bool
) -> jax.Array:
    order, run, value = summation.order, summation.run, summation.terms(values).expand()
    none, parts = run.size, as_matrix(value)
    total = jnp.zeros(parts.shape, accumulator(value.dtype))
    total, parts = _sum_blocks(total, run, order, parts, interpret)
    while run.size > BLOCK:
        heads, before = run[BLOCK::BLOCK], run[BLOCK - 1 : -1 : BLOCK]
        run = jnp.pad(jnp.where(heads == before, heads, none), (1, 0), constant_values=none)
        total, parts = _sum_blocks(total, run, None, parts, interpret)
    return total.astype(values.dtype).reshape(value.shape)[:slots]


def _sum_blocks(
    total: jax.Array, run: jax.Array, order: jax.Array | None, parts: jax.Array, interpret: bool
) -> list[jax.Array]:
    """Add each run's first piece to ``total[run]``, and return each block's carry with it.

    Only the first level has an ``order``, and it finds ``total`` zero.
    """
    none, width = total.shape
    tiling = Tiling.of(run.size, width, BLOCK * _COLUMNS, rows=BLOCK)

    def kernel(program: Program, inputs: tuple[Ref, ...], total: Ref, carry: Ref) -> None:
        runs, order, parts = inputs
        places, columns = tiling.row_numbers(program.number), tiling.column_numbers(program.number)
        block, inside = tiling.band(program.number), columns < width
        keys = program.load(runs, (places,), places < tiling.height, none)
        before = program.load(runs, (block * BLOCK - 1,), block > 0, none)
        slots = places if order is None else program.load(order, (places,), keys < none)
        tile = program.load(parts, (slots, columns), inside & (keys < none)).astype(total.dtype)

        def piece(key: jax.Array) -> jax.Array:
            return jnp.where(keys == key, tile, 0).sum(0)[None]

        def next_after(key: Any) -> jax.Array:
            return jnp.where((keys > key) & (keys != before), keys, none).min()

        def write(key: jax.Array) -> jax.Array:
            where = (jnp.full((1, 1), key), columns)
            old = 0 if order is not None else program.load(total, where, inside)
            program.store(total, where, old + piece(key), inside)
            return next_after(key)

        lax.while_loop(lambda key: key < none, write, next_after(-1))
        program.store(carry, (jnp.full((1, 1), block), columns), piece(before), inside)

    outputs = [total, jax.ShapeDtypeStruct((-(-run.size // BLOCK), width), total.dtype)]
    inputs = (run, order, parts)
    return launch(
        "merge_selected_rows",
        kernel,
        tiling.programs,
        inputs,
        outputs,
        interpret=interpret,
        warps=1,
    )
