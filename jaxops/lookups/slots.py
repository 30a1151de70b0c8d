"""Collecting the cotangents of a table's lookups into its `SelectedRows` gradient."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.summation import Slots, Terms
from jaxops._jax import sharding
from jaxops._jax.control_flow import Scan
from jaxops.lookups.plan import Lookup, Nested, Plan
from jaxops.lookups.rewrite import PerLookup, Record
from jaxops.primitives.embedding import goes_to_owners, read_rows
from jaxops.sparse.merging import from_slots
from jaxops.sparse.parts import Parts


def sparse_gradients(
    plan: Plan, records: PerLookup, cotangents: PerLookup, tables: Mapping[int, jax.Array]
) -> dict[int, Parts]:
    """The gradient of each of ``tables``, which are keyed by their position among the leaves."""
    return {
        leaf: from_slots(slots, tables[leaf].shape[0], tables[leaf].dtype)
        for leaf, slots in slots_by_table(plan, records, cotangents, tables).items()
    }


def slots_by_table(
    plan: Plan, records: PerLookup, cotangents: PerLookup, tables: Mapping[int, jax.Array]
) -> dict[int, Slots]:
    """The slots of all the lookups of each table, with their duplicates not yet summed."""
    parts: dict[int, list[Slots]] = {leaf: [] for leaf in tables}
    for leaf, slots in _slots_of_lookups(plan, records, cotangents, tables, scan_depth=0):
        parts[leaf].append(_flatten_for(tables[leaf], *slots))
    return {leaf: _slots_of_table(table, parts[leaf]) for leaf, table in tables.items()}


def _slots_of_table(table: jax.Array, parts: list[Slots]) -> Slots:
    if not parts:
        parts = [(jnp.zeros(0, jnp.int32), Terms(jnp.zeros((0, *table.shape[1:]), table.dtype)))]
    # Rows that the loss cast to a wider dtype have a cotangent that the table's may not hold.
    # Such slots are summed first, and rounded once.
    dtype = functools.reduce(_holding_both, (x.values.dtype for _, x in parts), table.dtype)
    parts = [(rows, _cast_terms(terms, dtype)) for rows, terms in parts]
    if any(goes_to_owners(rows, table) for rows, _ in parts):
        rows, values = zip(*(_spread_out(table, *slots) for slots in parts if slots[0].size))
        return sharding.join_within_shards(rows), Terms(sharding.join_within_shards(values))
    joined, terms = _join([_gather_replicas(table, *slots) for slots in parts])
    return sharding.unsplit(joined), terms


def _spread_out(table: jax.Array, rows: jax.Array, terms: Terms) -> tuple[jax.Array, jax.Array]:
    """A row and a value for each slot, split as the table is."""
    axes, values = sharding.spec(table), terms.expand(read_rows).astype(terms.values.dtype)
    if spare := -rows.size % sharding.device_count(table, axes[0]):
        rows = jnp.pad(sharding.unsplit(rows), (0, spare), constant_values=-1)
        values = jnp.pad(sharding.unsplit(values), [(0, spare)] + [(0, 0)] * (values.ndim - 1))
    return sharding.split_like(rows, table, axes[:1]), sharding.split_like(values, table, axes)


def _cast_terms(terms: Terms, dtype: jnp.dtype) -> Terms:
    weights = None if terms.weights is None else terms.weights.astype(accumulator_dtype(dtype))
    return Terms(terms.values.astype(dtype), terms.picks, weights)


def _holding_both(a: jnp.dtype, b: jnp.dtype) -> jnp.dtype:
    if a == b:
        return a
    return max(accumulator_dtype(a), accumulator_dtype(b), key=lambda x: x.itemsize)


def _slots_of_lookups(
    plan: Plan,
    records: PerLookup,
    cotangents: PerLookup,
    tables: Mapping[int, jax.Array],
    scan_depth: int,
) -> Iterator[tuple[int, Slots]]:
    """For each perturbed lookup, its leaf and its slots, with an axis for each enclosing scan."""
    for number, record in records.items():
        action = plan.actions[number]
        if isinstance(action, Lookup):
            slots_of: Callable[[jax.Array, Record], Slots]
            slots_of = functools.partial(_slots_of_lookup, action, tables[action.table.leaf])
            for _ in range(scan_depth):
                slots_of = jax.vmap(slots_of)
            yield action.table.leaf, slots_of(cotangents[number], record)
        elif isinstance(action, Nested):
            depth = scan_depth + isinstance(action.flow, Scan)
            for body in zip(action.bodies, record, cotangents[number]):
                yield from _slots_of_lookups(*body, tables, depth)


def _slots_of_lookup(lookup: Lookup, table: jax.Array, ct: jax.Array, record: Record) -> Slots:
    operands = list(record.operands)
    operands.insert(lookup.rule.table_position, table)
    rows, terms = lookup.rule.gradient(lookup.eqn, lookup.table.casts, ct, *operands)
    has_gradient = record.has_gradient
    if lookup.table.batch:
        has_gradient = lax.broadcast_in_dim(has_gradient, rows.shape, lookup.batch_axes)
    return jnp.where(has_gradient, rows, -1), terms


def _gather_replicas(table: jax.Array, rows: jax.Array, terms: Terms) -> Slots:
    """Gather the slots over the ``shard_map`` axes on which the table is replicated.

    ``jax.grad`` sums over those axes.
    """
    axes = sharding.varying(table, rows, terms)
    slots = jax.tree.map(lambda x: sharding.vary_over(x, axes), (rows, terms))
    if replicated := tuple(sorted(axes - sharding.varying(table))):
        gather = functools.partial(lax.all_gather, axis_name=replicated, to="invarying")
        return _flatten(*jax.tree.map(gather, slots))
    return slots


def _flatten_for(table: jax.Array, rows: jax.Array, terms: Terms) -> Slots:
    """`_flatten`, but slots that can go to the owners of their rows stay on their devices."""
    if terms.picks is not None or not goes_to_owners(rows, table):
        return _flatten(rows, terms)
    axis = sharding.spec(table)[0]
    columns = sharding.without(sharding.spec(table)[1:], sharding.spec(rows))
    values = sharding.split_like(terms.values, rows, sharding.spec(rows) + columns)
    flat = functools.partial(sharding.flatten_split, rank=rows.ndim, axes=axis)
    return flat(rows), Terms(flat(values))


def _flatten(rows: jax.Array, terms: Terms) -> Slots:
    """Rows of any shape and their terms, as one list of slots."""
    rank = rows.ndim
    if rank == 1:
        return rows, terms

    def flat(x: jax.Array) -> jax.Array:
        return sharding.unsplit(x, rank).reshape(math.prod(x.shape[:rank]), *x.shape[rank:])

    if terms.picks is not None:  # Each example picks from its own stretch of the flat values.
        *batch, stretch = terms.values.shape[:rank]
        example = jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(*batch, 1)
        terms = terms._replace(picks=sharding.unsplit(terms.picks, rank) + example * stretch)
    return flat(rows), jax.tree.map(flat, terms)


def _join(parts: Sequence[Slots]) -> Slots:
    """The slots of several lookups of one table, as one list."""
    if len(parts) == 1:
        return parts[0]
    all_terms = [terms for _, terms in parts]
    starts = itertools.accumulate((terms.values.shape[0] for terms in all_terms), initial=0)
    picks, weights = [], []
    for (rows, terms), start in zip(parts, starts):
        wide = accumulator_dtype(terms.values.dtype)
        own_picks = lax.iota(jnp.int32, rows.size) if terms.picks is None else terms.picks
        picks.append(start + own_picks)
        weights.append(jnp.ones(rows.size, wide) if terms.weights is None else terms.weights)

    def concatenate(arrays: Sequence[jax.Array]) -> jax.Array:
        axes = (None, *sharding.spec(arrays[0])[1:])
        return jnp.concatenate([sharding.reshard(x, axes) for x in arrays])

    return concatenate([rows for rows, _ in parts]), Terms(
        concatenate([terms.values for terms in all_terms]),
        concatenate(picks) if any(terms.picks is not None for terms in all_terms) else None,
        concatenate(weights) if any(terms.weights is not None for terms in all_terms) else None,
    )
