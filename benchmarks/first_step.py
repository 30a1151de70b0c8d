"""The time to the end of the first Adam step in a fresh process, and then with another rate."""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from benchmarks import measure
from benchmarks.measure import target
from benchmarks.sizes import sized

COUNT, REPEATS = 4096, sized(2, tiny=1)
# The shape of each table, and whether its rows catch up.
MODELS = {
    "one table": ([(100_000, 64)], False),
    "six widths, caught up": ([(20_000, width) for width in (8, 16, 24, 48, 64, 100)], True),
    "26 tables": ([(int(height), 32) for height in np.geomspace(1e3, 1e5, 26)], False),
}
# Tiny benchmarks share a process, in which no other compiles kernels of this width.
MODELS = sized(MODELS, tiny={"one table, caught up": ([(5000, 11)], True)})


def loss(tables, ids):
    return sum(((table[own] - 1) ** 2).sum() for table, own in zip(tables, ids))


def kernels_compiled():
    bridge = sys.modules.get("jaxops.lowering.native.runtime.bridge")
    return len(bridge._targets) if bridge else 0


def first_steps(model, is_ours):
    """The seconds for the first rate and for a second, and how many kernels the second compiled."""
    shapes, catch_up = MODELS[model]
    rng, seconds, kernels = np.random.default_rng(0), [], [kernels_compiled()]
    ids = [jnp.array(measure.zipf_ids(rng, height, COUNT)) for height, _ in shapes]
    for rate in (1e-3, 3e-4):
        tables = [jnp.array(np.zeros(shape, np.float32)) for shape in shapes]
        opt = jaxops.optim.adam(rate, catch_up=catch_up) if is_ours else optax.adam(rate)
        state = jax.block_until_ready(opt.init(tables))

        def dense_step(tables, state, ids, opt=opt):
            value, grads = jax.value_and_grad(loss)(tables, ids)
            updates, state = opt.update(grads, state)
            return optax.apply_updates(tables, updates), state, value

        start = time.perf_counter()
        step = (
            jaxops.make_step(loss, opt) if is_ours else jax.jit(dense_step, donate_argnums=(0, 1))
        )
        tables, _, _ = jax.block_until_ready(step(tables, state, ids))
        seconds.append(time.perf_counter() - start)
        kernels.append(kernels_compiled())
        np.testing.assert_allclose(tables[0][ids[0]], rate, rtol=1e-4)
    assert (kernels[1] > kernels[0]) == is_ours
    return *seconds, kernels[2] - kernels[1]


def main():
    rows, goals = [], []
    for model in MODELS:
        runs = [
            [measure.in_fresh_process(first_steps, model, x) for x in (1, 0)]
            for _ in range(REPEATS)
        ]
        ours, dense = np.min(runs, 0).tolist()
        rows.append([model, ours[0], dense[0], ours[1], dense[1]])
        goals += [
            target(f"{model}, time over optax", ours[0] / dense[0], at_most=4),
            target(f"{model}, another rate, time over optax", ours[1] / dense[1], at_most=2.5),
            target(f"{model}, another rate, kernels compiled", ours[2], at_most=0),
        ]
    header = ["", "jaxops", "dense optax", "jaxops, another rate", "optax, another rate"]
    measure.table("First step (s)", header, rows)
    measure.targets(goals)
