"""Checking offsets, and the LoD ("level of detail") in which Paddle nests them.

The offsets ``[0, 2, 5]`` cut five rows into two sequences: rows 0 to 1, and rows 2 to 4. A LoD is
a list of such levels, so ``[[0, 2], [0, 2, 5]]`` also groups those two sequences into one.
"""

from collections.abc import Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.checks import check_offsets
from jaxops._base.dtypes import saturate_to_int32
from jaxops._frontend.arguments import as_ids, host_integers, is_on_device
from jaxops._jax.shapes import Dim, Shape

Lod: TypeAlias = tuple[jax.Array, ...]


def is_known(x: jax.Array) -> bool:
    """Whether this process can read the values: they are not traced, or held by another host."""
    return not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)


def as_offsets(op: str, name: str, offsets: object, total: Dim, *, exact: bool) -> jax.Array:
    """Offsets into ``total`` items, checked unless traced. ``exact`` ones must end at the last."""
    array = as_ids(op, name, offsets)
    check_offsets(op, array)
    if not is_known(array):
        return array
    # Host offsets are read as given, so that an error shows them and not their int32 form.
    values = host_integers(op, name, array if is_on_device(offsets) else offsets)
    if values[0] != 0:
        raise ValueError(f"{op}: {name} must start at 0, got {values[0]}")
    if (decreases := np.flatnonzero(values[1:] < values[:-1])).size:
        before, after = values[decreases[0] : decreases[0] + 2]
        raise ValueError(f"{op}: {name} must not decrease, got {before} then {after}")
    if isinstance(total, int) and (values[-1] != total if exact else values[-1] > total):
        bound = "at" if exact else "at or before"
        raise ValueError(f"{op}: {name} must end {bound} {total}, got {values[-1]}")
    return array


def as_lod(op: str, lod: object, dims: Shape) -> Lod:
    """int32 levels, outermost first. The last cuts axis 0; each other cuts the next's sequences.

    Only a `Lod` itself, as a tensor has it, may stop short of axis 0 and leave the rest as padding.
    """
    may_pad = isinstance(lod, tuple) and all(isinstance(level, jax.Array) for level in lod)
    given = list(lod) if isinstance(lod, Iterable) else None
    if given is None or any(np.isscalar(level) for level in given):
        raise TypeError(f"{op}: lod must be a list of levels, such as [[0, 2, 5]], got {lod!r}")
    if given and not dims:
        raise ValueError(f"{op}: a LoD needs an axis to cut, got a scalar tensor")
    levels: list[jax.Array] = []
    for number in reversed(range(len(given))):
        name = f"LoD level {number}"
        total = levels[0].size - 1 if levels else dims[0]
        level = as_offsets(op, name, given[number], total, exact=bool(levels) or not may_pad)
        levels.insert(0, saturate_to_int32(jnp.asarray(level)))
    return tuple(levels)
