"""SASRec: a causal transformer over a user's items, scored against the same item table."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.measure import zipf_ids
from benchmarks.models import BATCHES, Problem, clipped_adamw
from benchmarks.sizes import sized

ITEMS = sized(300_000, tiny=3000)
WIDTH, LENGTH, BLOCKS, HEADS, BATCH, NEGATIVES = 64, 32, 2, 2, 16, 256


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x), mask=mask)
        y = nn.Dense(WIDTH)(nn.relu(nn.Dense(WIDTH)(nn.LayerNorm()(x))))
        return x + nn.Dropout(0.1, deterministic=False)(y)


class SASRec(nn.Module):
    items: int

    @nn.compact
    def __call__(self, history, targets, negatives):
        embed = nn.Embed(self.items, WIDTH)
        x = embed(history) * WIDTH**0.5 + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        for _ in range(BLOCKS):
            x = Block()(x, nn.make_causal_mask(history))
        x = nn.LayerNorm()(x)
        positive = (x * embed(targets)).sum(-1, keepdims=True)
        logits = jnp.concatenate([positive, x @ embed(negatives).T], -1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, 0 * targets).mean()


def batches(items):
    rng = np.random.default_rng(0)
    sequences = zipf_ids(rng, items, (BATCHES, BATCH, LENGTH + 1))
    return [(x[:, :-1], x[:, 1:], rng.integers(0, items, NEGATIVES, np.int32)) for x in sequences]


def problem(most_rows=None):
    model = SASRec(most_rows or ITEMS)
    data = batches(model.items)

    def loss(params, batch, key):
        return model.apply(params, *batch, rngs=key)

    return Problem(lambda key: model.init(key, *data[0]), loss, data, clipped_adamw)
