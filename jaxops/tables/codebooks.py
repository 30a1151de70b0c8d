"""Choosing the dictionary of a log-quantized array, in NumPy and a few rows at a time."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jaxops._base.log_codes import LEVELS

# `log2_codebook` counts eighths of an octave, from below the smallest float32 to its largest.
_LOWEST_EIGHTH = -8 * 150
_HIGHEST_EIGHTH = 8 * 128 - 1
# Magnitudes are binned by their float32 bits less this many: 2,048 bins to an octave.
_DROPPED_BITS = 12
_MAX_LLOYD_ROUNDS = 1000
# Limits on the relative error of the worst row. The first is a hard bound, as a multiple of the
# worst error under `log2_codebook`. The second is a goal, as a multiple of the rows' RMS error.
_MOST_ERROR_OVER_LOG2, _MOST_ERROR_OVER_USUAL = 1.4, 5
_MAX_ATTEMPTS = 6

# Each call starts a new pass over the magnitudes, as float32 matrices of consecutive rows.
Blocks = Callable[[], Iterable[np.ndarray]]


class Codebook(NamedTuple):
    """Ascending magnitudes, and a function from float32 magnitudes to their uint8 indices."""

    dictionary: np.ndarray
    encode: Callable[[np.ndarray], np.ndarray]


def log2_codebook(blocks: Blocks) -> Codebook:
    """PaddleSlim's method: round to eighths of an octave, and keep the largest that occur."""

    def level_of(magnitudes: np.ndarray) -> np.ndarray:
        """Eighths of an octave above the lowest. Level 0 stands for zero."""
        with np.errstate(divide="ignore"):
            eighths = np.rint(8 * np.log2(magnitudes))
        return (np.clip(eighths, _LOWEST_EIGHTH, _HIGHEST_EIGHTH) - _LOWEST_EIGHTH).astype(np.intp)

    seen = np.zeros(_HIGHEST_EIGHTH - _LOWEST_EIGHTH + 1, bool)
    for block in blocks():
        seen[level_of(block)] = True
    seen[0] |= not seen.any()  # an empty array still needs a dictionary
    kept = np.flatnonzero(seen)[-LEVELS:]
    if seen[0]:  # zeros must stay zero, so they take the place of the smallest level kept
        kept[0] = 0
    index_of_level = np.zeros(seen.size, np.uint8)  # the levels not kept share entry 0
    index_of_level[kept] = np.arange(kept.size)
    dictionary = np.where(kept > 0, np.exp2((kept + _LOWEST_EIGHTH) / 8), 0)
    return Codebook(dictionary, lambda magnitudes: index_of_level[level_of(magnitudes)])


def fitted_codebook(blocks: Blocks) -> Codebook:
    """Fit the dictionary so that every row has a small error relative to its own norm.

    The fit minimizes the sum of the rows' squared relative errors. If a row's error is then far
    above the average, or above the worst error under `log2_codebook`, the row's weight is raised
    and the fit is repeated. If no fit is good enough, the result is that of `log2_codebook`.
    """
    fallback = log2_codebook(blocks)
    squares = np.concatenate([_sum_of_squares(block) for block in blocks()] or [np.zeros(0)])
    inverses = np.divide(1, squares, out=np.zeros_like(squares), where=squares > 0)

    def errors(codebook: Codebook) -> np.ndarray:
        """The square of each row's relative error."""
        levels = codebook.dictionary.astype(np.float32)
        found = [_sum_of_squares(levels[codebook.encode(x)] - x) for x in blocks()]
        return np.concatenate(found or [squares]) * inverses

    limit, weights = _MOST_ERROR_OVER_LOG2**2 * errors(fallback).max(initial=0), inverses.copy()
    chosen = fallback._replace(dictionary=_padded(fallback.dictionary))
    for attempt in range(_MAX_ATTEMPTS):
        codebook = _weighted_codebook(blocks, weights)
        found = errors(codebook)
        worst = found.max(initial=0)
        if worst <= limit:
            chosen, limit = codebook, worst
        goal = min(
            limit, _MOST_ERROR_OVER_USUAL**2 * found.sum() / max(np.count_nonzero(squares), 1)
        )
        if worst <= goal or goal == 0:
            break
        # The rows near or past the goal gain a share of all the weight, more at each attempt.
        blame = np.minimum(found / goal, 1) ** 4
        weights += inverses * blame * (4.0**attempt / 64 * squares.size / blame.sum())
    return chosen


