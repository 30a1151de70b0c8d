"""All that is known of a step, for the checks to consult."""

import functools
from dataclasses import dataclass

import jax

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
    def compiled(self) -> jax.stages.Compiled:
        """What XLA makes of the step. It is compiled only if a check asks."""
        return self.step.compile()

    @functools.cached_property
    def whole_writes(self) -> list[WholeWrite]:
        return whole_writes(self.compiled.as_text() or "", len(self.step.arguments))
