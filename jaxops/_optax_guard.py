"""Stopping a plain optax transformation from computing on the rows of a `SelectedRows`.

Refusing floating rows afterwards is not enough. With a schedule, optax casts its result back to
each leaf's dtype, which would leave integer rows that name the wrong part of the table.
"""

import inspect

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
    optax.tree.norm,
)
_MODULES = frozenset(inspect.unwrap(function).__module__ for function in _COMPUTING)
# What set_to_zero calls: zero values in row 0 are still a zero update.
_HARMLESS = inspect.unwrap(optax.tree.zeros_like).__code__


def refuse_arithmetic() -> None:
    """Raise if the flattening in progress was asked for by optax arithmetic."""
    frame = inspect.currentframe()
    for _ in range(2):  # this function and tree_flatten
        frame = frame and frame.f_back
    while frame and frame.f_globals.get("__name__", "").startswith("jax."):
        frame = frame.f_back
    if frame and frame.f_globals.get("__name__") in _MODULES and frame.f_code is not _HARMLESS:
        raise TypeError(
            "A SelectedRows reached a plain optax transformation, which would compute on its "
            f"integer rows as well as its values. {REMEDY}"
        )