def _sum_of_squares(block: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", block, block, dtype=np.float64)


def _padded(levels: np.ndarray) -> np.ndarray:
    return np.pad(levels, (0, LEVELS - levels.size), "edge")


def _weighted_codebook(blocks: Blocks, row_weights: np.ndarray) -> Codebook:
    """Fit the dictionary to a fine histogram of the magnitudes, for a small squared error."""

    def bin_of(magnitudes: np.ndarray) -> np.ndarray:
        """The bits of positive floats ascend as the floats do. Rounding up keeps bin 0 for zero."""
        return (magnitudes.view(np.uint32) + (2**_DROPPED_BITS - 1)) >> _DROPPED_BITS

    counts, sums = np.zeros((2, 2 ** (31 - _DROPPED_BITS)))
    first_row, has_zero = 0, False
    for block in blocks():
        weights = np.repeat(row_weights[first_row : first_row + len(block)], block.shape[1])
        bins = bin_of(block).astype(np.intp).ravel()
        counts += np.bincount(bins, weights, minlength=counts.size)
        sums += np.bincount(bins, weights * block.ravel(), minlength=counts.size)
        first_row += len(block)
        has_zero |= not block.all()
    # Zeros must stay zero, and an empty array still needs a dictionary.
    reserved = [0.0] if has_zero or not counts.any() else []
    used = 1 + np.flatnonzero(counts[1:])
    means = sums[used] / counts[used]
    levels = np.concatenate([reserved, _fit_levels(means, counts[used], LEVELS - len(reserved))])
    index_of_bin = np.zeros(counts.size, np.uint8)
    index_of_bin[used] = np.searchsorted(_midpoints(levels), means)
    return Codebook(_padded(levels), lambda magnitudes: index_of_bin[bin_of(magnitudes)])


def _fit_levels(points: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """At most ``count`` ascending levels with a small squared distance to the weighted points.

    This is Lloyd's algorithm: give each point to its nearest level, move each level to the mean of
    its points, and repeat until nothing moves.
    """
    if points.size <= count:
        return points
    levels = _initial_levels(points, weights, count)
    moments = weights * points
    for _ in range(_MAX_LLOYD_ROUNDS):
        # The points ascend, so each level has a run of them. It stays where it is if that is empty.
        cuts = np.array([0, *np.searchsorted(points, _midpoints(levels)), points.size])
        has_points = np.diff(cuts) > 0
        starts, means = cuts[:-1][has_points], levels.copy()
        means[has_points] = np.add.reduceat(moments, starts) / np.add.reduceat(weights, starts)
        if np.array_equal(means, levels):
            break
        levels = means
    return levels


def _initial_levels(points: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Levels as dense as the cube root of the points' density, which is best for many levels."""
    # The density is taken over quarters of an octave, or one heavy row would count for little.
    quarter = np.unique(np.floor(4 * np.log2(points)), return_inverse=True)[1]
    gaps = np.gradient(points)
    shares = gaps * np.cbrt(np.bincount(quarter, weights) / np.bincount(quarter, gaps))[quarter]
    # A point can use only one level, so cap its share at that and leave the rest to the others.
    for _ in range(count):
        shares = np.minimum(shares, shares.sum() / count)
    cumulative = np.cumsum(shares)
    quantiles = (np.arange(count) + 0.5) * cumulative[-1] / count
    return np.unique(points[np.searchsorted(cumulative, quantiles)])


def _midpoints(levels: np.ndarray) -> np.ndarray:
    return (levels[1:] + levels[:-1]) / 2
