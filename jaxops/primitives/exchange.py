"""Sending each row to the device that owns it, by all-to-all. Call these inside ``shard_map``.

Shapes are static, so a device can send each owner only so many rows at a time. The exchange goes on
in rounds until all are served: skew costs rounds, and never a row.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.rows import scatter_set, take
from jaxops._jax.pytrees import SameTree
from jaxops._jax.sharding import MeshAxes
from jaxops.primitives import embedding

# Room for this many standard deviations above the mean share of evenly spread rows.
_DEVIATIONS = 4


def capacity(slots: int, devices: int, shard_height: int) -> int:
    """How many rows a device with so many slots sends each owner in a round."""
    share = slots / devices
    return min(math.ceil(share + _DEVIATIONS * math.sqrt(share)), slots, shard_height)


@dataclass(frozen=True)
class Round:
    """One round, as one device sees it.

    Attributes:
        axis: The mesh axes that split the rows.
        slots: Which of its slots it sends, with a stretch for each owner. -1 is none.
        asked: Which rows of its shard it is sent, with a stretch for each sender. -1 is none.
    """

    axis: MeshAxes
    slots: jax.Array
    asked: jax.Array

    def send(self, values: jax.Array) -> jax.Array:
        """From a value for each of this device's slots, a value for each row that it is asked."""
        return _swap(embedding.read_rows(values, self.slots), self.axis)

    def reply(self, answers: jax.Array, so_far: jax.Array) -> jax.Array:
        """``so_far``, which has a value for each slot, with the owners' answers of this round."""
        return scatter_set(so_far, self.slots, _swap(answers, self.axis))


class _Progress(NamedTuple):
    """For each owner, the first slot that is still to be sent; and whether any device has one."""

    cursor: jax.Array
    goes_on: jax.Array


def in_rounds(
    rows: jax.Array,
    axis: MeshAxes,
    shard_height: int,
    serve: Callable[[Round, SameTree], SameTree],
    carry: SameTree,
) -> SameTree:
    """Call ``serve`` for each round, until all of ``rows``, which are merged, have been sent.

    All the devices that have a row send it in the same round, so its owner sees its whole gradient.
    """
    devices = lax.axis_size(axis)
    height, room = devices * shard_height, capacity(rows.size, devices, shard_height)
    firsts = jnp.arange(devices + 1, dtype=jnp.int32) * shard_height
    bounds = jnp.searchsorted(rows, firsts).astype(jnp.int32)

    def one_round(state: tuple[_Progress, SameTree]) -> tuple[_Progress, SameTree]:
        (cursor, _), carry = state
        slots = cursor[:, None] + jnp.arange(room + 1, dtype=jnp.int32)
        waiting = jnp.where(slots < bounds[1:, None], take(rows, slots), height)
        # For each owner, the least row that some sender has no room for. It and all above it wait.
        limit = lax.pmin(waiting[:, room], axis)
        is_sent = waiting[:, :room] < limit[:, None]
        local = jnp.where(is_sent, waiting[:, :room] - firsts[:-1, None], -1)
        own = Round(
            axis, jnp.where(is_sent, slots[:, :room], -1).ravel(), _swap(local.ravel(), axis)
        )
        cursor += is_sent.sum(1, dtype=jnp.int32)
        return _Progress(cursor, (limit < height).any()), serve(own, carry)

    start = _Progress(bounds[:-1], jnp.asarray(True))
    return lax.while_loop(lambda state: state[0].goes_on, one_round, (start, carry))[1]


def _swap(x: jax.Array, axis: MeshAxes) -> jax.Array:
    """Send each device its stretch of ``x``, and join what they all send here."""
    return lax.all_to_all(x, axis, 0, 0, tiled=True)
