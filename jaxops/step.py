"""A whole training step, for those who have no loop of their own."""

from collections.abc import Callable

import jax
import optax

from jaxops._base.pytrees import PyTree
from jaxops.autodiff.grad import value_and_grad
from jaxops.autodiff.rows_read import rows_read
from jaxops.autodiff.traced import Sparsity
from jaxops.optim._catch_up.states import catch_up, lagging_paths
from jaxops.updates import apply_updates


def make_step(
    loss_fn: Callable[..., PyTree],
    opt: optax.GradientTransformation,
    *,
    has_aux: bool = False,
    sparse: Sparsity = "auto",
) -> Callable[..., tuple[PyTree, PyTree, PyTree]]:
    """A jitted training step that updates its tables in place.

    If ``opt`` has ``catch_up=True``, the rows that the loss reads are caught up first.

    Args:
        loss_fn: A function of the parameters, which are a tree of arrays, and then of the batch.
        opt: The optimizer. If it takes extra arguments, it gets the loss as ``value``.
        has_aux: Whether ``loss_fn`` returns ``(loss, aux)``.
        sparse: As for `grad`.

    Returns:
        ``step(params, state, *batch)``, which returns the new parameters, the new state and what
        ``loss_fn`` returned. It donates ``params`` and ``state``, so the old ones cannot be used
        again.

    Raises:
        TypeError: If ``loss_fn`` is not callable, or ``opt`` is not an optax transformation.

    Example:
        >>> opt, table = jaxops.optim.sgd(0.5), jnp.ones(3)
        >>> step = jaxops.make_step(lambda table, ids: table[ids].sum(), opt)
        >>> table, state, loss = step(table, opt.init(table), jnp.array([2, 2]))
        >>> print(table, loss)
        [1. 1. 0.] 2.0
    """
    if not callable(loss_fn):
        raise TypeError(f"make_step: loss_fn must be callable, got {type(loss_fn).__name__}")
    if not isinstance(opt, optax.GradientTransformation):
        raise TypeError(
            "make_step: opt must be an optax transformation, such as jaxops.optim.adam(1e-3), got "
            f"{type(opt).__name__}"
        )
    update = optax.with_extra_args_support(opt).update

    def step(
        params: PyTree, state: PyTree, /, *batch: PyTree, **named: PyTree
    ) -> tuple[PyTree, PyTree, PyTree]:
        fun = loss_fn
        if lagging_paths(state):
            fun = jax.jit(loss_fn)  # Traced once, so both uses see the same ids.
            params, state = catch_up(params, state, rows_read(fun)(params, *batch, **named))
        value, grads = value_and_grad(fun, has_aux=has_aux, sparse=sparse)(params, *batch, **named)
        updates, state = update(grads, state, params, value=value[0] if has_aux else value)
        return apply_updates(params, updates), state, value

    return jax.jit(step, donate_argnums=(0, 1))
