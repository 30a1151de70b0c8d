"""Text and HTML for the containers. The cost of each is bounded, whatever the size of the value.

`jax.tree.map` can put any object in a container's leaves, so a leaf is not always an array.
"""

import math
from collections.abc import Sequence
from html import escape
from typing import TypeGuard

import jax
import numpy as np

from jaxops._base.log_codes import LEVELS
from jaxops._base.row_codes import RowCodec
from jaxops._base.slices import View
from jaxops._jax.shapes import ShapeAndDtype
from jaxops._jax.tracers import is_readable

_ENTRIES_SHOWN = 6
_SLOTS_SAMPLED = 2**16  # to chart which rows of a SelectedRows are touched
_MAX_BARS = 120
_BAR_COLOR = "#2a78d6"


def selected_rows_text(rows: object, height: object, value: object) -> str:
    return f"SelectedRows(rows={_entries_text(rows)}, height={height}, value={_type_text(value)})"


def selected_rows_html(rows: object, height: int, value: object) -> str:
    facts = {"height": f"{height:,}", "rows": _entries_text(rows), "value": _type_text(value)}
    if not is_readable(rows) or rows.ndim != 1 or rows.dtype.kind not in "iu" or not height:
        return _card("SelectedRows", facts)
    sample = _first_entries(rows, _SLOTS_SAMPLED).astype(np.int64)
    touched = np.unique(sample[(sample >= 0) & (sample < height)])
    scope = f" in the first {_SLOTS_SAMPLED:,} slots" if rows.size > _SLOTS_SAMPLED else ""
    facts["touched"] = f"{touched.size:,} rows ({touched.size / height:.2%}){scope}"
    bins = min(_MAX_BARS, height)
    counts = np.bincount(touched * bins // height, minlength=bins)
    return _card("SelectedRows", facts, _bar_chart(counts, "row 0", f"row {height - 1:,}"))


def dense_tensor_text(holder: object, dtype: np.dtype, view: View, lod: Sequence[object]) -> str:
    levels = f", lod={_lod_text(lod)}" if lod else ""
    return (
        f"DenseTensor({dtype}{list(view.dims)}, strides={view.strides}, "
        f"offset={view.offset}, holder={_type_text(holder)}{levels})"
    )


def dense_tensor_html(
    holder: object, dtype: np.dtype, view: View, layout: str, lod: Sequence[object]
) -> str:
    facts = {
        "type": f"{dtype}{list(view.dims)}, {layout}",
        "strides": f"{view.strides}, {'' if view.is_contiguous else 'not '}contiguous",
        "offset": f"{view.offset:,}",
        "holder": _type_text(holder),
        "LoD": _lod_text(lod) if lod else "none",
    }
    return _card("DenseTensor", facts)


def log_quantized_text(codes: object, dictionary: object) -> str:
    return f"LogQuantized(codes={_type_text(codes)}, dict={_type_text(dictionary)})"


def log_quantized_html(codes: object, dictionary: object) -> str:
    facts = {"codes": _type_text(codes), "dict": _type_text(dictionary)}
    if _has_type(codes) and _has_type(dictionary):
        item = dictionary.dtype.itemsize
        count = math.prod(codes.shape)
        stored, plain = count + math.prod(dictionary.shape) * item, count * item
        facts["size"] = f"{size_text(stored)}, against {size_text(plain)} as {dictionary.dtype}"
    if not is_readable(dictionary) or dictionary.ndim != 1 or not dictionary.size:
        return _card("LogQuantized", facts)
    levels = np.nan_to_num(np.abs(_first_entries(dictionary, LEVELS).astype(np.float64)), posinf=0)
    return _card("LogQuantized", facts, _bar_chart(levels, f"{levels[0]:.3g}", f"{levels[-1]:.3g}"))


def row_quantized_text(data: object, codec: RowCodec) -> str:
    values = _decoded_type_text(data, codec)
    return f"RowQuantized({values}, bits={codec.bits}, data={_type_text(data)})"


def row_quantized_html(data: object, codec: RowCodec) -> str:
    facts = {
        "type": _decoded_type_text(data, codec),
        "bits": str(codec.bits),
        "data": _type_text(data),
    }
    if _has_type(data):
        stored = math.prod(data.shape)
        plain = math.prod(data.shape[:-1]) * codec.width * codec.dtype.itemsize
        facts["size"] = f"{size_text(stored)}, against {size_text(plain)} as {codec.dtype}"
    return _card("RowQuantized", facts)


def _decoded_type_text(data: object, codec: RowCodec) -> str:
    leading = data.shape[:-1] if _has_type(data) else ("?",)
    return f"{codec.dtype}[{', '.join(map(str, (*leading, *codec.row_shape)))}]"


def _has_type(x: object) -> TypeGuard[ShapeAndDtype]:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def _first_entries(x: jax.Array | np.ndarray, count: int) -> np.ndarray:
    # Inside `jit`, slicing even a concrete array would otherwise give a tracer.
    with jax.ensure_compile_time_eval():
        whole = x.size <= _SLOTS_SAMPLED or len(getattr(x, "addressable_shards", ())) > 1
        return np.asarray(x if whole else x[:count])[:count]


def _type_text(x: object) -> str:
    return f"{x.dtype}{list(x.shape)}" if _has_type(x) else repr(x)


def _entries_text(x: object) -> str:
    if not is_readable(x) or x.ndim != 1:
        return _type_text(x)
    more = [f"... {x.size:,} in all"] if x.size > _ENTRIES_SHOWN else []
    return f"[{', '.join([*map(str, _first_entries(x, _ENTRIES_SHOWN)), *more])}]"


def _lod_text(lod: Sequence[object]) -> str:
    return f"[{', '.join(map(_entries_text, lod))}]"


def size_text(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _bar_chart(heights: np.ndarray, left: str, right: str) -> str:
    width, tallest = 360 / len(heights), heights.max() or 1
    bars = "".join(
        f'<rect x="{i * width:.1f}" y="{28 - size:.1f}" width="{width * 0.9:.1f}" '
        f'height="{size:.1f}" fill="{_BAR_COLOR}"/>'
        for i, size in enumerate(2 + 26 * heights / tallest)
        if heights[i]
    )
    return (
        '<svg width="360" height="44" role="img" font-size="11" fill="currentColor">'
        f'<rect width="360" height="28" opacity="0.08"/>{bars}<text y="41">{escape(left)}</text>'
        f'<text x="360" y="41" text-anchor="end">{escape(right)}</text></svg>'
    )


def _card(title: str, facts: dict[str, str], picture: str = "") -> str:
    lines = "".join(
        f'<span style="opacity:0.65">{escape(name)}</span><span>{escape(fact)}</span>'
        for name, fact in facts.items()
    )
    return (
        '<div style="display:inline-block;border:1px solid #8886;border-radius:4px;'
        f'padding:6px 10px;font:13px monospace"><b>{escape(title)}</b>'
        '<div style="display:grid;grid-template-columns:auto 1fr;gap:1px 12px;margin:4px 0">'
        f"{lines}</div>{picture}</div>"
    )
