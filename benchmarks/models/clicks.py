"""DCN-v2, a click model: 26 tables of three widths, bags, a cross network and an MLP."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.measure import zipf_ids
from benchmarks.models import BATCHES, Problem, clipped_adamw
from benchmarks.sizes import sized

HEIGHTS = [int(x) for x in np.geomspace(10, *sized((1_000_000, 26), tiny=(20_000, 6)))]
WIDTHS = [8 if x < 1000 else 16 if x < 100_000 else 32 for x in HEIGHTS]
# Every sixth feature is a bag of ids, padded with zeros.
BAG_SIZES = [8 if i % 6 == 5 else 1 for i in range(len(HEIGHTS))]
NUMBERS, CROSS_LAYERS, RANK, HIDDEN, BATCH = 13, 3, 64, (256, 128), 256


class Clicks(nn.Module):
    heights: tuple

    @nn.compact
    def __call__(self, numbers, features):
        parts = [numbers]
        for height, width, ids in zip(self.heights, WIDTHS, features):
            rows = nn.Embed(height, width)(ids)
            parts.append(rows if ids.ndim == 1 else (rows * (ids > 0)[..., None]).sum(1))
        x = first = jnp.concatenate(parts, -1)
        for _ in range(CROSS_LAYERS):
            x += first * nn.Dense(x.shape[-1])(nn.Dense(RANK, use_bias=False)(x))
        for size in HIDDEN:
            x = nn.Dropout(0.1, deterministic=False)(nn.relu(nn.Dense(size)(x)))
        return nn.Dense(1)(x)[:, 0]


def batches(heights):
    rng = np.random.default_rng(0)
    shapes = [(BATCHES, BATCH) if size == 1 else (BATCHES, BATCH, size) for size in BAG_SIZES]
    features = [zipf_ids(rng, height, shape) for height, shape in zip(heights, shapes)]
    numbers = rng.standard_normal((BATCHES, BATCH, NUMBERS), np.float32)
    labels = np.float32(numbers[..., 0] + rng.logistic(size=(BATCHES, BATCH)) > 1)
    return [(x, [ids[i] for ids in features], labels[i]) for i, x in enumerate(numbers)]


def problem(most_rows=None):
    model = Clicks(tuple(min(x, most_rows or x) for x in HEIGHTS))
    data = batches(model.heights)

    def loss(params, batch, key):
        logits = model.apply(params, *batch[:2], rngs=key)
        return optax.sigmoid_binary_cross_entropy(logits, batch[2]).mean()

    return Problem(lambda key: model.init(key, *data[0][:2]), loss, data, clipped_adamw)
