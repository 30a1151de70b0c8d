"""The reference training step: 16,384 Zipf ids into 1,000,000 x 64, under a squared error.

The gradient of that loss needs the looked-up rows, so no contender can skip the lookup.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from benchmarks.measure import Stepper, zipf_ids
from benchmarks.sizes import sized

HEIGHT, WIDTH, COUNT, BATCHES = sized((1_000_000, 64, 16_384, 32), tiny=(2000, 64, 512, 4))
# SGD's rate keeps the most frequent row stable, since the loss is a sum.
RATES, EPS = {"sgd": 2e-5, "adagrad": 0.01, "adam": 0.01}, 1e-8


class Workload(NamedTuple):
    """A table, batches of ids, and what each id, or each bag if there are offsets, should read."""

    table: np.ndarray
    batches: np.ndarray
    y: np.ndarray
    offsets: np.ndarray | None = None


def random_table(rng, height, width, dtype=np.float32):
    block = (0.1 * rng.standard_normal((1009, width), np.float32)).astype(dtype)
    return np.resize(block, (height, width))


def height_for(width):
    """A million rows, or fewer if that would make a table larger than the reference one."""
    return min(HEIGHT, HEIGHT * WIDTH // width)


def workload(height=HEIGHT, width=WIDTH, count=COUNT, ids="zipf", dtype=np.float32):
    rng = np.random.default_rng(0)
    batches = {
        "zipf": lambda: zipf_ids(rng, height, (BATCHES, count)),
        "uniform": lambda: rng.integers(0, height, (BATCHES, count), np.int32),
        "equal": lambda: np.repeat(rng.integers(0, height, (BATCHES, 1), np.int32), count, 1),
    }[ids]()
    y = rng.standard_normal((count, width), np.float32).astype(dtype)
    return Workload(random_table(rng, height, width, dtype), batches, y)


def optimizer(name, module=jaxops.optim):
    """With PyTorch's settings, which are also those given to the other peers."""
    if name == "adagrad":
        return module.adagrad(RATES[name], 0.0, EPS**2)
    return getattr(module, name)(RATES[name])


def squared_error(found, y):
    return ((found - y) ** 2).sum()


def lookup_loss(table, ids, y, offsets=None):
    if offsets is None:
        return squared_error(jaxops.embedding(ids, table), y)
    return squared_error(jaxops.embedding_bag(ids, table, offsets), y)


def training_step(opt, loss=lookup_loss, value_and_grad=jaxops.value_and_grad):
    def step(carry, *batch):
        params, state, _ = carry
        value, grads = value_and_grad(loss)(params, *batch)
        updates, state = opt.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value.astype(jnp.float32)

    return step


def trainer(opt, data, *options, backend="auto"):
    """A `Stepper` whose state is the parameters, the optimizer's state and the loss."""
    params, y, offsets = jax.tree.map(jnp.array, (data.table, data.y, data.offsets))
    carry = (params, opt.init(params), jnp.zeros((), jnp.float32))
    rest = (y,) if offsets is None else (y, offsets)
    with jaxops.backend(backend):
        return Stepper(training_step(opt, *options), carry, [(ids, *rest) for ids in data.batches])


def dense_trainer(name, data):
    def loss(table, ids, y):
        return squared_error(table[ids], y)

    return trainer(optimizer(name, optax), data, loss, jax.value_and_grad)
