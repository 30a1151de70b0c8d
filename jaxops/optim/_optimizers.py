"""The named optimizers. Each is a dense transformation made `lazy`, so its state is optax's."""

from typing import Any, TypeAlias

import jax
import optax

from jaxops.optim import _row_rules
from jaxops.optim._lazy import lazy

Optimizer: TypeAlias = optax.GradientTransformationExtraArgs
Rate: TypeAlias = optax.ScalarOrSchedule
Scalar = jax.typing.ArrayLike


def sgd(
    learning_rate: Rate,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> Optimizer:
    """``optax.sgd`` for gradients that may be `SelectedRows`.

    With momentum, only touched rows move. Without it the result is the dense one.

    Example:
        >>> opt, table = jaxops.optim.sgd(0.5), jnp.ones(3)
        >>> updates, _ = opt.update(jaxops.SelectedRows([2, 2], 3, [1.0, 3.0]), opt.init(table))
        >>> optax.apply_updates(table, updates)
        Array([ 1.,  1., -1.], dtype=float32)
    """
    return lazy(optax.sgd(learning_rate, momentum, nesterov, accumulator_dtype))


def adagrad(
    learning_rate: Rate,
    initial_accumulator_value: Scalar = 0.1,
    eps: Scalar = 1e-7,
    *,
    eps_in_sqrt: bool = True,
) -> Optimizer:
    """``optax.adagrad`` for gradients that may be `SelectedRows`.

    ``a += g**2``, then the row moves by ``-learning_rate * g / sqrt(a + eps)``. With
    ``eps_in_sqrt=False`` the divisor is ``sqrt(a) + eps``, as in Paddle and PyTorch. An untouched
    row would not move in dense Adagrad either, so the result is the dense one.
    """
    if eps_in_sqrt:
        return lazy(optax.adagrad(learning_rate, initial_accumulator_value, eps))
    rule = _row_rules.scale_by_rss(initial_accumulator_value, eps, eps_in_sqrt, rowwise=False)
    return _descend(rule, learning_rate)


def rowwise_adagrad(
    learning_rate: Rate,
    initial_accumulator_value: Scalar = 0.1,
    eps: Scalar = 1e-7,
    *,
    eps_in_sqrt: bool = True,
) -> Optimizer:
    """`adagrad` with one accumulator for each row, of the row's mean squared gradient.

    The state of a ``(height, width)`` leaf, sparse or dense, is a vector of ``height`` entries.
    """
    rule = _row_rules.scale_by_rss(initial_accumulator_value, eps, eps_in_sqrt, rowwise=True)
    return _descend(rule, learning_rate)


def rmsprop(
    learning_rate: Rate,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Optimizer:
    """``optax.rmsprop`` on the touched rows. The averages of other rows do not decay."""
    options = (eps_in_sqrt, centered, momentum, nesterov, bias_correction)
    return lazy(optax.rmsprop(learning_rate, decay, eps, initial_scale, *options))


def adam(
    learning_rate: Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    per_row_count: bool = False,
) -> Optimizer:
    """``optax.adam`` on the touched rows, like Paddle's lazy Adam and PyTorch's ``SparseAdam``.

    The moments of other rows do not decay, and those rows do not move. The bias is corrected by
    the number of steps, or with ``per_row_count`` by the number of steps that touched the row,
    which gives a rare row's first step the usual size.

    Example:
        >>> opt, table = jaxops.optim.adam(0.1), jnp.ones(3)
        >>> updates, _ = opt.update(jaxops.SelectedRows([0], 3, [5.0]), opt.init(table))
        >>> optax.apply_updates(table, updates).round(3)
        Array([0.9..., 1. , 1. ], dtype=float32)
    """
    if not per_row_count:
        return lazy(optax.adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov))
    rule = _row_rules.scale_by_adam_per_row(b1, b2, eps, eps_root, mu_dtype, nesterov)
    return _descend(rule, learning_rate)


def adamw(
    learning_rate: Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: Any = None,
    weight_decay: Any = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
) -> Optimizer:
    """``optax.adamw`` on the touched rows. Only they decay. ``update`` needs the parameters."""
    return lazy(
        optax.adamw(
            learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov=nesterov
        )
    )


def _descend(rule: optax.GradientTransformation, learning_rate: Rate) -> Optimizer:
    return lazy(optax.chain(rule, optax.scale_by_learning_rate(learning_rate)))
