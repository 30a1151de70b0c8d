"""Offsets that cut a flat list of items into segments: bags of ids, or sequences of rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.dtypes import past_end_value, saturate_to_int32
from jaxops._base.rows import masked, scatter_add, without_padding
from jaxops._jax.shapes import Dim


def clean_offsets(offsets: jax.Array, count: Dim) -> jax.Array:
    """Offsets within ``count`` items and never decreasing, which traced ones need not be."""
    return lax.cummax(jnp.clip(saturate_to_int32(offsets), 0, count))


def marked_offsets(offsets: jax.Array, count: Dim) -> jax.Array:
    """int32 offsets, with -1 for each that is outside ``count`` items or below an earlier one."""
    clean = clean_offsets(offsets, count)
    return jnp.where(clean == saturate_to_int32(offsets), clean, -1)


def is_intact(offsets: jax.Array, count: Dim) -> jax.Array:
    """Which segments have a good offset at both ends. The others are spoiled."""
    is_good = marked_offsets(offsets, count) >= 0
    return is_good[:-1] & is_good[1:]


def mask_spoiled(pooled: jax.Array, offsets: jax.Array | None, count: Dim) -> jax.Array:
    """A row for each segment, in which a spoiled one reads as an index past the end does."""
    if offsets is None:
        return pooled
    return masked(is_intact(offsets, count), pooled, past_end_value(pooled.dtype))


def segments(offsets: jax.Array, count: Dim) -> jax.Array:
    """For each item, its segment; -1 before the first, and one too many after the last."""
    ones = jnp.ones_like(offsets)
    begun = scatter_add(jnp.zeros_like(offsets, shape=(count,)), offsets, ones)
    return lax.cumsum(begun) - 1


def sizes(segment: jax.Array, count: Dim) -> jax.Array:
    """How many items each of ``count`` segments has."""
    return scatter_add(jnp.zeros_like(segment, shape=(count,)), segment, jnp.ones_like(segment))


def end_rows(offsets: jax.Array, count: Dim, mode: str) -> jax.Array:
    """The ``"first"`` or ``"last"`` item of each segment: -1 if empty, and ``count`` if spoiled."""
    clean = clean_offsets(offsets, count)
    starts, ends = clean[:-1], clean[1:]
    rows = jnp.where(ends > starts, starts if mode == "first" else ends - 1, -1)
    return jnp.where(is_intact(offsets, count), rows, count)


class Bags(NamedTuple):
    """Bags of ids in one form, whether they came as a matrix or with offsets.

    Attributes:
        ids: Flat int32 ids, which are negative where they name no row.
        offsets: Clean offsets into ``ids``.
        segment: As from `segments`.
    """

    ids: jax.Array
    offsets: jax.Array
    segment: jax.Array

    @classmethod
    def of(cls, ids: jax.Array, offsets: jax.Array | None, padding_idx: int) -> "Bags":
        if offsets is None:
            offsets = lax.iota(jnp.int32, ids.shape[0] + 1) * ids.shape[1]
            segment = lax.broadcasted_iota(jnp.int32, ids.shape, 0).ravel()
        else:
            offsets = clean_offsets(offsets, ids.size)
            segment = segments(offsets, ids.size)
        ids = saturate_to_int32(ids).ravel()
        return cls(without_padding(ids, padding_idx), offsets, segment)

    @property
    def bag_of_id(self) -> jax.Array:
        """The bag that counts each id, or -1 if none does."""
        return jnp.where((self.ids >= 0) & (self.segment < self.size), self.segment, -1)

    @property
    def size(self) -> Dim:
        """The number of bags."""
        return self.offsets.size - 1

    @property
    def lengths(self) -> jax.Array:
        """How many ids each bag counts."""
        return sizes(self.bag_of_id, self.size)
