"""Stepping 16-bit parameters: arithmetic and state in float32, and stochastic rounding."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base import rounding
from jaxops._base.dtypes import is_narrow_float
from jaxops._base.row_program import Arrays
from jaxops._jax.pytrees import PyTree


def is_narrow(x: object) -> bool:
    """Whether ``x`` is an array or a `SelectedRows` of floats of fewer than 32 bits."""
    return hasattr(x, "dtype") and is_narrow_float(x.dtype)


def widened(tree: PyTree) -> PyTree:
    """Convert each array or ``ShapeDtypeStruct`` of floats narrower than 32 bits to float32."""

    def widen(x: PyTree) -> PyTree:
        if not is_narrow(x):
            return x
        if isinstance(x, jax.ShapeDtypeStruct):
            return x.update(dtype=jnp.float32)
        return x.astype(jnp.float32)

    return jax.tree.map(widen, tree)


def with_wide_state(init: Callable[[PyTree], PyTree]) -> Callable[..., PyTree]:
    """Wrap ``init`` so that 16-bit parameters get the state that float32 parameters would get."""

    def wide_init(params: PyTree) -> PyTree:
        if not any(map(is_narrow, jax.tree.leaves(params))):
            return init(params)
        # Widen the parameters only if the state would otherwise have 16 bits. A state with one
        # number for each row must not cost a float32 copy of the table.
        usual = jax.eval_shape(lambda: init(params))
        return init(widened(params) if any(map(is_narrow, jax.tree.leaves(usual))) else params)

    return wide_init


def stored_like(counts: Arrays, new: PyTree, old: PyTree) -> PyTree:
    """If the ``old`` state has 16 bits, round ``new`` stochastically so small changes add up."""
    return _rounded(new, old.dtype, *counts) if is_narrow(old) and new.dtype != old.dtype else new


@jax.jit(static_argnums=1)
def _rounded(x: jax.Array, dtype: np.dtype, *counts: jax.Array) -> jax.Array:
    return rounding.round_array(x, dtype, rounding.checksum(x, *counts))


@jax.jit
def combined_count(*counts: jax.Array) -> jax.Array:
    """One positive int32 that changes when any of ``counts`` does."""
    return rounding.checksum(*counts) & (2**31 - 1)


@jax.jit
def step_to_neighbour(step: jax.Array, param: jax.Array, *counts: jax.Array) -> jax.Array:
    """Round ``param + step`` stochastically to the dtype of ``param``, and subtract ``param``."""
    start = param.astype(jnp.float32)
    step = step.astype(jnp.float32)
    end = rounding.round_array(start + step, param.dtype, rounding.checksum(step, param, *counts))
    return jnp.where(jnp.isfinite(start), end.astype(jnp.float32) - start, step)


def check_hyperparameters(
    op: str, learning_rate: object, eps: object = None, **decays: object
) -> None:
    """Refuse 16-bit dtypes that lose usual values: 0.999 is 1 in bfloat16, 1e-8 is 0 in float16."""
    small = {"learning_rate": learning_rate, "eps": eps}
    spoilt = {name: x for name, x in decays.items() if is_narrow(x)}
    spoilt |= {name: x for name, x in small.items() if getattr(x, "dtype", None) == jnp.float16}
    for name, x in spoilt.items():
        raise TypeError(
            f"{op}: {name} must be in float32 or wider, got {jnp.result_type(x)}, which cannot "  # type: ignore[arg-type]
            "hold the usual values. Give optax.inject_hyperparams hyperparam_dtype=jnp.float32."
        )
