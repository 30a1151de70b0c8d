"""The reference step through each entry point, called as its users call it.

All have the same loss, so they differ by the entry point and its framework's ``jit`` alone. Each
gives a function that takes one step and a reader of its table, or None if it cannot run here.
"""

import functools
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import jaxops
from benchmarks.workload import lookup_loss

try:
    from flax import nnx
except ImportError:  # It uses JAX's internals, so it can lag a release.
    nnx = None


def batches(data):
    y = jnp.array(data.y)
    return itertools.cycle([(jnp.array(ids), y) for ids in data.batches])


def looped(step, params, state, data):
    """For a ``step(params, state, *batch)`` that returns the first two and the loss."""
    upcoming = batches(data)

    def call():
        nonlocal params, state
        params, state, _ = jax.block_until_ready(step(params, state, *next(upcoming)))

    return call, lambda: jax.tree.leaves(params)[0]


def plain(opt, data):
    @jax.jit(donate_argnums=(0, 1))
    def step(table, state, *batch):
        loss, grads = jaxops.value_and_grad(lookup_loss)(table, *batch)
        updates, state = opt.update(grads, state, table)
        return optax.apply_updates(table, updates), state, loss

    table = jnp.array(data.table)
    return looped(step, table, opt.init(table), data)


def made(opt, data):
    table = jnp.array(data.table)
    return looped(jaxops.make_step(lookup_loss, opt), table, opt.init(table), data)


def equinox(opt, data):
    gradient = jaxops.eqx.filter_value_and_grad(lambda m, *batch: lookup_loss(m.weight, *batch))

    @eqx.filter_jit(donate="all-except-first")
    def step(batch, model, state):
        loss, grads = gradient(model, *batch)
        updates, state = opt.update(grads, state, model)
        return jaxops.apply_updates(model, updates), state, loss

    model = eqx.nn.Embedding(weight=jnp.array(data.table))
    return looped(lambda m, s, *batch: step(batch, m, s), model, opt.init(model), data)


def flax(opt, data, *, jitted_by_flax):
    """``nnx.jit`` walks its objects in Python at every call. ``jax.jit`` of a state does not."""
    if nnx is None:
        return None
    gradient = jaxops.nnx.value_and_grad(lambda m, *batch: lookup_loss(m.table[...], *batch))
    model = nnx.Dict(table=nnx.Param(jnp.array(data.table)))
    optimizer = nnx.Optimizer(model, opt, wrt=nnx.Param)

    def step(model, optimizer, *batch):
        loss, grads = gradient(model, *batch)
        optimizer.update(model, grads)
        return loss

    if jitted_by_flax:
        jitted, upcoming = nnx.jit(step, donate_argnums=(0, 1)), batches(data)

        def call():
            jitted(model, optimizer, *next(upcoming))
            model.table.get_value().block_until_ready()

        return call, model.table.get_value

    graphs, states = zip(nnx.split(model), nnx.split(optimizer))

    @jax.jit(donate_argnums=(0, 1))
    def pure_step(params, state, *batch):
        objects = list(map(nnx.merge, graphs, (params, state)))
        loss = step(*objects, *batch)
        return *map(nnx.state, objects), loss

    return looped(pure_step, *states, data)


STEPS = {
    "plain": plain,
    "make_step": made,
    "jaxops.eqx under filter_jit": equinox,
    "jaxops.nnx under nnx.jit": functools.partial(flax, jitted_by_flax=True),
    "jaxops.nnx under jax.jit": functools.partial(flax, jitted_by_flax=False),
}
