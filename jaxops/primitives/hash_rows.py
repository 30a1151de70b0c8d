"""Hashing ``count`` consecutive rows of an array on one device, as `_base.row_hash` defines."""

import numpy as np
from jax.core import ShapedArray

from jaxops._base.row_hash import RowPart
from jaxops._jax.sharding import result_type
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import NATIVE, XLA


def _hash_rows_abstract_eval(
    x: ShapedArray, start: ShapedArray, *, count: int, part: RowPart
) -> ShapedArray:
    return result_type(x, (count, 2), np.uint32)


hash_rows_p = define(
    "hash_rows", abstract_eval=_hash_rows_abstract_eval, implementations=(NATIVE, XLA)
)
