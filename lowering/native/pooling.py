"""The kernel behind `embedding_bag` and `sequence_pool`: each bag is pooled in registers."""

import math
from collections.abc import Callable

import jax

from jaxops._base.dtypes import accumulator_dtype, saturate_to_int32
from jaxops._base.target import Target
from jaxops.lowering.native.embedding import LOOKAHEAD
from jaxops.lowering.native.runtime import bands
from jaxops.lowering.native.runtime.bands import (
    decode,
    divide,
    filled,
    load,
    multiply,
    repeat,
    store,
)
from jaxops.lowering.native.runtime.buffers import Buffer, prefetch_row
from jaxops.lowering.native.runtime.launch import Words, launch
from jaxops.lowering.native.runtime.vectors import Banding


def _pool_kernel(banding: Banding, mode: str) -> Callable[..., None]:
    band_at, lanes = bands.band_maker(banding), banding.lanes
    combine, neutral = (bands.maximum, -math.inf) if mode == "max" else (bands.add, 0.0)
    by_count, by_root = mode == "mean", mode == "sqrtn"

    def kernel(
        start: int,
        stop: int,
        padding: Buffer,
        ids: Buffer | None,
        offsets: Buffer | None,
        weights: Buffer | None,
        table: Buffer,
        entries: Buffer | None,
        out: Buffer,
    ) -> None:
        padding_idx = padding[0]
        members = table.rows if ids is None else ids.size
        # Traced offsets may be anything. As in `clean_offsets`, they are clipped and never fall.
        if offsets is None:
            end = start * (members // out.rows)
        else:
            end = 0
            for bag in range(start + 1):
                end = max(end, offsets[bag])
            end = min(end, members)

        for bag in range(start, stop):
            first, is_spoiled = end, False
            if offsets is None:
                end += members // out.rows
            else:
                end = min(max(end, offsets[bag + 1]), members)
                is_spoiled = first != offsets[bag] or end != offsets[bag + 1]
            for column in range(0, table.width, lanes):
                band = band_at(column)
                total, count, past_end = filled(out, band, neutral), 0, is_spoiled
                for member in range(first, end):
                    row = member
                    if ids is not None:
                        row = ids[member]
                        if column == 0 and member + LOOKAHEAD < members:
                            prefetch_row(table, ids[member + LOOKAHEAD])
                    if row >= table.rows:
                        past_end = True
                    elif row >= 0 and row != padding_idx:
                        found = decode(load(table, row, band), entries)
                        if weights is None:
                            total = combine(total, found)
                        else:
                            total = combine(total, multiply(found, repeat(weights, member, band)))
                        count += 1
                if past_end or count == 0:
                    total = filled(out, band, math.nan if past_end else 0.0)
                elif by_count or by_root:
                    total = divide(
                        total, filled(out, band, count if by_count else math.sqrt(count))
                    )
                store(out, bag, band, total)

    return kernel


def pool(
    table: jax.Array,
    offsets: jax.Array | None,
    *,
    mode: str,
    target: Target,
    ids: jax.Array | None = None,
    weights: jax.Array | None = None,
    entries: jax.Array | None = None,
    padding_idx: int = -1,
) -> jax.Array:
    """Without ``ids``, pool the rows in order. Without ``offsets``, each row of ids is a bag."""
    width, dtype = math.prod(table.shape[1:]), (table if entries is None else entries).dtype
    members = table if ids is None else ids
    bags = len(members) if offsets is None else offsets.size - 1
    ids, offsets = jax.tree.map(saturate_to_int32, (ids, offsets))
    weights = None if weights is None else weights.astype(accumulator_dtype(dtype))
    (out,) = launch(
        _pool_kernel,
        (Banding.of(width), mode),
        (Words([padding_idx]), ids, offsets, weights, table, entries),
        (jax.ShapeDtypeStruct((bags, *table.shape[1:]), dtype),),
        items=bags,
        elements=table.size if ids is None else ids.size * width,
        target=target,
    )
    return out
