"""Looking inside tracers."""

from typing import TypeGuard

import jax
import numpy as np

# The result is its operand, repeated or in another dtype or place.
_FILLS = {"broadcast_in_dim", "convert_element_type", "pvary", "random_wrap", "reshard"}


def is_known_zero(x: object) -> bool:
    """Whether ``x`` was made by ``zeros_like`` in this ``jit`` trace. False is always safe."""
    while (eqn := getattr(x, "parent", None)) is not None and eqn.primitive.name in _FILLS:
        x = eqn.in_tracers[0]
    literal = getattr(getattr(x, "val", None), "val", None) if hasattr(x, "parent") else None
    return literal is not None and not np.any(literal)


def is_readable(x: object) -> TypeGuard[jax.Array | np.ndarray]:
    """Whether this process can see an array's values: not traced, donated or on another host."""
    if isinstance(x, jax.core.Tracer):
        return False
    if isinstance(x, jax.Array):
        return not x.is_deleted() and x.is_fully_addressable
    return isinstance(x, np.ndarray)


def is_eager() -> bool:
    """Whether operations run at once, and are not being traced."""
    return not isinstance(jax.device_put(np.False_), jax.core.Tracer)
