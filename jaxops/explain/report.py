"""What `explain_step` returns."""

from typing import Literal, NamedTuple

import numpy as np

from jaxops.explain import display


class Finding(NamedTuple):
    """One reason why a step costs the whole of a table, or reads rows of it that lag.

    Attributes:
        kind: A short name, such as ``"not donated"``.
        reason: What happens, in words.
        source: The file and line at which it happens, if that is known.
        remedy: What to change.
    """

    kind: str
    reason: str
    source: str | None
    remedy: str


class ArrayReport(NamedTuple):
    """What a step costs for one large array.

    Attributes:
        path: The array, such as ``args[0]['table']``.
        shape: Its shape.
        dtype: Its dtype.
        cost: ``"batch"`` if the step touches only a part of it, else ``"whole"``.
        is_table: Whether it is a table or a table's state. Other arrays, such as the kernel of a
            dense layer, are meant to be used whole.
        findings: For a table, what there is to mend.
    """

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    cost: Literal["batch", "whole"]
    is_table: bool
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """Whether there is nothing to mend."""
        return not self.findings


class StepReport(tuple[ArrayReport, ...]):
    """An `ArrayReport` for each large array, in the order of the step's arguments."""

    __slots__ = ()

    @property
    def ok(self) -> bool:
        """Whether there is nothing to mend in any table, or in its state."""
        return all(entry.ok for entry in self)

    def __repr__(self) -> str:
        return display.report_text(self)

    def _repr_html_(self) -> str:
        return display.report_html(self)
