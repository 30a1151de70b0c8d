"""Levels of offsets, which cut an axis into sequences."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.checks import check_offsets
from jaxops._base.dtypes import saturate
from jaxops._frontend.arguments import as_ids, host_integers, is_on_device


def as_offsets(op: str, name: str, offsets: Any, total: Any, *, exact: bool) -> jax.Array:
    """Offsets into ``total`` items, checked unless traced. ``exact`` ones must end at the last."""
    array = as_ids(op, name, offsets)
    check_offsets(op, array)
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
        return array
    values = host_integers(op, name, array if is_on_device(offsets) else offsets)
    if values[0] != 0:
        raise ValueError(f"{op}: {name} must start at 0, got {values[0]}")
    if (falls := np.flatnonzero(values[1:] < values[:-1])).size:
        before, after = values[falls[0] : falls[0] + 2]
        raise ValueError(f"{op}: {name} must not decrease, got {before} then {after}")
    if isinstance(total, int) and (values[-1] != total if exact else values[-1] > total):
        bound = "at" if exact else "at or before"
        raise ValueError(f"{op}: {name} must end {bound} {total}, got {values[-1]}")
    return array


def as_lod(op: str, lod: Any, dims: tuple[Any, ...]) -> tuple[jax.Array, ...]:
    """int32 levels, outermost first. The last cuts axis 0; each other cuts the next's sequences."""
    if not isinstance(lod, Iterable) or any(np.isscalar(level) for level in lod):
        raise TypeError(f"{op}: lod must be a list of levels, such as [[0, 2, 5]], got {lod!r}")
    given = list(lod)
    if given and not dims:
        raise ValueError(f"{op}: a LoD needs an axis to cut, got a scalar tensor")
    levels: list[jax.Array] = []
    for number in reversed(range(len(given))):
        name = f"LoD level {number}"
        total = levels[0].size - 1 if levels else dims[0]
        level = as_offsets(op, name, given[number], total, exact=True)
        if level.size == 1:
            raise ValueError(f"{op}: {name} must have at least two entries, got one")
        levels.insert(0, saturate(jnp.asarray(level)))
    return tuple(levels)
