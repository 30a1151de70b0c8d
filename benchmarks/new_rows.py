"""What `reset_rows` adds to the reference step, and what `grow` costs."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import measure
from benchmarks.workload import BATCHES, COUNT, HEIGHT, RATES, WIDTH, lookup_loss, workload


def stepper(opt, data, taken=None):
    """The step, after a reset of so many rows among as many slots as the batch has ids."""
    train, height = jaxops.make_step(lookup_loss, opt), len(data.table)

    def step(carry, fresh, ids, y):
        if taken is not None:
            new = jaxops.SelectedRows(fresh, height, y)
            carry = jaxops.optim.reset_rows(opt, *carry, new)
        return train(*carry, ids, y)[:2]

    rng, fresh = np.random.default_rng(0), np.full((BATCHES, COUNT), -1, np.int32)
    for rows, ids in zip(fresh, data.batches):
        rows[: taken or 0] = rng.permutation(np.unique(ids))[: taken or 0]
    table, y = jnp.array(data.table), jnp.array(data.y)
    batches = [(rows, ids, y) for rows, ids in zip(fresh, data.batches)]
    return measure.Stepper(step, (table, opt.init(table)), batches)


def seconds_to_grow(opt):
    table = jnp.ones((HEIGHT, WIDTH))
    state = jax.block_until_ready(opt.init(table))
    start = time.perf_counter()
    jax.block_until_ready(jaxops.optim.grow(opt, table, state, table[: HEIGHT // 10]))
    return time.perf_counter() - start


def main():
    data, rows = workload(), []
    for name, catch_up in {"Lazy Adam": False, "Caught-up Adam": True}.items():
        opt = jaxops.optim.adam(RATES["adam"], catch_up=catch_up)
        times = measure.race({taken: stepper(opt, data, taken) for taken in (None, 0, 500, 8000)})
        rows.append([name, *times.values(), seconds_to_grow(opt)])
    header = ["", "Step (ms)", "With a reset of no rows", "500", "8,000", "Growing by a tenth (s)"]
    measure.table("New rows", header, rows)
