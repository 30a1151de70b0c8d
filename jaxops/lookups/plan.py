"""What `survey` tells `rewrite` to do with the equations of a jaxpr that receive a table."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from jaxops._jax.control_flow import ControlFlow
from jaxops._jax.jaxprs import AnyJaxpr
from jaxops.lookups.equations import LookupRule


class TableAlias(NamedTuple):
    """What is known of a variable that stands for a leaf of the parameters.

    Attributes:
        leaf: The position of the leaf among those that are differentiated.
        stopped: Whether it has been through ``stop_gradient``.
        casts: The dtypes that it has been cast to, in order.
        batch: The leading axes that it has been broadcast to.
        every_read: Whether all its uses count, and not only those that have a gradient.
    """

    leaf: int
    stopped: bool = False
    casts: tuple[np.dtype, ...] = ()
    batch: tuple[int, ...] = ()
    every_read: bool = False

    def counts(self, reaches_loss: bool) -> bool:
        """Whether a use of the table counts, given whether the loss has a derivative in it."""
        return self.every_read or (reaches_loss and not self.stopped)


class PassOn(enum.Enum):
    """An equation whose result stands for the same table as its last operand."""

    APPLY = enum.auto()  # It is free or unavoidable, so it is run on the whole table.
    SKIP = enum.auto()  # A copy, which nothing needs.
    CAST = enum.auto()  # Put off until rows have been read.
    REPEAT = enum.auto()  # A broadcast to leading axes; see `mapped_cond`.
    GATE = enum.auto()  # A choice between the table and its `stop_gradient`; see there too.


class Lookup(NamedTuple):
    """An equation that reads rows of a table.

    Attributes:
        rule: How it does so.
        table: The table, as the equation received it.
        perturbed: Whether the loss may have a derivative through its result.
        eqn: The equation, changed to read the table without its batch axes.
        batch_axes: Which axes of the looked-up rows those batch axes are.
    """

    rule: LookupRule
    table: TableAlias
    perturbed: bool
    eqn: JaxprEqn
    batch_axes: tuple[int, ...]


class Nested(NamedTuple):
    """A ``jit``, ``checkpoint``, ``cond`` or loop. Equal ones compute the same function.

    Attributes:
        flow: How to make it again, or None for a ``jit``, which is run in line.
        bodies: The plan of its jaxpr, or of each branch.
    """

    flow: ControlFlow | None
    bodies: tuple["Plan", ...]


Action: TypeAlias = PassOn | Lookup | Nested


@dataclass(frozen=True)
class Plan:
    """A jaxpr, and an action for each equation that does not run as it is.

    The first four fields decide the actions, so plans are compared by those alone.

    Attributes:
        jaxpr: The jaxpr.
        inputs: Which of its inputs are tables.
        live_outputs: Which of its outputs the loss may have a derivative through.
        only_reads: Whether it is only to be run, with no lookup perturbed.
        closed: The jaxpr with its constants.
        actions: By the position of the equation.
    """

    jaxpr: Jaxpr
    inputs: tuple[TableAlias | None, ...]
    live_outputs: tuple[bool, ...]
    only_reads: bool
    closed: AnyJaxpr = field(compare=False)
    actions: dict[int, Action] = field(compare=False)
