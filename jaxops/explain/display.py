"""Text and HTML for a report. A finding that several arrays share is shown once."""

import math
import textwrap
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

from jaxops._frontend.display import size_text

if TYPE_CHECKING:
    from jaxops.explain.report import ArrayReport, Finding

_WIDTH = 96
_OTHER_ARRAYS_SHOWN = 4
_FAULT_COLOR = "#d6452a"


def report_text(entries: Sequence["ArrayReport"]) -> str:
    numbers = _numbered_findings(entries)
    shown, rest = _abridged(entries)
    rows = [_cells(entry, numbers) for entry in shown]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [_headline(entries)]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if rest:
        lines.append(f"  {rest}")
    for finding, number in numbers.items():
        lines += ["", f"[{number}] {_title(finding)}"]
        for paragraph in (finding.reason, f"Remedy: {finding.remedy}"):
            wrapped = textwrap.fill(paragraph, _WIDTH, break_on_hyphens=False)
            lines.append(textwrap.indent(wrapped, "    "))
    return "\n".join(lines)


def report_html(entries: Sequence["ArrayReport"]) -> str:
    numbers = _numbered_findings(entries)
    shown, rest = _abridged(entries)
    cells = "".join(
        f'<span style="{"" if entry.ok else f"color:{_FAULT_COLOR}"}">{escape(cell)}</span>'
        for entry in shown
        for cell in _cells(entry, numbers)
    )
    notes = "".join(
        f'<div style="margin-top:6px;max-width:{_WIDTH}ch">'
        f"<b>[{number}] {escape(_title(finding))}</b><br>{escape(finding.reason)}<br>"
        f'<span style="opacity:0.65">Remedy:</span> {escape(finding.remedy)}</div>'
        for finding, number in numbers.items()
    )
    return (
        '<div style="font:13px monospace;padding:6px 10px;border-left:3px solid #8886">'
        f"<b>{escape(_headline(entries))}</b>"
        '<div style="display:grid;grid-template-columns:repeat(4,max-content);gap:1px 16px">'
        f"{cells}</div>{escape(rest)}{notes}</div>"
    )


def _headline(entries: Sequence["ArrayReport"]) -> str:
    if slow := [x for x in entries if x.findings and x.cost == "whole"]:
        arrays = "1 array" if len(slow) == 1 else f"{len(slow)} arrays"
        return f"slow: the step costs the whole of {arrays} ({_total_size(slow)})"
    if not all(x.ok for x in entries):
        return "stale: every table costs only the batch, but the loss reads rows that lag"
    if any(x.is_table for x in entries):
        return "ok: every table costs only the batch"
    return "ok: no argument is a table that is much taller than the batch"


def _numbered_findings(entries: Sequence["ArrayReport"]) -> dict["Finding", int]:
    distinct = dict.fromkeys(finding for entry in entries for finding in entry.findings)
    return {finding: number for number, finding in enumerate(distinct, start=1)}


def _abridged(entries: Sequence["ArrayReport"]) -> tuple[list["ArrayReport"], str]:
    """The entries that get a line each, and a summary of the others."""
    tables = [x for x in entries if x.is_table]
    others = [x for x in entries if not x.is_table]
    if len(others) <= _OTHER_ARRAYS_SHOWN:
        return tables + others, ""
    return tables, f"and {len(others)} large arrays ({_total_size(others)}) that are not tables"


def _cells(entry: "ArrayReport", numbers: dict["Finding", int]) -> tuple[str, ...]:
    verdict = entry.cost if entry.is_table else f"{entry.cost}, not a table"
    if entry.findings:
        verdict += ": " + ", ".join(f"{x.kind} [{numbers[x]}]" for x in entry.findings)
    return entry.path, f"{entry.dtype}{list(entry.shape)}", _total_size([entry]), verdict


def _title(finding: "Finding") -> str:
    return f"{finding.kind}, at {finding.source}" if finding.source else finding.kind


def _total_size(entries: Sequence["ArrayReport"]) -> str:
    return size_text(sum(math.prod(x.shape) * x.dtype.itemsize for x in entries))
