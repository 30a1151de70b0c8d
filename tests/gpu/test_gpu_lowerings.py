"""The forms that the XLA lowerings take on a GPU. They are plain JAX, so they run anywhere."""

from functools import partial

import jax
import numpy as np
import pytest

import jaxops
from jaxops._base.target import Target
from jaxops.lowering.add_rows import add_rows
from jaxops.lowering.embedding_bag import embedding_bag
from kernel_calls import CALLS, arguments, check

CUDA = Target("cuda")


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [("sum", "float32"), ("mean", "float16"), ("max", "float32"), ("sum", "int8"), ("max", "int8")],
)
def test_bags_of_fixed_length(mode, dtype):
    table = (np.arange(10).reshape(5, 2) - 7).astype(dtype)
    ids = np.array([[0, 2, 2], [1, -1, 1], [3, 1, -4], [0, 5, 0]], np.int32)
    weights = (np.arange(12).reshape(4, 3) % 3 + 1).astype(dtype)
    pool = partial(embedding_bag, mode=mode, padding_idx=1, target=CUDA)
    pooled = jax.jit(pool)(ids, table, None, weights, None)
    first = getattr(np, mode)(table[[0, 2, 2]] * weights[0, :, None], 0)
    past_the_end = [0, 0] if dtype == "int8" else [np.nan, np.nan]
    assert pooled.dtype == dtype
    np.testing.assert_allclose(pooled, [first, [0, 0], table[3], past_the_end], rtol=1e-3)


def test_duplicates_are_summed_by_a_segmented_scan():
    args = arguments(11, 3)
    add = jax.jit(partial(add_rows, merged=False, onto_zeros=False, target=CUDA))
    check("add_rows", add(*args), *args)


def test_the_seed_for_rounding_is_the_same_without_its_kernel():
    args = arguments(300, 100, "bfloat16")
    with jaxops.backend("xla"):
        check("rounding_seed", jax.jit(CALLS["rounding_seed"].run)(*args), *args)
