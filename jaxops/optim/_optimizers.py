"""The named optimizers. Each is a dense transformation made `lazy`, so its state is optax's."""

from collections.abc import Callable
from typing import TypeAlias

import optax
from jax.typing import ArrayLike, DTypeLike

from jaxops._base.pytrees import PyTree
from jaxops.optim import _row_rules
from jaxops.optim._lazy import lazy

Optimizer: TypeAlias = optax.GradientTransformationExtraArgs


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
) -> Optimizer:
    """``optax.sgd`` for gradients that may be `SelectedRows`.

    A touched row, whose summed gradient is ``g``, moves by ``-learning_rate * g``. That is the
    dense result. With momentum, ``m = g + momentum * m`` takes the place of ``g``, and the other
    rows keep their ``m`` and do not move.

    Args:
        learning_rate: A number, or a schedule of the number of steps.
        momentum: The decay of ``m``, or None for no momentum.
        nesterov: Whether to move by ``g + momentum * m`` instead of ``m``.
        accumulator_dtype: The dtype of ``m``, by default that of the parameter.

    Returns:
        An optax transformation, with the state of ``optax.sgd``.

    Example:
        >>> opt, table = jaxops.optim.sgd(0.5), jnp.ones(3)
        >>> updates, _ = opt.update(jaxops.SelectedRows([2, 2], 3, [1.0, 3.0]), opt.init(table))
        >>> optax.apply_updates(table, updates)
        Array([ 1.,  1., -1.], dtype=float32)
    """
    return lazy(optax.sgd(learning_rate, momentum, nesterov, accumulator_dtype))


def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    eps_in_sqrt: bool = True,
) -> Optimizer:
    """``optax.adagrad`` for gradients that may be `SelectedRows`.

    For a touched row, whose summed gradient is ``g``, ``a += g**2``, and the row moves by
    ``-learning_rate * g / sqrt(a + eps)``. Other rows would not move in dense Adagrad either, so
    this is the dense result.

    Args:
        learning_rate: A number, or a schedule of the number of steps.
        initial_accumulator_value: Where ``a`` starts.
        eps: Keeps the divisor away from zero.
        eps_in_sqrt: If False, the divisor is ``sqrt(a) + eps``, as in Paddle and PyTorch.

    Returns:
        An optax transformation, with the state of ``optax.adagrad``.

    Example:
        >>> opt, table = jaxops.optim.adagrad(1.0, 9.0), jnp.ones(2)
        >>> updates, _ = opt.update(jaxops.SelectedRows([1], 2, [4.0]), opt.init(table))
        >>> print(optax.apply_updates(table, updates).round(3))
        [1.  0.2]
    """
    if eps_in_sqrt:
        return lazy(optax.adagrad(learning_rate, initial_accumulator_value, eps))
    rule = _row_rules.scale_by_rss(initial_accumulator_value, eps, eps_in_sqrt, rowwise=False)
    return _descend(rule, learning_rate)


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    eps_in_sqrt: bool = True,
) -> Optimizer:
    """`adagrad` with one accumulator for each row, which makes its state small.

    For a touched row, whose summed gradient is ``g``, ``a += mean(g**2)``, and the row moves by
    ``-learning_rate * g / sqrt(a + eps)``. Other rows stay, as they would with a dense gradient.

    Args:
        learning_rate: A number, or a schedule of the number of steps.
        initial_accumulator_value: Where ``a`` starts.
        eps: Keeps the divisor away from zero.
        eps_in_sqrt: If False, the divisor is ``sqrt(a) + eps``.

    Returns:
        An optax transformation. The state of a ``(height, width)`` leaf, sparse or dense, is a
        vector of ``height`` entries, in float32 or wider.

    Example:
        >>> opt, table = jaxops.optim.rowwise_adagrad(1.0, 0.0), jnp.ones((2, 2))
        >>> _, state = opt.update(jaxops.SelectedRows([1], 2, [[1.0, 3.0]]), opt.init(table))
        >>> state[0].sum_of_squares
        Array([0., 5.], dtype=float32)
    """
    rule = _row_rules.scale_by_rss(initial_accumulator_value, eps, eps_in_sqrt, rowwise=True)
    return _descend(rule, learning_rate)


def rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-8,
    initial_scale: ArrayLike = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Optimizer:
    """``optax.rmsprop`` on the touched rows.

    For a touched row, whose summed gradient is ``g``, ``v = decay * v + (1 - decay) * g**2``, and
    the row moves by ``-learning_rate * g / sqrt(v + eps)``. The averages of other rows do not
    decay, and those rows do not move.

    Args:
        learning_rate: A number, or a schedule of the number of steps.
        decay: The decay of the averages.
        eps: Keeps the divisor away from zero.
        initial_scale: Where ``v`` starts.
        eps_in_sqrt: If False, the divisor is ``sqrt(v) + eps``.
        centered: Whether to subtract from ``v`` the square of a like average of ``g``.
        momentum: The decay of a momentum that is applied to the step, or None for none.
        nesterov: Whether that momentum is Nesterov's.
        bias_correction: Whether to divide the averages by ``1 - decay**t`` at step ``t``.

    Returns:
        An optax transformation, with the state of ``optax.rmsprop``.

    Example:
        >>> opt, table = jaxops.optim.rmsprop(0.25, decay=0.75), jnp.ones(2)
        >>> updates, _ = opt.update(jaxops.SelectedRows([1], 2, [4.0]), opt.init(table))
        >>> print(optax.apply_updates(table, updates).round(3))
        [1.  0.5]
    """
    options = (eps_in_sqrt, centered, momentum, nesterov, bias_correction)
    return lazy(optax.rmsprop(learning_rate, decay, eps, initial_scale, *options))


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    per_row_count: bool = False,
) -> Optimizer:
    """``optax.adam`` on the touched rows, like Paddle's lazy Adam.

    For a touched row, whose summed gradient is ``g``, ``m = b1 * m + (1 - b1) * g`` and
    ``v = b2 * v + (1 - b2) * g**2``. At step ``t`` the row moves by
    ``-learning_rate * (m / (1 - b1**t)) / (sqrt(v / (1 - b2**t) + eps_root) + eps)``. The moments
    of other rows do not decay, and those rows do not move. PyTorch's ``SparseAdam`` differs in
    adding ``eps`` before it corrects ``v``.

    Args:
        learning_rate: A number, or a schedule of the number of steps.
        b1: The decay of ``m``.
        b2: The decay of ``v``.
        eps: Keeps the divisor away from zero.
        eps_root: Keeps the derivative of the root finite, for differentiating through a step.
        mu_dtype: The dtype of ``m``, by default that of the parameter.
        nesterov: Whether to use Nesterov's momentum, as NAdam does.
        per_row_count: Whether ``t`` counts only the steps that touched the row, which gives a rare
            row's first step the usual size.

    Returns:
        An optax transformation, with the state of ``optax.adam``, or with ``per_row_count`` a
        count for each row in place of the one.

    Raises:
        ValueError: From ``update``, with ``per_row_count``, if ``eps`` is too small for the dtype.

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
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: PyTree | Callable[[PyTree], PyTree] | None = None,
    *,
    nesterov: bool = False,
) -> Optimizer:
    """``optax.adamw`` on the touched rows.

    A touched row moves by the step of `adam`, and by ``-learning_rate * weight_decay * row``.
    Other rows do not decay.

    Args:
        learning_rate: A number, or a schedule of the number of steps.
        b1: As for `adam`.
        b2: As for `adam`.
        eps: As for `adam`.
        eps_root: As for `adam`.
        mu_dtype: As for `adam`.
        weight_decay: The strength of the decay, or a schedule of it.
        mask: A pytree prefix of the parameters that is True for those that decay, or a function
            from the parameters to one. By default all do.
        nesterov: As for `adam`.

    Returns:
        An optax transformation, with the state of ``optax.adamw``.

    Raises:
        ValueError: From ``update``, if it is not given the parameters.

    Example:
        >>> opt, table = jaxops.optim.adamw(0.25, weight_decay=1.0), jnp.ones(2)
        >>> updates, _ = opt.update(jaxops.SelectedRows([1], 2, [5.0]), opt.init(table), table)
        >>> print(optax.apply_updates(table, updates).round(3))
        [1.  0.5]
    """
    return lazy(
        optax.adamw(
            learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov=nesterov
        )
    )


def _descend(
    rule: optax.GradientTransformation, learning_rate: optax.ScalarOrSchedule
) -> Optimizer:
    return lazy(optax.chain(rule, optax.scale_by_learning_rate(learning_rate)))
