"""Choosing the dictionary of a log-quantized array, in NumPy and a chunk at a time."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jaxops._base.log_codes import LEVELS

# `log2_codebook` counts eighths of an octave, from below the smallest float32 to its largest.
_LOWEST_EIGHTH = -8 * 150
_HIGHEST_EIGHTH = 8 * 128 - 1
# `fitted_codebook` bins magnitudes by their float32 bits less this many: 2,048 bins to an octave.
_DROPPED_BITS = 12
_MAX_LLOYD_ROUNDS = 1000


class Codebook(NamedTuple):
    """Ascending magnitudes, and a function from float32 magnitudes to their uint8 indices."""

    dictionary: np.ndarray
    encode: Callable[[np.ndarray], np.ndarray]


def log2_codebook(chunks: Iterable[np.ndarray]) -> Codebook:
    """PaddleSlim's method: round to eighths of an octave, and keep the largest that occur."""

    def level_of(magnitudes: np.ndarray) -> np.ndarray:
        """Eighths of an octave above the lowest. Level 0 stands for zero."""
        with np.errstate(divide="ignore"):
            eighths = np.rint(8 * np.log2(magnitudes))
        return (np.clip(eighths, _LOWEST_EIGHTH, _HIGHEST_EIGHTH) - _LOWEST_EIGHTH).astype(np.intp)

    seen = np.zeros(_HIGHEST_EIGHTH - _LOWEST_EIGHTH + 1, bool)
    for chunk in chunks:
        seen[level_of(np.abs(chunk))] = True
    seen[0] |= not seen.any()  # an empty array still needs a dictionary
    kept = np.flatnonzero(seen)[-LEVELS:]
    if seen[0]:  # zeros must stay zero, so they take the place of the smallest level kept
        kept[0] = 0
    index_of_level = np.zeros(seen.size, np.uint8)  # the levels not kept share entry 0
    index_of_level[kept] = np.arange(kept.size)
    dictionary = np.where(kept > 0, np.exp2((kept + _LOWEST_EIGHTH) / 8), 0)
    return Codebook(dictionary, lambda magnitudes: index_of_level[level_of(magnitudes)])


def fitted_codebook(chunks: Iterable[np.ndarray]) -> Codebook:
    """Fit the dictionary to a fine histogram of the magnitudes, for a small squared error."""

    def bin_of(magnitudes: np.ndarray) -> np.ndarray:
        """The bits of positive floats ascend as the floats do. Rounding up keeps bin 0 for zero."""
        return (magnitudes.view(np.uint32) + (2**_DROPPED_BITS - 1)) >> _DROPPED_BITS

    counts, sums = np.zeros((2, 2 ** (31 - _DROPPED_BITS)))
    for magnitudes in map(np.abs, chunks):
        bins = bin_of(magnitudes).astype(np.intp)
        counts += np.bincount(bins, minlength=counts.size)
        sums += np.bincount(bins, magnitudes, minlength=counts.size)
    # Zeros must stay zero, and an empty array still needs a dictionary.
    reserved = [0.0] if counts[0] or not counts.any() else []
    used = 1 + np.flatnonzero(counts[1:])
    means = sums[used] / counts[used]
    levels = np.concatenate([reserved, _fit_levels(means, counts[used], LEVELS - len(reserved))])
    index_of_bin = np.zeros(counts.size, np.uint8)
    index_of_bin[used] = np.searchsorted(_midpoints(levels), means)
    dictionary = np.pad(levels, (0, LEVELS - levels.size), "edge")
    return Codebook(dictionary, lambda magnitudes: index_of_bin[bin_of(magnitudes)])


def _fit_levels(points: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """At most ``count`` ascending levels with a small squared distance to the weighted points.

    This is Lloyd's algorithm: give each point to its nearest level, move each level to the mean of
    its points, and repeat until nothing moves.
    """
    if points.size <= count:
        return points
    levels = _initial_levels(points, weights, count)
    # The points ascend, so each level has a run of them, whose totals are differences of these.
    mass, moment = (np.concatenate([[0], np.cumsum(x)]) for x in (weights, weights * points))
    for _ in range(_MAX_LLOYD_ROUNDS):
        cuts = [0, *np.searchsorted(points, _midpoints(levels)), points.size]
        run_mass = np.diff(mass[cuts])
        means = np.divide(np.diff(moment[cuts]), run_mass, out=levels.copy(), where=run_mass > 0)
        if np.array_equal(means, levels):
            break
        levels = means
    return levels


def _initial_levels(points: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Levels as dense as the cube root of the points' density, which is best for many levels."""
    shares = np.cbrt(weights * np.gradient(points) ** 2)
    # A point can use only one level, so cap its share at that and leave the rest to the others.
    for _ in range(count):
        shares = np.minimum(shares, shares.sum() / count)
    cumulative = np.cumsum(shares)
    quantiles = (np.arange(count) + 0.5) * cumulative[-1] / count
    return np.unique(points[np.searchsorted(cumulative, quantiles)])


def _midpoints(levels: np.ndarray) -> np.ndarray:
    return (levels[1:] + levels[:-1]) / 2
