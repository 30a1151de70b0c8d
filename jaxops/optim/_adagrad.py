"""The optimizers that sum the squares of the gradients, and leave an untouched row as it is."""

import optax
from jax.typing import ArrayLike

from jaxops.optim import _row_rules
from jaxops.optim._lazy.precision import check_hyperparameters
from jaxops.optim._lazy.transformation import Optimizer, lazy


def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    eps_in_sqrt: bool = True,
) -> Optimizer:
    """``optax.adagrad`` for gradients that may be `SelectedRows`.

    For a row that the gradient touches, with summed gradient ``g``, ``a += g**2``, and the row
    moves by ``-learning_rate * g / sqrt(a + eps)``. Dense Adagrad would not move the other rows
    either, so the two give the same result.

    Args:
        learning_rate: A number, or a schedule of the number of steps.
        initial_accumulator_value: The initial value of ``a``.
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
    check_hyperparameters("adagrad", learning_rate, eps)
    if eps_in_sqrt:
        return lazy(optax.adagrad(learning_rate, initial_accumulator_value, eps), last=True)
    rule = _row_rules.scale_by_rss(initial_accumulator_value, eps, eps_in_sqrt, rowwise=False)
    return lazy(optax.chain(rule, optax.scale_by_learning_rate(learning_rate)), last=True)


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    eps_in_sqrt: bool = True,
    weight_decay: ArrayLike | None = None,
) -> Optimizer:
    """`adagrad` with one accumulator for each row, which makes its state small.

    For a touched row, whose summed gradient is ``g``, ``a += mean(g**2)``, and the row moves by
    ``-learning_rate * g / sqrt(a + eps)``. Other rows do not move, as with a dense gradient.

    Args:
        learning_rate: A number, or a schedule of the number of steps.
        initial_accumulator_value: The initial value of ``a``.
        eps: Keeps the divisor away from zero.
        eps_in_sqrt: If False, the divisor is ``sqrt(a) + eps``.
        weight_decay: If given, a touched row also moves by ``-learning_rate * weight_decay * row``,
            as in `adamw`. Other rows do not decay.

    Returns:
        An optax transformation. The state of a ``(height, width)`` leaf, sparse or dense, is a
        vector of ``height`` entries, in float32 or wider.

    Raises:
        TypeError: If ``weight_decay`` is a schedule.
        ValueError: From ``update``, with ``weight_decay``, if it is not given the parameters.

    Example:
        >>> opt, table = jaxops.optim.rowwise_adagrad(1.0, 0.0), jnp.ones((2, 2))
        >>> _, state = opt.update(jaxops.SelectedRows([1], 2, [[1.0, 3.0]]), opt.init(table))
        >>> state[0].sum_of_squares
        Array([0., 5.], dtype=float32)
    """
    check_hyperparameters("rowwise_adagrad", learning_rate, eps)
    rule = _row_rules.scale_by_rss(initial_accumulator_value, eps, eps_in_sqrt, rowwise=True)
    rule = _row_rules.with_weight_decay(rule, weight_decay)
    return lazy(optax.chain(rule, optax.scale_by_learning_rate(learning_rate)), last=True)


def ftrl(
    learning_rate: optax.ScalarOrSchedule,
    l1: ArrayLike = 0.0,
    l2: ArrayLike = 0.0,
    beta: ArrayLike = 1.0,
) -> Optimizer:
    """FTRL-Proximal on the touched rows: Adagrad with an L1 penalty that gives exact zeros.

    The state is ``n`` and ``z``, which start at zero. For a row ``w`` that the gradient touches,
    with summed gradient ``g``, ``s = (sqrt(n + g**2) - sqrt(n)) / learning_rate``,
    ``z += g - s * w`` and ``n += g**2``. The row becomes zero where ``abs(z) <= l1``, and elsewhere
    ``-(z - sign(z) * l1) / ((beta + sqrt(n)) / learning_rate + l2)``.

    The first step of a row therefore replaces most of its initial value, unless ``beta`` is small
    compared with the gradient. An element whose gradient has always been zero keeps its value.

    Args:
        learning_rate: A positive number, or a schedule of the number of steps.
        l1: The strength of the penalty on ``abs(w)``.
        l2: The strength of the penalty on ``w**2 / 2``.
        beta: Keeps the first steps small.

    Returns:
        An optax transformation. Its ``n`` and ``z`` are in float32 or wider.

    Raises:
        ValueError: From ``update``, if it is not given the parameters.

    Example:
        >>> opt, table = jaxops.optim.ftrl(1.0, l1=1.0), jnp.zeros(3)
        >>> g = jaxops.SelectedRows([0, 1], 3, [-3.0, 0.5])
        >>> optax.apply_updates(table, opt.update(g, opt.init(table), table)[0])
        Array([0.5, 0. , 0. ], dtype=float32)
    """
    check_hyperparameters("ftrl", learning_rate)
    return lazy(_row_rules.follow_regularized_leader(learning_rate, l1, l2, beta), last=True)
