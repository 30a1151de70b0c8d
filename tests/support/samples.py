"""Inputs that the tests of several operators share."""

import numpy as np

import oracles
from harness import normal
from jaxops import SelectedRows

DTYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
DTYPES += ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"]
DTYPES += ["complex64", "complex128"]


def random_index(rng, shape):
    index = []
    for n in shape:
        bounds = [None if rng.random() < 0.6 else int(rng.integers(-n - 2, n + 2)) for _ in "ab"]
        step = int(rng.choice([1, 1, 1, -1, 2, -2, 3, 13, -17]))
        index.append(int(rng.integers(-n, n)) if rng.random() < 0.15 else slice(*bounds, step))
    if rng.random() < 0.3:
        index[rng.integers(len(index))] = ...
    if rng.random() < 0.3:
        index.insert(rng.integers(len(index) + 1), None)
    return tuple(index)


def example(seed=0, row=(3,)):
    """A value with duplicates and with NaN in its empty slots, and the array it stands for."""
    rng = np.random.default_rng(seed)
    rows, value = np.array([4, -1, 0, 4, 9, 5]), normal(rng, 6, *row)
    value[[1, 4, 5]] = np.nan
    return SelectedRows(rows, 5, value), oracles.to_dense(rows, 5, value)
