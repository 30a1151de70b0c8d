"""Stopping a plain optax transformation from computing on the rows of a `SelectedRows`.

Refusing floating rows afterwards is not enough. With a schedule, optax casts its result back to
each leaf's dtype, which would leave integer rows that name the wrong part of the table.
"""

import inspect
from types import FrameType

import optax

REMEDY = (
    "Use a jaxops.optim optimizer, wrap the transformation in jaxops.optim.lazy, or put "
    "jaxops.optim.densify() before it; for norms, use jaxops.optim.global_norm. To map over a "
    "tree, pass is_leaf=lambda x: isinstance(x, jaxops.SelectedRows)."
)

# One function from each optax module that does arithmetic on leaves. The modules that only route
# leaves (chain, masked, partition, apply_updates) are absent.
_COMPUTING = (
    optax.scale_by_schedule,
    optax.trace,
    optax.clip,
    optax.add_decayed_weights,
    optax.keep_params_nonnegative,
    optax.scale_by_factored_rms,
    optax.tree.norm,
    optax.tree.random_like,
)
_MODULES = frozenset(inspect.unwrap(function).__module__ for function in _COMPUTING)
_ZEROING = [inspect.unwrap(f).__code__ for f in (optax.tree.zeros_like, optax.set_to_zero().update)]


def refuse_arithmetic() -> None:
    """Raise if the flattening in progress was asked for by optax arithmetic."""
    frame = _caller()
    if frame is None or frame.f_code in _ZEROING:
        return
    module = frame.f_globals.get("__name__", "")
    if module in _MODULES or module.startswith("optax.contrib"):
        raise TypeError(
            "A SelectedRows reached a plain optax transformation, which would compute on its "
            f"integer rows as well as its values. {REMEDY}"
        )


def is_zeroing() -> bool:
    """Whether the unflattening in progress is optax making a zero update, as in set_to_zero."""
    frame = _caller()
    return frame is not None and frame.f_code in _ZEROING


def _caller() -> FrameType | None:
    """The frame that called into JAX, which then called the container."""
    frame = inspect.currentframe()
    for _ in range(3):  # this function, the one above, and the container's method
        frame = frame and frame.f_back
    while frame and frame.f_globals.get("__name__", "").startswith("jax."):
        frame = frame.f_back
    return frame
