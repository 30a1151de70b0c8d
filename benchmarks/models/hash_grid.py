"""Instant NGP's multiresolution hash grid, whose levels are one stacked array, and a small MLP."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models import BATCHES, Problem
from benchmarks.sizes import sized

LEVELS, ROWS, FEATURES, POINTS, HIDDEN = 12, sized(2**19, tiny=2**13), 2, 512, 64
RESOLUTIONS = np.floor(np.geomspace(16, 1024, LEVELS)).astype(np.float32)
CORNERS = np.array(list(itertools.product((0, 1), repeat=3)), np.uint32)
PRIMES = np.array([1, 2654435761, 805459861], np.uint32)


def encode_level(table, resolution, points):
    position = points[:, None] * resolution
    cell = jnp.floor(position)
    x, y, z = jnp.unstack((cell.astype(jnp.uint32) + CORNERS) * PRIMES, axis=-1)
    weights = jnp.where(CORNERS, position - cell, 1 - (position - cell)).prod(-1)
    return (table[(x ^ y ^ z) % len(table)] * weights[..., None]).sum(1)


class HashGrid(nn.Module):
    rows: int

    @nn.compact
    def __call__(self, points):
        grid = self.param("grid", nn.initializers.uniform(1e-4), (LEVELS, self.rows, FEATURES))
        x = jax.vmap(encode_level, (0, 0, None), 1)(grid, RESOLUTIONS, points).reshape(POINTS, -1)
        for _ in range(2):
            x = nn.relu(nn.Dense(HIDDEN)(x))
        return nn.Dense(3)(x)


def batches():
    points = np.random.default_rng(0).random((BATCHES, POINTS, 3), np.float32)
    return [(x, np.sin(9 * x)) for x in points]


def problem(most_rows=None):
    model, data = HashGrid(most_rows or ROWS), batches()

    def loss(params, batch, key):
        return jnp.mean((model.apply(params, batch[0]) - batch[1]) ** 2)

    def optimizer(module, **options):
        return module.adam(1e-2, b2=0.99, eps=1e-15, **options)

    return Problem(lambda key: model.init(key, data[0][0]), loss, data, optimizer)
