"""Looking inside tracers."""

from typing import Any, TypeGuard

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike


def innermost(x: Any) -> Any:
    """The array or ``jit`` tracer that the tracers of ``vmap``, ``jvp`` and the like wrap."""
    while isinstance(x, jax.core.Tracer) and not hasattr(type(x), "parent"):
        x = x.primal if hasattr(x, "primal") else x.val
    return x


def producer(tracer: jax.core.Tracer) -> tuple[JaxprEqn, list[jax.core.Tracer]] | None:
    """The equation that made a ``jit`` tracer, and its operands. None for an input or constant."""
    eqn = tracer.parent
    return None if eqn is None else (eqn, eqn.in_tracers)


def literal_value(tracer: jax.core.Tracer) -> ArrayLike | None:
    """The scalar that a ``jit`` tracer stands for, or None if it is a variable."""
    return getattr(tracer.val, "val", None)


def is_readable(x: object) -> TypeGuard[jax.Array | np.ndarray]:
    """Whether this process can see an array's values: not traced, donated or on another host."""
    if isinstance(x, jax.core.Tracer):
        return False
    if isinstance(x, jax.Array):
        return not x.is_deleted() and x.is_fully_addressable
    return isinstance(x, np.ndarray)
