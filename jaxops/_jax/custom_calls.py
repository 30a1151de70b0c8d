"""Mapping a custom call that updates some operands in place, so that it stays one call."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
from jax import lax


class Batch(NamedTuple):
    """One enclosing ``vmap``: its size, and which operands have its axis."""

    size: int
    mapped: tuple[bool, ...]


def mappable(
    call: Callable[..., Sequence[jax.Array]],
    in_place: Collection[int],
    batches: tuple[Batch, ...] = (),
) -> Callable[..., Sequence[jax.Array]]:
    """``call(batches, *operands)``, as a function of the operands that ``vmap`` can map.

    Args:
        call: Gets the batches, the innermost first, and operands that have their batch axes in
            front, the outermost first. Every result must have them all. It outlives the trace, so
            it must hold no tracer.
        in_place: The positions of the operands that it writes, which get every batch axis. One that
            it only reads is shared among the examples, and not copied.
        batches: Those that enclose it so far.
    """

    @jax.custom_batching.custom_vmap
    def mapped_call(*operands: jax.Array) -> Sequence[jax.Array]:
        return call(batches, *operands)

    @mapped_call.def_vmap
    def with_one_more_batch(
        size: int, mapped: Sequence[bool], *operands: jax.Array
    ) -> tuple[Sequence[jax.Array], list[bool]]:
        has_axis, stacked = list(mapped), list(operands)
        for i in in_place:
            if not mapped[i]:
                has_axis[i] = True
                stacked[i] = lax.broadcast(operands[i], (size,))
        results = mappable(call, in_place, (*batches, Batch(size, tuple(has_axis))))(*stacked)
        return results, [True] * len(results)

    return mapped_call
