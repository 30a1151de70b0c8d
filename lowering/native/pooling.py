"""The kernel behind `embedding_bag` and `sequence_pool`: each bag is pooled in registers."""

import math
from contextlib import nullcontext

import jax
from llvmlite import ir

from jaxops._base.codecs import Codec, covering_every_code, decoded_type
from jaxops._base.dtypes import accumulator_dtype, saturate_to_int32
from jaxops._base.target import Target
from jaxops.lowering.native.runtime import vectors
from jaxops.lowering.native.runtime.bands import Band, Lanes, Total, store
from jaxops.lowering.native.runtime.buffers import Buffer
from jaxops.lowering.native.runtime.builder import (
    Int,
    Variable,
    either,
    loop,
    maximum,
    minimum,
    when,
    where,
)
from jaxops.lowering.native.runtime.decoding import decoder
from jaxops.lowering.native.runtime.launch import Words, launch

_OFFSETS_AT_ONCE = 16


def _greatest(offsets: Buffer, count: Int) -> Int:
    """Of zero and the first ``count`` offsets."""
    lanes, covered = _OFFSETS_AT_ONCE, count & -_OFFSETS_AT_ONCE
    band, by_lane = Band(lanes, lanes, 0, lanes), Buffer.scratch(offsets.dtype, lanes)
    total = Total(band, offsets.dtype, 0)
    for first in loop(0, covered, lanes):
        total.include(vectors.maximum, Lanes(offsets.dtype, [offsets.read(first, lanes)]))
    store(by_lane, 0, band, total.get())
    greatest = Variable(0)
    for i in loop(0, lanes):
        greatest.set(maximum(greatest.get(), by_lane[i]))
    for i in loop(covered, count):
        greatest.set(maximum(greatest.get(), offsets[i]))
    return greatest.get()


def _pool_kernel(
    start: Int,
    stop: Int,
    padding: Buffer,
    ids: Buffer | None,
    offsets: Buffer | None,
    weights: Buffer | None,
    table: Buffer,
    codec: Codec | None,
    out: Buffer,
    *,
    width: int,
    mode: str,
) -> None:
    padding_idx, values, whole_row = padding[0], decoder(table, codec), Band.row(width, out.dtype)
    members, dtype = table.rows if ids is None else ids.size, accumulator_dtype(out.dtype)
    columns = values.spare_register_bytes // dtype.itemsize

    def pool_band(bag: Int, first: Int, end: Int, is_spoiled: Int | int, band: Band) -> None:
        total = Total(band, dtype, -math.inf if mode == "max" else 0.0)
        count, is_nan = Variable(end - first), Variable(is_spoiled)

        def keep_maximum(row: Int, weight: ir.Value | None) -> None:
            total.include(vectors.maximum, values.load(row, band), weight)

        with nullcontext(keep_maximum) if mode == "max" else values.summing(total, band) as include:
            for member in loop(first, end):
                row = member if ids is None else ids[member]
                if ids is not None:
                    ahead = minimum(member + values.lookahead(width), members - 1)
                    values.prefetch(ids[ahead], band)
                is_counted = row.is_index_of(table.rows) & (row != padding_idx)
                with either(is_counted) as (then, otherwise):
                    with then:
                        include(row, None if weights is None else weights.read(member))
                    with otherwise:
                        count.add(-1)
                        is_nan.set(where(row >= table.rows, 1, is_nan.get()))
        if mode in ("mean", "sqrtn"):
            size = vectors.convert(vectors.spread(count.get().word, 1), vectors.FLOAT64)
            divisor = size if mode == "mean" else vectors.intrinsic("sqrt", size)
            total.include_in_each_lane(vectors.divide, divisor)
        if mode != "sum":
            with when(count.get() == 0):
                total.set(0.0)
        with when(is_nan.get() == 1):
            total.set(math.nan)
        store(out, bag, band, total.get())

    # Traced offsets may be anything. As in `clean_offsets`, they are clipped and never fall.
    bag_size = members // out.rows
    cursor = Variable(
        start * bag_size if offsets is None else minimum(_greatest(offsets, start + 1), members)
    )
    for bag in loop(start, stop):
        first = cursor.get()
        end, is_spoiled = first + bag_size, Int.of(0)
        if offsets is not None:
            end = minimum(maximum(first, offsets[bag + 1]), members)
            is_spoiled = where((first != offsets[bag]) | (end != offsets[bag + 1]), 1, 0)
        for band in whole_row.split(max(1, columns // whole_row.lanes) * whole_row.lanes):
            pool_band(bag, first, end, is_spoiled, band)
        cursor.set(end)


def pool(
    table: jax.Array,
    offsets: jax.Array | None,
    *,
    mode: str,
    target: Target,
    ids: jax.Array | None = None,
    weights: jax.Array | None = None,
    codec: Codec | None = None,
    padding_idx: int = -1,
) -> jax.Array:
    """Without ``ids``, pool the rows in order. Without ``offsets``, each row of ids is a bag."""
    values = decoded_type(table, codec)
    width, dtype = math.prod(values.shape[1:]), values.dtype
    members = table if ids is None else ids
    bags = len(members) if offsets is None else offsets.size - 1
    ids, offsets = jax.tree.map(saturate_to_int32, (ids, offsets))
    weights = None if weights is None else weights.astype(accumulator_dtype(dtype))
    codec = covering_every_code(codec, nan_past_end=True)
    (out,) = launch(
        _pool_kernel,
        dict(width=width, mode=mode),
        (Words([padding_idx]), ids, offsets, weights, table, codec),
        (jax.ShapeDtypeStruct((bags, *values.shape[1:]), dtype),),
        items=bags,
        elements=table.size if ids is None else ids.size * width,
        target=target,
    )
    return out
