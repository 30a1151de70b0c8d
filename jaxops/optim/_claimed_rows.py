"""Reinitializing the rows that a batch claims for one id but that were trained for another.

In most batches, few rows need a reset. So those rows are sorted to the front, and a loop resets
them a chunk at a time. The cost of initializing and writing is then proportional to their number.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.tree_util import keystr

from jaxops._base.rows import scatter_set, take
from jaxops._base.summation import Terms
from jaxops._jax import sharding
from jaxops._jax.pytrees import KeyPath, PyTree
from jaxops.optim._owners import Draw, draws_of, map_tags, name_of, set_tags, tags_of
from jaxops.optim._row_writer import RowArrays, RowWriter, trained_part
from jaxops.primitives.embedding import read_rows
from jaxops.primitives.find_runs import plan_sums
from jaxops.sparse.parts import Parts
from jaxops.tables.ids.claims import Claims, as_stored, owns, too_few_rows

_Carry = tuple[RowArrays, list[jax.Array]]

_OP = "reset_rows"
_MOST_CHUNKS, _LEAST_ELEMENTS_IN_A_CHUNK = 16, 2**15


class _Contested(NamedTuple):
    """The claims whose rows do not yet belong to the ids that claim them.

    Attributes:
        rows: For each claim, its row, or the height if it needs no reset.
        tags: For each claim, its tag.
        order: The indices of the claims, sorted by ``rows``.
        run: For each entry of ``order``, the index of its row among the distinct rows.
        chunk: How many claims each iteration of the loop resets.
    """

    rows: jax.Array
    tags: jax.Array
    order: jax.Array
    run: jax.Array
    chunk: int

    @classmethod
    def among(cls, claims: Claims, stored: jax.Array, table: jax.Array) -> "_Contested":
        rows, tags = (sharding.unsplit(jnp.asarray(x)) for x in (claims.rows, claims.tags))
        is_settled = (rows < 0) | owns(tags, read_rows(stored, rows))
        rows = jnp.where(is_settled, len(table), rows)
        _, summation = plan_sums(rows, Terms(rows), len(table), rows.size)
        least = _LEAST_ELEMENTS_IN_A_CHUNK // max(math.prod(table.shape[1:]), 1) + 1
        devices = sharding.device_count(table, sharding.spec(table)[0])
        chunk = min(rows.size, max(least, rows.size // _MOST_CHUNKS // devices) * devices)
        return cls(rows, tags, summation.order, summation.run, chunk)

    def chunks(self) -> jax.Array:
        return -(-jnp.sum(self.run < self.run.size, dtype=jnp.int32) // self.chunk)

    def part(self, number: jax.Array, height: int) -> tuple[jax.Array, jax.Array]:
        """The distinct rows of a chunk, and their tags. Chunks may overlap, which is harmless."""
        order, run = (
            lax.dynamic_slice_in_dim(x, number * self.chunk, self.chunk)
            for x in (self.order, self.run)
        )
        claims = scatter_set(jnp.full_like(order, -1), run - run[0], order)
        rows = jnp.where(claims < 0, height, take(self.rows, claims))
        return rows, as_stored(take(self.tags, claims))


def reset_claimed_rows(
    opt: optax.GradientTransformation,
    params: PyTree,
    state: PyTree,
    claims: Mapping[KeyPath, Claims],
) -> tuple[PyTree, PyTree]:
    leaves = dict(jax.tree.leaves_with_path(params))
    stored = {path: tags_of(_OP, state, path) for path in claims}
    for path, x in claims.items():
        _check_claims(keystr(path), x, leaves[path], stored[path])
    if not (paths := [path for path, x in claims.items() if x.rows.size]):
        return params, state
    writer, draws = (
        RowWriter(_OP, opt, params, state, paths),
        draws_of(lambda: opt.init(trained_part(params))),
    )
    tags = [jnp.asarray(stored[path]) for path in paths]
    contested = [
        _Contested.among(claims[path], own, table)
        for path, own, table in zip(paths, tags, writer.arrays.tables)
    ]

    def reset_chunk(number: jax.Array, carry: _Carry) -> _Carry:
        (arrays, old_tags), changes, new_tags = carry, [], []
        for path, x, table, old in zip(paths, contested, arrays.tables, old_tags):
            rows, tags = x.part(number, len(table))
            values = _draw_on_all_devices(draws[name_of(path)], tags, table)
            changes.append(Parts(rows, len(table), values, merged=True))
            new_tags.append(set_tags(old, rows, tags))
        return writer.write(arrays, changes), new_tags

    chunks = jnp.stack([x.chunks() for x in contested]).max()
    arrays, tags = lax.fori_loop(jnp.int32(0), chunks, reset_chunk, (writer.arrays, tags))
    written = [Parts(x.rows, len(table), x.rows) for x, table in zip(contested, arrays.tables)]
    params, state = writer.finish(arrays, written)
    return params, map_tags(state, dict(zip(paths, tags)), lambda _, new: new)


def _draw_on_all_devices(draw: Draw, tags: jax.Array, table: jax.Array) -> jax.Array:
    """Run the initializer, sharing the work among the devices that shard the table's rows."""
    axis = sharding.spec(table)[0]
    if not sharding.divides(table, axis, len(tags)):
        return draw(tags, table)
    return sharding.unsplit(draw(sharding.split_like(tags, table, (axis,)), table))


def _check_claims(name: str, claims: Claims, table: jax.Array, stored: jax.Array) -> None:
    if len(stored) != len(table):
        raise ValueError(
            f"{_OP}: the state has owners for {len(stored)} rows, but params{name} has "
            f"{len(table)}. To add rows to a table and its state, use jaxops.optim.grow."
        )
    if len(table) < claims.height:
        raise too_few_rows(_OP, f"params{name}", len(table), claims.height)
    if claims.rows.ndim != 1:
        raise ValueError(
            f"{_OP}: new{name} must be the claims of one batch, got rows of shape "
            f"{claims.rows.shape}. Call it inside the scan or vmap over the batches."
        )
