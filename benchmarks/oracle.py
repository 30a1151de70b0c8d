"""Checking several steps of a contender against NumPy, before it is timed."""

import numpy as np

from benchmarks.workload import EPS, RATES

STEPS = 3


def expected_rows(name, data, *, dense=False, steps_ahead=0):
    """The rows that the first steps touch, and their values after them, in float64.

    With ``dense``, Adam moves every row at every step. Paddle corrects its bias one step ahead.
    """
    rows, slots = np.unique(data.batches[:STEPS], return_inverse=True)
    table, y = np.float64(data.table[rows]), np.float64(data.y)
    first, second = np.zeros((2, *table.shape))
    offsets = np.arange(len(y) + 1) if data.offsets is None else data.offsets
    bag = np.repeat(np.arange(len(y)), np.diff(offsets))
    for count, ids in enumerate(slots.reshape(STEPS, -1), 1 + steps_ahead):
        found, grad = np.zeros_like(y), np.zeros_like(table)
        np.add.at(found, bag, table[ids])
        np.add.at(grad, ids, 2 * (found - y)[bag])
        at = slice(None) if dense else np.unique(ids)
        move = g = grad[at]
        if name == "adagrad":
            second[at] += g**2
            move = g / (np.sqrt(second[at]) + EPS)
        if name == "adam":
            first[at], second[at] = 0.9 * first[at] + 0.1 * g, 0.999 * second[at] + 0.001 * g**2
            move = first[at] / (1 - 0.9**count) / (np.sqrt(second[at] / (1 - 0.999**count)) + EPS)
        table[at] -= RATES[name] * move
    return rows, table


def check(who, step, read, start, expected):
    """Take the first steps, and compare how far each element moved."""
    for _ in range(STEPS):
        step()
    rows, values = expected
    moved, should = np.float64(np.asarray(read())[rows]) - start[rows], values - start[rows]
    # Where a gradient nearly cancels, rounding decides the direction of an adaptive step.
    wrong = ~(np.abs(moved - should) <= 2e-3 * np.abs(should) + 2e-3 * np.median(np.abs(should)))
    assert wrong.mean() < 1e-4, f"{who}: {wrong.mean():.2%} of the elements moved wrongly"
