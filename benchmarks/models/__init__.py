"""Whole models, each written as its own community writes it, with nothing of jaxops in it."""

from collections.abc import Callable
from typing import NamedTuple

import optax

from benchmarks.sizes import sized

# The floor of a model is the same model with tables of so many rows.
FLOOR_ROWS = 256
# Enough that no model learns them by heart, after which its gradients would be subnormal and slow.
BATCHES = sized(512, tiny=8)


class Problem(NamedTuple):
    """A model with its data.

    Attributes:
        init: From a key to the parameters.
        loss: From the parameters, a batch and a key to the loss.
        batches: NumPy batches, which training goes round.
        optimizer: From ``optax`` or ``jaxops.optim``, and options for its Adam, to the optimizer.
    """

    init: Callable
    loss: Callable
    batches: list
    optimizer: Callable


def clipped_adamw(module, **options):
    schedule = optax.warmup_cosine_decay_schedule(1e-4, 1e-3, 100, 10_000)
    adamw = module.adamw(schedule, weight_decay=0.01, **options)
    return optax.chain(module.clip_by_global_norm(1.0), adamw)
