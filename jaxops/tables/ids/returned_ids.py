"""Turning keys back into the ids that they were made of."""

import enum

import numpy as np

from jaxops._frontend.raw_ids import Keys, Kind

_LARGEST_INT64 = 2**63 - 1


class Extremes(enum.Flag):
    """Which integers occur that need int64 (negative ones) or uint64 (``2**63`` and above)."""

    NEGATIVE = 1
    PAST_INT64 = 2

    @classmethod
    def of(cls, keys: Keys) -> "Extremes":
        if keys.kind is not Kind.INTEGERS:
            return cls(0)
        negative, high = map(np.count_nonzero, (keys.details, keys.codes > _LARGEST_INT64))
        return cls(bool(negative) + 2 * bool(high > negative))


def as_ids(keys: Keys, extremes: Extremes) -> np.ndarray:
    """The ids, in a dtype that holds integers with these ``extremes``."""
    if keys.kind is not Kind.INTEGERS:
        return keys.details.copy()
    if Extremes.PAST_INT64 not in extremes:
        return keys.codes.astype(np.int64)
    if Extremes.NEGATIVE not in extremes:
        return keys.codes.copy()
    return np.where(
        keys.details, keys.codes.view(np.int64).astype(object), keys.codes.astype(object)
    )


def with_fill(ids: np.ndarray, has_id: np.ndarray, fill: object) -> np.ndarray:
    """``ids`` where ``has_id``, and ``fill`` elsewhere, as objects if ``fill`` does not fit."""
    limits = None if ids.dtype == object else np.iinfo(ids.dtype)
    fits = limits and isinstance(fill, int | np.integer) and limits.min <= int(fill) <= limits.max
    filled = np.full(has_id.shape, fill, ids.dtype if fits else object)
    filled[has_id] = ids
    return filled
