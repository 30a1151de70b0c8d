"""What must be done to a step's arguments before ``jit`` narrows and donates them."""

from collections.abc import Callable, Iterable, Sequence

import jax

from jaxops._frontend import x64
from jaxops._jax.pytrees import PyTree

_WIDE_IDS = (
    "Turn ids into rows with jaxops.hash_ids before the step, and leave out what the loss does not "
    f"read. {x64.REMEDY}"
)


def refuse_wide_integers(op: str, batch: Iterable[object]) -> None:
    """Raise for a leaf with a 64-bit integer of which ``jit`` would keep only the low bits."""
    for x in batch:
        if getattr(x, "dtype", None) in x64.WIDE_INTEGERS:
            x64.check_survives_narrowing(op, "the batch", x, remedy=_WIDE_IDS)


def shares_arrays(donated: Sequence[object], kept: Iterable[object]) -> bool:
    """Whether some donated leaf is also another leaf, which XLA refuses."""
    own = set(map(id, donated))
    return len(own) < len(donated) or not own.isdisjoint(map(id, kept))


def copying_repeats(kept: Iterable[object]) -> Callable[[PyTree], PyTree]:
    """A function of a leaf, which copies an array that is ``kept`` or that it has seen before."""
    seen = {id(x): x for x in kept}

    def unshared(x: PyTree) -> PyTree:
        if id(x) in seen and isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
            return x.copy()
        seen[id(x)] = x
        return x

    return unshared
