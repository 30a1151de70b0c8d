"""Summing the values of duplicate rows."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.rows import masked, per_row, scatter_add, take
from jaxops._base.summation import Summation
from jaxops._base.target import Target


def merge_selected_rows(
    values: jax.Array, summation: Summation, *, slots: int, target: Target
) -> jax.Array:
    shape = (slots, *values.shape[1:])
    if slots == 0:
        return jnp.zeros(shape, values.dtype)
    terms = summation.terms(target.on_every_device(values)).expand()
    terms = terms.astype(accumulator_dtype(values.dtype))
    if target.cpu or target.symbolic:
        total = scatter_add(jnp.zeros_like(terms, shape=shape), summation.run_of_each_slot(), terms)
    else:
        total = _sum_runs_in_order(summation.run, take(terms, summation.order))[:slots]
    return total.astype(values.dtype)


def _sum_runs_in_order(run: jax.Array, value: jax.Array) -> jax.Array:
    """A segmented scan, for platforms whose scatter-add is atomic and so in no fixed order."""

    def combine(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        same = per_row(left[0] == right[0], value.ndim)
        return right[0], jnp.where(same, left[1] + right[1], right[1])

    _, sums = lax.associative_scan(combine, (run, value))
    numbers = lax.iota(jnp.int32, value.shape[0])
    last = jnp.full_like(numbers, -1).at[run].max(numbers, mode="drop")
    return masked(last >= 0, take(sums, last))
