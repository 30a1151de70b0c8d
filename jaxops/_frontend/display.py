"""Text and HTML for the containers. The cost of each is bounded, whatever the size of the value."""

from collections.abc import Sequence
from html import escape
from typing import Any

import jax
import numpy as np

_SHOWN = 6  # entries printed from a vector
_SAMPLED = 2**16  # slots read to draw a strip
_BINS = 120
_INK = "#2a78d6"


def selected_rows_text(rows: Any, height: int, value: Any) -> str:
    return f"SelectedRows(rows={_entries(rows)}, height={height}, value={_type(value)})"


def selected_rows_html(rows: Any, height: int, value: Any) -> str:
    facts = {"height": f"{height:,}", "rows": _entries(rows), "value": _type(value)}
    if not _is_readable(rows) or rows.ndim != 1 or rows.dtype.kind not in "iu" or not height:
        return _card("SelectedRows", facts)
    sample = _head(rows, _SAMPLED).astype(np.int64)
    touched = np.unique(sample[(sample >= 0) & (sample < height)])
    scope = f" in the first {_SAMPLED:,} slots" if rows.size > _SAMPLED else ""
    facts["touched"] = f"{touched.size:,} rows ({touched.size / height:.2%}){scope}"
    bins = min(_BINS, height)
    counts = np.bincount(touched * bins // height, minlength=bins)
    return _card("SelectedRows", facts, _bars(counts, "row 0", f"row {height - 1:,}"))


def dense_tensor_text(holder: Any, meta: Any, lod: Sequence[Any]) -> str:
    levels = f", lod={_levels(lod)}" if lod else ""
    return (
        f"DenseTensor({meta.dtype}{list(meta.dims)}, strides={meta.strides}, "
        f"offset={meta.offset}, holder={_type(holder)}{levels})"
    )


def dense_tensor_html(holder: Any, meta: Any, lod: Sequence[Any]) -> str:
    facts = {
        "type": f"{meta.dtype}{list(meta.dims)}, {meta.layout}",
        "strides": f"{meta.strides}, {'' if meta.is_contiguous else 'not '}contiguous",
        "offset": f"{meta.offset:,}",
        "holder": _type(holder),
        "LoD": _levels(lod) if lod else "none",
    }
    return _card("DenseTensor", facts)


def log_quantized_text(codes: Any, dictionary: Any) -> str:
    return f"LogQuantized(codes={_type(codes)}, dict={_type(dictionary)})"


def log_quantized_html(codes: Any, dictionary: Any) -> str:
    facts = {"codes": _type(codes), "dict": _type(dictionary)}
    if _has_type(codes) and _has_type(dictionary):
        item = dictionary.dtype.itemsize
        stored, plain = codes.size + dictionary.size * item, codes.size * item
        facts["size"] = f"{_bytes(stored)}, against {_bytes(plain)} as {dictionary.dtype}"
    if not _is_readable(dictionary) or dictionary.ndim != 1 or not dictionary.size:
        return _card("LogQuantized", facts)
    levels = np.nan_to_num(np.abs(_head(dictionary, 128).astype(np.float64)), posinf=0)
    return _card("LogQuantized", facts, _bars(levels, f"{levels[0]:.3g}", f"{levels[-1]:.3g}"))


def _has_type(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def _is_readable(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer):
        return False
    if isinstance(x, jax.Array):
        return not x.is_deleted() and x.is_fully_addressable
    return isinstance(x, np.ndarray)


def _head(x: Any, count: int) -> np.ndarray:
    with jax.ensure_compile_time_eval():
        whole = x.size <= _SAMPLED or len(getattr(x, "addressable_shards", ())) > 1
        return np.asarray(x if whole else x[:count])[:count]


def _type(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if _has_type(x) else repr(x)


def _entries(x: Any) -> str:
    if not _is_readable(x) or x.ndim != 1:
        return _type(x)
    more = [f"... {x.size:,} in all"] if x.size > _SHOWN else []
    return f"[{', '.join([*map(str, _head(x, _SHOWN)), *more])}]"


def _levels(lod: Sequence[Any]) -> str:
    return f"[{', '.join(map(_entries, lod))}]"


def _bytes(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _bars(heights: np.ndarray, left: str, right: str) -> str:
    width, tallest = 360 / len(heights), heights.max() or 1
    bars = "".join(
        f'<rect x="{i * width:.1f}" y="{28 - size:.1f}" width="{width * 0.9:.1f}" '
        f'height="{size:.1f}" fill="{_INK}"/>'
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
