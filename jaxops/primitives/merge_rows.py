"""Sorting rows, and summing the values of duplicates.

These are two primitives so that the rows never depend on the values: derivatives then reuse the
sort, and ``linear_transpose`` sees the rows as constants.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._primitive import define
from jaxops._sharding import per_shard, result_type, spec
from jaxops.lowering import merge_rows
from jaxops.primitives.embedding import read_rows


def merge(rows: jax.Array, value: jax.Array, height: int) -> tuple[jax.Array, jax.Array]:
    rows, order, run = find_runs_p(rows, height=height)
    return rows, merge_rows_p(order, run, value)


def _find_infer(rows: ShapedArray, *, height: int) -> tuple[ShapedArray, ...]:
    return (result_type(rows, rows.shape, rows.dtype),) * 3


# No kernel: Triton cannot sort.
find_runs_p = define("find_runs", infer=_find_infer, xla=merge_rows.find_runs)


def _infer(order: ShapedArray, run: ShapedArray, value: ShapedArray) -> ShapedArray:
    if value.shape[:1] != run.shape:
        raise ValueError(
            f"merge_selected_rows: expected {run.size} values, one for each row, got {value.shape}"
        )
    return result_type(value, value.shape, value.dtype, (None, *spec(value)[1:]), beside=run)


def _transpose(ct: jax.Array, order: jax.Array, run: jax.Array, value: Any) -> Any:
    return None, None, read_rows(ct, merge_rows.run_of_each_slot(order, run))


def _shard(local: Callable[..., Any], mesh: AbstractMesh, *operands: jax.Array) -> jax.Array:
    columns = P(None, *spec(operands[2])[1:])
    return per_shard(local, mesh, (P(), P(), columns), columns)(*operands)


merge_rows_p = define(
    "merge_selected_rows",
    infer=_infer,
    xla=merge_rows.merge_rows,
    kernel="merge_rows.merge_rows",
    linear=(2,),
    transpose=_transpose,
    shard=_shard,
)
