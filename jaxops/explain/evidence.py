"""All that is known of a step, for the checks to consult."""

import functools
from dataclasses import dataclass

from jaxops.explain.capture import CapturedStep
from jaxops.explain.compiled import WholeWrite, whole_writes
from jaxops.explain.dataflow import Dataflow
from jaxops.explain.tables import Table


@dataclass
class Evidence:
    """A step, its graph, and its large tables by their position among the arguments."""

    step: CapturedStep
    flow: Dataflow
    tables: dict[int, Table]

    @functools.cached_property
    def whole_writes(self) -> list[WholeWrite]:
        """What XLA makes of the step. It is compiled only if a check asks."""
        return whole_writes(self.step.compile().as_text() or "")
