"""What Keras's ``LossScaleOptimizer`` does around another optimizer, for sparse gradients."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax

from jaxops._jax.pytrees import PyTree


def inner_optimizer(optimizer: PyTree) -> PyTree:
    """The optimizer that updates the weights."""
    is_wrapper = type(optimizer) is keras.optimizers.LossScaleOptimizer
    return optimizer.inner_optimizer if is_wrapper else optimizer


def update_if_finite(
    optimizer: PyTree,
    tx: optax.GradientTransformation,
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    **extra: PyTree,
) -> tuple[PyTree, PyTree, jax.Array]:
    """The updates and state of ``tx`` on the unscaled gradients, and whether they were finite.

    If they were not, nothing changes. Call it in a ``StatelessScope`` of the optimizer's variables.
    """
    scale, streak = optimizer.dynamic_scale.value, optimizer.step_counter.value
    guarded = optax.apply_if_finite(tx, max_consecutive_errors=np.iinfo(np.int32).max)
    before = optax.ApplyIfFiniteState(jnp.int32(0), jnp.asarray(True), jnp.int32(0), state)
    after: PyTree
    updates, after = guarded.update([g / scale for g in grads], before, params, **extra)
    is_finite, grows = after.last_finite, streak == optimizer.dynamic_growth_steps - 1
    optimizer.dynamic_scale.assign(scale * jnp.where(is_finite, jnp.where(grows, 2, 1), 0.5))
    optimizer.step_counter.assign(jnp.where(is_finite & ~grows, streak + 1, 0))
    return updates, after.inner_state, is_finite
