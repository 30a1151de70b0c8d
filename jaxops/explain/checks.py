"""The kinds of fault. A check takes the evidence and a table, and yields its findings."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from jaxops.explain.buffers import compiled_into_a_pass, not_donated
from jaxops.explain.evidence import Evidence
from jaxops.explain.passes import dense_gradient, passed_over
from jaxops.explain.report import Finding
from jaxops.explain.tables import Table

Check: TypeAlias = Callable[[Evidence, Table], Iterator[Finding]]

# Faults that the traced step shows.
CHECKS: tuple[Check, ...] = (not_donated, dense_gradient, passed_over)
# Faults that only the compiled step shows. Any of the others would cause some, so these are looked
# for only in a family of arrays that has none of those.
COMPILED_CHECKS: tuple[Check, ...] = (compiled_into_a_pass,)


def findings(evidence: Evidence) -> dict[int, tuple[Finding, ...]]:
    """Those of each table, by its position among the arguments."""

    def run(checks: tuple[Check, ...], table: Table) -> tuple[Finding, ...]:
        return tuple(dict.fromkeys(x for check in checks for x in check(evidence, table)))

    tables = evidence.tables
    traced = {i: run(CHECKS, table) for i, table in tables.items()}
    faulty = {x for i, table in tables.items() if traced[i] for x in table.family}
    return {
        i: traced[i] if table.value in faulty else run(COMPILED_CHECKS, table)
        for i, table in tables.items()
    }
