"""Lazy Adam in plain JAX, in three forms. The benchmarks race whichever is fastest."""

import jax
import jax.numpy as jnp

from benchmarks.measure import Stepper
from benchmarks.workload import EPS, RATES, squared_error


def by_unique(ids, height, scratch):
    """The distinct rows, padded with the height, and which of them each id is."""
    return *jnp.unique(ids, return_inverse=True, size=ids.size, fill_value=height), scratch


def by_packed_sort(ids, height, scratch):
    """One sort of 64-bit keys, which XLA does faster than keys with a payload."""
    with jax.enable_x64(True):
        keys = jax.lax.sort(ids.astype("int64") << 32 | jnp.arange(ids.size), is_stable=False)
        ordered, order = (keys >> 32).astype("int32"), keys.astype("int32")
    run = jnp.cumsum(jnp.diff(ordered, prepend=-1) != 0) - 1
    rows = jnp.full_like(ids, height).at[run].set(ordered)
    return rows, jnp.zeros_like(ids).at[order].set(run), scratch


def by_claiming(ids, height, scratch):
    """No sort: the slots write their numbers to a vector of the table's height, and one wins."""
    slots = jnp.arange(ids.size)
    scratch = scratch.at[ids].set(slots)
    winner = scratch[ids]
    return jnp.where(winner == slots, ids, height), winner, scratch


FORMS = [by_unique, by_packed_sort, by_claiming]


def adam(find_rows, data):
    def step(carry, ids, y):
        table, mu, nu, scratch, count, _ = carry
        loss, g = jax.value_and_grad(squared_error)(table[ids], y)
        rows, slot, scratch = find_rows(ids, len(table), scratch)
        g, count = jax.ops.segment_sum(g, slot, ids.size), count + 1
        mu = mu.at[rows].set(0.9 * mu[rows] + 0.1 * g)
        nu = nu.at[rows].set(0.999 * nu[rows] + 0.001 * g * g)
        # Reading the new moments back, and waiting for the loss, keep XLA from copying a table.
        move = mu[rows] / (1 - 0.9**count) / (jnp.sqrt(nu[rows] / (1 - 0.999**count)) + EPS)
        return table.at[rows].add(0 * loss - RATES["adam"] * move), mu, nu, scratch, count, loss

    table = jnp.array(data.table)
    moments = [jnp.zeros_like(table) for _ in range(2)]
    carry = (table, *moments, jnp.zeros(len(table), int), jnp.zeros(()), jnp.zeros(()))
    y = jnp.array(data.y)
    stepper = Stepper(step, carry, [(ids, y) for ids in data.batches])
    for_the_batch = 8 * y.nbytes
    assert stepper.temp_bytes < table.nbytes / 2 + for_the_batch, (
        f"{find_rows.__name__} copies a table"
    )
    return stepper
