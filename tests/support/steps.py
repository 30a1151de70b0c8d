"""Training steps as users write them, and optimizers and gradients to run them with."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from harness import normal
from jaxops import SelectedRows, optim

OPTIMIZERS = {
    "sgd": optim.sgd(0.1),
    "adagrad": optim.adagrad(0.1),
    "rowwise_adagrad": optim.rowwise_adagrad(0.1),
    "adam": optim.adam(0.1),
    "adam per row": optim.adam(0.1, per_row_count=True),
    "clipped adamw": optax.chain(optim.clip_by_global_norm(1.0), optim.adamw(0.1)),
}


def step_of(opt, loss):
    def step(params, state, *batch):
        value, grads = jaxops.value_and_grad(loss)(params, *batch)
        updates, state = opt.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def regression(params, ids):
    return jnp.mean((params["table"][ids] @ params["w"] - 1) ** 2)


def run(opt, params, gradients):
    @jax.jit
    def step(params, state, g):
        updates, state = opt.update(g, state, params)
        return optax.apply_updates(params, updates), state

    state = opt.init(params)
    for g in gradients:
        params, state = step(params, state, g)
    return params, state


def problem(steps=4, rows=(3, 0, 1, 3, -1, 2, 4), width=3):
    """Parameters, and gradients that touch the given rows of both tables."""
    rng, count = np.random.default_rng(0), len(rows)
    params = {"table": normal(rng, 4, width), "vector": normal(rng, 4), "dense": normal(rng, 2, 2)}
    return params, [
        {
            "table": SelectedRows(rows, 4, normal(rng, count, width)),
            "vector": SelectedRows(rows, 4, normal(rng, count)),
            "dense": normal(rng, 2, 2),
        }
        for _ in range(steps)
    ]
