"""optax transformations for gradients whose leaves may be `SelectedRows`.

A row of a table is *touched* in a step if the sparse gradient has an entry for it. By default these
optimizers are *lazy*: they update the parameters and the state of only the touched rows.
"""

from jaxops.optim import states as states
from jaxops.optim._accumulate import accumulate
from jaxops.optim._adagrad import adagrad, ftrl, rowwise_adagrad
from jaxops.optim._catch_up.states import catch_up, from_dense_state, to_dense_state
from jaxops.optim._clipping import clip_by_global_norm, global_norm
from jaxops.optim._densify import densify
from jaxops.optim._grow import grow
from jaxops.optim._lazy.transformation import lazy
from jaxops.optim._optimizers import adam, adamw, rmsprop, sgd
from jaxops.optim._owners import trained_vocabularies, with_owners
from jaxops.optim._paddle.resume import from_paddle
from jaxops.optim._param_ema import averaged, param_ema
from jaxops.optim._reset_rows import reset_rows
from jaxops.optim._stochastic_round import stochastic_round
from jaxops.optim._upgrade import upgrade_state

__all__ = [
    "accumulate",
    "adagrad",
    "adam",
    "adamw",
    "averaged",
    "catch_up",
    "clip_by_global_norm",
    "densify",
    "from_dense_state",
    "from_paddle",
    "ftrl",
    "global_norm",
    "grow",
    "lazy",
    "param_ema",
    "reset_rows",
    "rmsprop",
    "rowwise_adagrad",
    "sgd",
    "stochastic_round",
    "to_dense_state",
    "trained_vocabularies",
    "upgrade_state",
    "with_owners",
]
