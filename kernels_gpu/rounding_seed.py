"""The seed for stochastic rounding, which one program samples and sums."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.rounding import checksum_terms, sample_count
from jaxops._base.row_program import Arrays
from jaxops._base.rows import is_live
from jaxops.kernels_gpu.runtime.launch import launch
from jaxops.kernels_gpu.runtime.program import FLOATS, INTEGERS, Program, Ref, Route
from jaxops.kernels_gpu.runtime.tiles import as_matrix, count_refusal, power_of_two

DTYPES = FLOATS | INTEGERS | {"bool"}

_BLOCK, _WARPS = 4096, 16

# From the numbers of some samples to the row of each.
_Sampler = Callable[[jax.Array], jax.Array]


def refusal(rows: jax.Array, values: jax.Array, arrays: Arrays, **params: object) -> str | None:
    return count_refusal(max(rows.size, len(values)))


def rounding_seed(
    rows: jax.Array, values: jax.Array, arrays: Arrays, *, height: int, merged: bool, route: Route
) -> jax.Array:
    size, slots = sample_count(values), rows.size

    def kernel(program: Program, inputs: tuple[Ref, Ref, list[Ref]], seed: Ref) -> None:
        rows, values, arrays = inputs

        def row_of(slot: jax.Array, other: int = 0) -> jax.Array:
            return program.load(rows, (slot, jnp.int32(0)), is_live(slot, slots), other)

        def evenly(count: jax.Array | int) -> _Sampler:
            spacing = lax.div(jnp.int32(count + size - 1), jnp.int32(size))
            return lambda sample: sample * spacing

        def mix(matrix: Ref, sampler: _Sampler, samples: int, total: jax.Array) -> jax.Array:
            length, width = matrix.shape

            def terms(position: jax.Array) -> jax.Array:
                row = sampler(lax.div(position, jnp.int32(width)))
                column = lax.rem(position, jnp.int32(width))
                x = program.load(matrix, (row, column), is_live(row, length))
                return checksum_terms(x, position, total)

            return _sum(terms, samples * width)

        def count_live() -> jax.Array:
            return _sum(lambda slot: is_live(row_of(slot, -1), height).astype(jnp.int32), slots)

        some_slot = evenly(count_live() if merged else slots)
        total = mix(rows, some_slot, size, jnp.int32(0))
        total = mix(values, evenly(values.shape[0]), size, total)
        for matrix, is_scalar in zip(arrays, scalars):
            if is_scalar:
                total = mix(matrix, jnp.zeros_like, 1, total)
            else:
                total = mix(matrix, lambda sample: row_of(some_slot(sample)), size, total)
        program.store(seed, (jnp.int32(0),), total, True)

    scalars = [x.ndim == 0 for x in arrays]
    inputs = jax.tree.map(lambda x: as_matrix(jnp.atleast_1d(x)), (rows, values, list(arrays)))
    out = jax.ShapeDtypeStruct((1,), jnp.int32)
    (seed,) = launch("rounding_seed", kernel, 1, inputs, [out], route=route, warps=_WARPS)
    return seed.reshape(())


def _sum(terms: Callable[[jax.Array], jax.Array], count: int) -> jax.Array:
    """The int32 sum of ``terms(positions)`` over the positions below ``count``."""
    block = min(power_of_two(count), _BLOCK)

    def add(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first, totals = state
        positions = first + lax.iota(jnp.int32, block)
        return first + block, totals + jnp.where(positions < count, terms(positions), 0)

    start = jnp.int32(0), jnp.zeros(block, jnp.int32)
    return lax.while_loop(lambda state: state[0] < count, add, start)[1].sum(dtype=jnp.int32)
