"""The optimizers whose moments decay: optax's own, wrapped in `lazy` or in `caught_up`."""

from collections.abc import Callable

import optax
from jax.typing import ArrayLike, DTypeLike

from jaxops._jax.pytrees import PyTree
from jaxops.optim import _row_rules
from jaxops.optim._catch_up import forecasts
from jaxops.optim._catch_up.optimizer import caught_up
from jaxops.optim._lazy.precision import check_hyperparameters
from jaxops.optim._lazy.transformation import Optimizer, lazy


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    catch_up: bool = False,
) -> Optimizer:
    """``optax.sgd`` for gradients that may be `SelectedRows`.

    A row that the gradient touches, with summed gradient ``g``, moves by ``-learning_rate * g``.
    This equals the result for a dense gradient. With momentum, ``m = g + momentum * m`` takes the
    place of ``g``. Untouched rows then keep their ``m`` and do not move, unless ``catch_up=True``.

    Args:
        learning_rate: A number, or a schedule of the number of steps.
        momentum: The decay of ``m``, or None for no momentum.
        nesterov: Whether to move by ``g + momentum * m`` instead of ``m``.
        accumulator_dtype: The dtype of ``m``, by default float32 or wider.
        catch_up: As for `adam`. Without momentum it changes nothing.

    Returns:
        An optax transformation with the state of ``optax.sgd``. With ``catch_up`` and momentum,
        that state is wrapped as for `adam`.

    Raises:
        ValueError: With ``catch_up``, if ``momentum`` is not below 1.

    Example:
        >>> opt, table = jaxops.optim.sgd(0.5), jnp.ones(3)
        >>> updates, _ = opt.update(jaxops.SelectedRows([2, 2], 3, [1.0, 3.0]), opt.init(table))
        >>> optax.apply_updates(table, updates)
        Array([ 1.,  1., -1.], dtype=float32)
    """
    check_hyperparameters("sgd", learning_rate, momentum=momentum)
    tx = optax.sgd(learning_rate, momentum, nesterov, accumulator_dtype)
    if not catch_up or momentum is None:
        return lazy(tx, last=True)
    return caught_up(tx, forecasts.of_momentum("sgd", learning_rate, momentum, nesterov))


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
    *,
    catch_up: bool = False,
) -> Optimizer:
    """``optax.rmsprop``, applied only to the rows that the gradient touches.

    For a touched row, whose summed gradient is ``g``, ``v = decay * v + (1 - decay) * g**2``, and
    the row moves by ``-learning_rate * g / sqrt(v + eps)``. Untouched rows do not move and their
    moving averages do not decay, unless ``catch_up=True``.

    Args:
        learning_rate: A number, or a schedule of the number of steps.
        decay: The decay rate of the moving averages.
        eps: Keeps the divisor away from zero.
        initial_scale: The initial value of ``v``.
        eps_in_sqrt: If False, the divisor is ``sqrt(v) + eps``.
        centered: Whether to subtract from ``v`` the square of the moving average of ``g``.
        momentum: The decay rate of a momentum that is applied to the step, or None for no momentum.
        nesterov: Whether that momentum is Nesterov's.
        bias_correction: Whether to divide the averages by ``1 - decay**t`` at step ``t``.
        catch_up: As for `adam`.

    Returns:
        An optax transformation with the state of ``optax.rmsprop``. With ``catch_up``, that state
        is wrapped as for `adam`.

    Raises:
        ValueError: With ``catch_up``, if ``momentum`` is not below 1.

    Example:
        >>> opt, table = jaxops.optim.rmsprop(0.25, decay=0.75), jnp.ones(2)
        >>> updates, _ = opt.update(jaxops.SelectedRows([1], 2, [4.0]), opt.init(table))
        >>> print(optax.apply_updates(table, updates).round(3))
        [1.  0.5]
    """
    check_hyperparameters("rmsprop", learning_rate, eps, decay=decay, momentum=momentum)
    options = (eps_in_sqrt, centered, momentum, nesterov, bias_correction)
    tx = optax.rmsprop(learning_rate, decay, eps, initial_scale, *options)
    if not catch_up:
        return lazy(tx, last=True)
    return caught_up(tx, forecasts.of_momentum("rmsprop", None, momentum, nesterov, decay))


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
    catch_up: bool = False,
) -> Optimizer:
    """``optax.adam``, applied only to the rows that the gradient touches.

    For a touched row, whose summed gradient is ``g``, ``m = b1 * m + (1 - b1) * g`` and
    ``v = b2 * v + (1 - b2) * g**2``. At step ``t`` the row moves by
    ``-learning_rate * (m / (1 - b1**t)) / (sqrt(v / (1 - b2**t) + eps_root) + eps)``.

    By default, untouched rows do not move and their moments do not decay, as in Paddle's lazy Adam.
    With ``catch_up=True`` the result is that of dense Adam instead. PyTorch's ``SparseAdam`` is
    lazy too, but adds ``eps`` before the bias correction of ``v``.

    Args:
        learning_rate: A number, or a schedule of the number of steps.
        b1: The decay of ``m``.
        b2: The decay of ``v``.
        eps: Keeps the divisor away from zero.
        eps_root: Added inside the square root to keep its derivative finite, for differentiating
            through a step.
        mu_dtype: The dtype of ``m``, by default float32 or wider.
        nesterov: Whether to use Nesterov's momentum, as NAdam does.
        per_row_count: Whether ``t`` counts only the steps that touched the row. The bias correction
            then gives the first step of a rare row the usual size.
        catch_up: Whether a row later takes the steps that dense Adam would have given it while it
            was untouched. It takes them when it is next touched, or when it is passed to
            `catch_up`. This gives the result of optax on dense gradients. The updates must then be
            applied unchanged, so put this optimizer last in its chain.

    Returns:
        An optax transformation with the state of ``optax.adam``. With ``per_row_count``, a step
        count for each row replaces the single count. With ``catch_up``, optax's state is the
        ``inner_state`` of a state that also has three numbers for each row.

    Raises:
        TypeError: If ``b1`` or ``b2`` has a 16-bit dtype. With ``catch_up``, if ``b1``, ``b2``,
            ``eps`` or ``eps_root`` is traced.
        ValueError: With ``catch_up``, if ``b1`` is not below ``sqrt(b2)``, or ``per_row_count`` is
            set.

    Example:
        >>> opt, table = jaxops.optim.adam(0.1), jnp.ones(3)
        >>> updates, _ = opt.update(jaxops.SelectedRows([0], 3, [5.0]), opt.init(table))
        >>> optax.apply_updates(table, updates).round(3)
        Array([0.9..., 1. , 1. ], dtype=float32)
    """
    check_hyperparameters("adam", learning_rate, eps, b1=b1, b2=b2)
    rule = _scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov, per_row_count, catch_up)
    tx = optax.chain(rule, optax.scale_by_learning_rate(learning_rate))
    if not catch_up:
        return lazy(tx, last=True)
    return caught_up(tx, forecasts.of_adam("adam", learning_rate, b1, b2, eps, eps_root, nesterov))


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
    per_row_count: bool = False,
    catch_up: bool = False,
) -> Optimizer:
    """``optax.adamw``, applied only to the rows that the gradient touches.

    A touched row moves by the step of `adam`, and by ``-learning_rate * weight_decay * row``.
    Untouched rows get no weight decay, unless ``catch_up=True``.

    Args:
        learning_rate: A number, or a schedule of the number of steps.
        b1: As for `adam`.
        b2: As for `adam`.
        eps: As for `adam`.
        eps_root: As for `adam`.
        mu_dtype: As for `adam`.
        weight_decay: The strength of the weight decay, as a number or a schedule.
        mask: A pytree prefix of the parameters that is True where weight decay applies, or a
            function that computes this mask from the parameters. By default every parameter decays.
        nesterov: As for `adam`.
        per_row_count: As for `adam`.
        catch_up: As for `adam`, but the state has five extra numbers for each row.

    Returns:
        An optax transformation with the state of ``optax.adamw``. ``per_row_count`` and
        ``catch_up`` change that state as they do for `adam`.

    Raises:
        TypeError: As for `adam`.
        ValueError: As for `adam`. From ``update``, if it is not given the parameters.

    Example:
        >>> opt, table = jaxops.optim.adamw(0.25, weight_decay=1.0), jnp.ones(2)
        >>> updates, _ = opt.update(jaxops.SelectedRows([1], 2, [5.0]), opt.init(table), table)
        >>> print(optax.apply_updates(table, updates).round(3))
        [1.  0.5]
    """
    check_hyperparameters("adamw", learning_rate, eps, b1=b1, b2=b2)
    tx = optax.chain(
        _scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov, per_row_count, catch_up),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )
    if not catch_up:
        return lazy(tx, last=True)
    options = (eps, eps_root, nesterov, weight_decay, mask)
    return caught_up(tx, forecasts.of_adam("adamw", learning_rate, b1, b2, *options))


def _scale_by_adam(
    b1: ArrayLike,
    b2: ArrayLike,
    eps: ArrayLike,
    eps_root: ArrayLike,
    mu_dtype: DTypeLike | None,
    nesterov: bool,
    per_row_count: bool,
    catch_up: bool,
) -> optax.GradientTransformation:
    if not per_row_count:
        return optax.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    if catch_up:
        raise ValueError(
            "Choose one of per_row_count and catch_up: a row that catches up has taken every step."
        )
    return _row_rules.scale_by_adam_per_row(b1, b2, eps, eps_root, mu_dtype, nesterov)
