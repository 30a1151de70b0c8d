"""Sorting the rows of a row-sparse value, and finding its duplicates.

This is apart from `merge_selected_rows` so that the rows never depend on the values: derivatives
then reuse the sort, and ``linear_transpose`` sees the rows as constants.
"""

from collections.abc import Callable
from functools import partial

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._base.summation import Summation, Terms
from jaxops._jax.shapes import Dim
from jaxops._jax.sharding import per_shard, result_type
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import NATIVE, PALLAS, XLA


def plan_sums(
    rows: jax.Array, terms: Terms, height: Dim, slots: Dim
) -> tuple[jax.Array, Summation]:
    """The distinct rows, ascending and padded with ``height``, and how to sum the terms of each.

    ``slots`` is the length of the result. It must be at least the number of distinct rows.
    """
    merged, order, run = find_runs_p(rows, height=height, slots=slots)
    return merged, Summation(order, run, terms.picks, terms.weights, rows)


def _find_runs_abstract_eval(
    rows: ShapedArray, *, height: int, slots: int
) -> tuple[ShapedArray, ...]:
    return tuple(result_type(rows, (n,), rows.dtype) for n in (slots, rows.size, rows.size))


def _find_runs_shard_rule(
    local: Callable[..., tuple[jax.Array, ...]], mesh: AbstractMesh, rows: jax.Array, **params: int
) -> tuple[jax.Array, ...]:
    """Every shard sorts all the rows."""
    return per_shard(partial(local, **params), mesh, (P(),), P())(rows)


find_runs_p = define(
    "find_runs",
    abstract_eval=_find_runs_abstract_eval,
    implementations=(PALLAS, NATIVE, XLA),
    shard=_find_runs_shard_rule,
)
