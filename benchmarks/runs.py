"""Timing one whole training run, from the optimizer's ``init`` to the last ``catch_up``."""

import itertools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops

OPTAX, LAZY, CAUGHT_UP = "dense optax", "jaxops, lazy", "jaxops, caught up"


def optax_step(loss, opt):
    def step(params, state, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = opt.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return jax.jit(step, donate_argnums=(0, 1))


class Run:
    """Each call takes a step and waits for it. Making the parameters and the data is not timed."""

    def __init__(self, problem, contender):
        self.params = jax.jit(problem.init)(jax.random.key(0))
        keys = map(jnp.array, jax.random.split(jax.random.key(1), len(problem.batches)))
        self.batches = itertools.cycle(
            jax.block_until_ready(jax.device_put([*zip(problem.batches, keys)]))
        )
        self.catches_up = contender == CAUGHT_UP
        jax.block_until_ready(self.params)
        self.began = time.perf_counter()
        if contender == OPTAX:
            opt = problem.optimizer(optax)
            self.step = optax_step(problem.loss, opt)
        else:
            opt = problem.optimizer(jaxops.optim, catch_up=self.catches_up)
            self.step = jaxops.make_step(problem.loss, opt)
        self.state = opt.init(self.params)

    def __call__(self):
        self.params, self.state, loss = self.step(self.params, self.state, *next(self.batches))
        jax.block_until_ready(self.params)
        return loss

    def finish(self):
        if self.catches_up:
            catch_up = jax.jit(jaxops.optim.catch_up, donate_argnums=(0, 1))
            self.params, self.state = jax.block_until_ready(catch_up(self.params, self.state))


def timed(run, steps):
    """The start and the whole run in seconds, the median step in ms, and the last loss."""
    ends = []
    for _ in range(steps):
        loss = run()
        ends.append(time.perf_counter())
    run.finish()
    end = time.perf_counter()
    start = ends[0] - run.began + end - ends[-1]
    step = 1000 * statistics.median(np.diff(ends))
    return {"start": start, "step": step, "whole": end - run.began, "loss": float(loss)}
