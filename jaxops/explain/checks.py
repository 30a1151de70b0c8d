"""The kinds of fault. A check takes the evidence and a table, and yields its findings."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from jaxops.explain.buffers import compiled_into_a_pass, not_donated
from jaxops.explain.evidence import Evidence
from jaxops.explain.lagging import holds_row_marks, stale_read
from jaxops.explain.passes import dense_gradient, passed_over
from jaxops.explain.report import Finding
from jaxops.explain.tables import Table
from jaxops.explain.traffic import global_batch

Check: TypeAlias = Callable[[Evidence, Table], Iterator[Finding]]
# By the position of the table among the arguments.
FindingsByTable: TypeAlias = dict[int, tuple[Finding, ...]]


def costs(evidence: Evidence) -> FindingsByTable:
    """Why each table costs more than the batch.

    A fault that the traced step shows would also show in the compiled one, so that is consulted
    only for a family of arrays that has none.
    """
    tables = evidence.tables
    # All that a user decides about the marks, and their table does not show, is their donation.
    marks = {i for i, table in tables.items() if holds_row_marks(table)}
    found = {i: _run(evidence, table, not_donated) for i, table in tables.items()}
    others = {i: table for i, table in tables.items() if i not in marks}
    for i, table in others.items():
        found[i] += _run(evidence, table, dense_gradient, passed_over)
    faulty = {x for i, table in tables.items() if found[i] for x in table.family}
    for i, table in others.items():
        if table.value not in faulty:
            found[i] = _run(evidence, table, compiled_into_a_pass)
    return found


def mistakes(evidence: Evidence) -> FindingsByTable:
    """What is no pass over a table, but changes the result, or grows with the devices."""
    return {
        i: _run(evidence, table, stale_read, global_batch) for i, table in evidence.tables.items()
    }


def _run(evidence: Evidence, table: Table, *checks: Check) -> tuple[Finding, ...]:
    return tuple(x for check in checks for x in check(evidence, table))
