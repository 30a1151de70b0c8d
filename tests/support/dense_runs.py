"""One training problem, run by jaxops on the touched rows and by optax on all of them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from harness import normal

HEIGHT, WIDTH, BATCH = 200, 4, 8
WARM_COSINE = optax.warmup_cosine_decay_schedule(0.0, 0.01, 50, 600)


def start(dtype=jnp.float32):
    rng = np.random.default_rng(0)
    shapes = {"table": (HEIGHT, WIDTH), "bias": (HEIGHT,), "shift": (WIDTH,), "offset": ()}
    return {name: jnp.array(0.1 * rng.normal(size=x), dtype) for name, x in shapes.items()}


def batches(steps, seed=1):
    """Zipf ids, so that most rows miss most steps, and what each should read."""
    rng = np.random.default_rng(seed)
    ids = (rng.zipf(1.1, (steps, BATCH)) % HEIGHT).astype(np.int32)
    return ids, np.sin(ids)[..., None].astype(np.float32) + normal(rng, steps, BATCH, WIDTH)


def loss(params, ids, y):
    found = params["table"][ids] + params["bias"][ids][:, None] + params["shift"][None]
    return jnp.mean((found + params["offset"] - y) ** 2)


def plain_step(loss_fn, opt, value_and_grad=jax.value_and_grad):
    def step(params, state, *batch):
        value, grads = value_and_grad(loss_fn)(params, *batch)
        updates, state = opt.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def run(step, params, state, data):
    """The parameters and the state after a step on each batch, and the losses."""

    def advance(carry, batch):
        *carry, value = step(*carry, *batch)
        return carry, value

    (params, state), values = jax.lax.scan(advance, [params, state], data)
    return params, state, values


def dense_run(opt, data, loss_fn=loss, params=None):
    params = start() if params is None else params
    return run(plain_step(loss_fn, opt), params, opt.init(params), data)


def sparse_run(opt, data, loss_fn=loss, params=None):
    params = start() if params is None else params
    return run(jaxops.make_step(loss_fn, opt), params, opt.init(params), data)


def distance(found, expected, origin=None):
    """How far apart two sets of parameters are, over how far the second moved: the worst leaf's."""
    origin = start() if origin is None else origin
    leaves = [map(np.float64, jax.tree.leaves(tree)) for tree in (found, expected, origin)]
    return np.max([np.linalg.norm(a - b) / np.linalg.norm(b - c) for a, b, c in zip(*leaves)])
