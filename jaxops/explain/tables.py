"""Telling tables and their state from ordinary weights and batches.

Values that are computed row for row from one another form a family: a table, its dense gradient,
its moments, its average. A family is a table's if ids choose a small part of its rows.
"""

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass

from jaxops._jax import kinds, primitives
from jaxops.explain.accesses import Touch
from jaxops.explain.dataflow import Dataflow, StepValue, Use, reachable, uses_of, versions_of
from jaxops.explain.stacks import stacked_lookups

# Ids that choose more than this share of an array cost about as much as a pass over it.
_LARGEST_SHARE = 0.5
PRODUCTS = frozenset({primitives.dot_general_p, primitives.conv_general_dilated_p})
# These may add a padding row, or cut it off.
_RESIZING = kinds.named("concatenate pad slice")


@dataclass(frozen=True)
class Table:
    """An input of the step that should cost no more than the rows that the batch names.

    Attributes:
        number: Its position among the inputs.
        value: The input.
        versions: The values that hold its buffer.
        family: The values that have a row for each of its rows.
        output: The position of the output that replaces it, if the step returns it.
    """

    number: int
    value: StepValue
    versions: set[StepValue]
    family: set[StepValue]
    output: int | None


def find_tables(flow: Dataflow) -> dict[int, Table]:
    """The tables and their state, by their position among the inputs."""
    versions = [versions_of(x) for x in flow.inputs]
    outputs = _replacements(flow, versions)
    trained = {x for i in outputs for x in versions[i]}
    relatives = _relatives(flow, trained)
    families: dict[StepValue, set[StepValue]] = {}
    candidates = []
    for i, value in enumerate(flow.inputs):
        if value not in families:
            family = reachable([value], relatives.__getitem__)
            families.update(dict.fromkeys(family, family))
        candidates.append(Table(i, value, versions[i], families[value], outputs.get(i)))
    stacks = {x.value for x in candidates if lookups_in_stack(x)}
    return {x.number: x for x in candidates if _is_table(x) or _follows(x, stacks)}


def lookups_in_stack(table: Table) -> list[Use]:
    """Those of a stack of tables that the step returns, if they choose a small part of it."""
    lookups = [] if table.output is None else stacked_lookups(table.value, table.versions)
    return lookups if _are_small([x.access.elements for x in lookups]) else []


def same_rows(use: Use) -> list[StepValue]:
    """The results of an operation that have a row for each row of this operand."""
    if use.successor is not None:
        return [use.successor]
    if use.access.touch is not Touch.WHOLE or not use.operand.shape:
        return []
    operation, height = use.operation, use.operand.shape[0]
    if operation.primitive in PRODUCTS or _changes_first_axis(use):
        return []
    resizes = operation.primitive in _RESIZING

    def is_as_tall(x: StepValue) -> bool:
        return height / 2 < x.shape[0] < 2 * height if resizes else x.shape[0] == height > 1

    return [x for x in operation.results if x.shape and is_as_tall(x)]


def projected_rows(use: Use) -> list[StepValue]:
    """The result of ``operand @ matrix``, if this is such a use."""
    if use.operation.primitive is not primitives.dot_general_p or use.position != 0:
        return []
    return [x for x in use.operation.results if x.shape[:1] == use.operand.shape[:1]]


def descendants(values: Iterable[StepValue]) -> set[StepValue]:
    """``values``, and what is computed from them row for row."""
    return reachable(values, lambda x: (y for use in x.uses for y in same_rows(use)))


def _changes_first_axis(use: Use) -> bool:
    """Whether the operation has no rows in common with its operand, whatever the shapes are."""
    operation = use.operation
    if operation.primitive is primitives.transpose_p:
        return operation.calls[-1].params["permutation"][0] != 0
    if operation.primitive is primitives.broadcast_in_dim_p:
        return operation.calls[-1].params["broadcast_dimensions"][0] != 0
    return any(x.touch in (Touch.READ, Touch.WRITE) for x in operation.accesses if x.elements)


def _replacements(flow: Dataflow, versions: list[set[StepValue]]) -> dict[int, int]:
    """For each input that the step returns, changed or not, the position of that output."""
    found: dict[int, int] = {}
    free = dict(enumerate(flow.outputs))
    for candidates in (versions.__getitem__, lambda i: descendants(versions[i])):
        for i, value in enumerate(flow.inputs):
            if i in found or not value.shape:
                continue
            own = candidates(i)
            matches = (n for n, x in free.items() if x in own and x.shape == value.shape)
            if (position := next(matches, None)) is not None:
                found[i] = position
                del free[position]
    return found


def _relatives(flow: Dataflow, trained: set[StepValue]) -> dict[StepValue, list[StepValue]]:
    relatives = collections.defaultdict(list)
    for use in uses_of({x for operation in flow.operations for x in operation.operands}):
        is_projected = use.operand in trained and _projects_rows(use)
        for result in use.operation.results if is_projected else same_rows(use):
            relatives[use.operand].append(result)
            relatives[result].append(use.operand)
    return relatives


def _projects_rows(use: Use) -> bool:
    """Whether this is ``(table @ matrix)[ids]``."""
    versions = (y for x in projected_rows(use) for y in versions_of(x))
    return any(x.access.rows for x in uses_of(versions))


def _is_table(table: Table) -> bool:
    own = uses_of(table.versions)
    of_family = uses_of(table.family)
    if _are_small([x.access.rows for x in own]):
        return True
    if table.output is not None and _are_small([x.access.elements for x in own]):
        return True
    # A batch, too, may have some of its rows picked out, once layers have been applied to all.
    if table.output is None and any(x.operation.primitive in PRODUCTS for x in of_family):
        return False
    reads = [x.access.rows for x in of_family if x.access.touch is Touch.READ]
    if table.output is not None and all(x is None for x in reads):
        # A gradient that does not depend on the rows leaves no lookup, only its transpose.
        return _are_small([x.access.rows for x in of_family])
    return _are_small(reads)


def _follows(table: Table, stacks: set[StepValue]) -> bool:
    """Whether it is one of some stacks of tables, or state for one."""
    return table.output is not None and not table.family.isdisjoint(stacks)


def _are_small(shares: Iterable[float | None]) -> bool:
    return max((x for x in shares if x is not None), default=math.inf) <= _LARGEST_SHARE
