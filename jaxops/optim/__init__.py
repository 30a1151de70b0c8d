"""optax transformations for gradients whose leaves may be `SelectedRows`."""

from jaxops.optim._accumulate import accumulate
from jaxops.optim._lazy import lazy
from jaxops.optim._optimizers import adagrad, adam, adamw, rmsprop, rowwise_adagrad, sgd
from jaxops.optim._transforms import clip_by_global_norm, densify, global_norm, stochastic_round

__all__ = [
    "accumulate",
    "adagrad",
    "adam",
    "adamw",
    "clip_by_global_norm",
    "densify",
    "global_norm",
    "lazy",
    "rmsprop",
    "rowwise_adagrad",
    "sgd",
    "stochastic_round",
]
