"""The named scopes that mark our own work in a jaxpr, for `explain` and for profiles."""

import re
from collections.abc import Iterable

from jax.extend.core import JaxprEqn

# The forward and backward passes of `jaxops.grad`.
GRAD = "jaxops_grad"
# `optim.catch_up`, which gives rows the steps that they missed.
CATCH_UP = "jaxops_catch_up"
# The update of an optimizer whose rows lag.
LAGGING_UPDATE = "jaxops_lagging_update"
# `RowQuantized.to_dense`.
DECODING = "jaxops_decoding"


def is_within(scope: str, calls: Iterable[JaxprEqn]) -> bool:
    """Whether one of ``calls`` was bound in a scope. Each has only the names since its caller's."""
    return any(scope in re.split(r"[/()]", str(eqn.source_info.name_stack)) for eqn in calls)


def is_under(transformation: str, calls: Iterable[JaxprEqn]) -> bool:
    """Whether JAX made one of ``calls`` in a ``"jvp"``, a ``"transpose"`` or the like."""
    return any(f"{transformation}(" in str(eqn.source_info.name_stack) for eqn in calls)
