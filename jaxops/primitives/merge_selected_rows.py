"""Summing the values of duplicate rows. The result has the sum of each run, then zeros."""

from collections.abc import Callable
from functools import partial

import jax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._base.rows import masked
from jaxops._base.summation import Summation, Terms
from jaxops._jax.sharding import per_shard, result_type, spec
from jaxops.primitives import add_rows, embedding
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import NATIVE, PALLAS, XLA
from jaxops.primitives.find_runs import plan_sums


def sum_duplicates(
    rows: jax.Array, values: jax.Array, height: int
) -> tuple[jax.Array, jax.Array, Summation]:
    """The distinct rows and their sums, in as many slots, and how they were summed."""
    distinct, summation = plan_sums(rows, Terms(values), height, rows.size)
    return distinct, merge_selected_rows_p(values, summation, slots=rows.size), summation


def _merge_selected_rows_abstract_eval(
    values: ShapedArray, summation: Summation, *, slots: int
) -> ShapedArray:
    run = summation.run
    if summation.picks is None and values.shape[:1] != run.shape:
        raise ValueError(
            f"merge_selected_rows: expected {run.size} values, one for each row, got {values.shape}"
        )
    shape = (slots, *values.shape[1:])
    return result_type(values, shape, values.dtype, (None, *spec(values)[1:]), beside=run)


def _merge_selected_rows_reference(
    values: jax.Array, summation: Summation, *, slots: int
) -> jax.Array:
    """The form that is differentiable in the weights too."""
    live = summation.run_of_each_slot() < slots
    # Masking before the product keeps a NaN in an empty slot out of the weights' derivative.
    terms = summation.terms(values).expand(
        lambda x, picks: masked(live, embedding.read_rows(x, picks))
    )
    plain = Summation(summation.order, summation.run)
    return merge_selected_rows_p(terms, plain, slots=slots).astype(values.dtype)


def _merge_selected_rows_transpose(
    ct: jax.Array, values: ad.UndefinedPrimal, summation: Summation, *, slots: int
) -> tuple[jax.Array, Summation]:
    values_ct = Terms(ct, summation.run_of_each_slot(), summation.weights).expand(
        embedding.read_rows
    )
    if summation.picks is not None:
        values_ct = add_rows.add_to_zeros(
            ad.zeros_like_aval(values.aval), summation.picks, values_ct
        )
    return values_ct.astype(ct.dtype), jax.tree.map(lambda _: None, summation)


def _merge_selected_rows_shard_rule(
    local: Callable[..., jax.Array],
    mesh: AbstractMesh,
    values: jax.Array,
    summation: Summation,
    *,
    slots: int,
) -> jax.Array:
    """Every shard sums its own columns of all the slots."""
    columns = P(None, *spec(values)[1:])
    return per_shard(partial(local, slots=slots), mesh, (columns, P()), columns)(values, summation)


merge_selected_rows_p = define(
    "merge_selected_rows",
    abstract_eval=_merge_selected_rows_abstract_eval,
    implementations=(PALLAS, NATIVE, XLA),
    linear=(0,),
    transpose=_merge_selected_rows_transpose,
    reference=_merge_selected_rows_reference,
    shard=_merge_selected_rows_shard_rule,
)
