"""Tracing a jaxpr again, as a function of some stacks that are flattened to one table each.

``stack[level, ids]``, ``stack[level][ids]`` and a lookup under ``vmap`` or ``scan`` all become
``table[level * rows + ids]``, which `survey` knows.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from jaxops._base import stacks
from jaxops._jax import control_flow, jaxprs, kinds, primitives
from jaxops._jax.pytrees import PyTree
from jaxops.lookups.hoisting.hoist import hoist_lookups
from jaxops.lookups.stacks import levels
from jaxops.lookups.stacks.levels import Levels
from jaxops.lookups.survey import keeps_table, survey
from jaxops.primitives.embedding import embedding_p
from jaxops.primitives.embedding_bag import embedding_bag_p

_Value: TypeAlias = Levels | jax.Array


class Flattened(NamedTuple):
    """A jaxpr, some of whose stacks have become tables.

    Attributes:
        jaxpr: The jaxpr.
        inputs: Its inputs.
        levels: For each input that was a stack, by position, how many levels it had.
    """

    jaxpr: ClosedJaxpr
    inputs: list[jax.Array]
    levels: dict[int, int]


def flatten_stacks(
    closed: ClosedJaxpr,
    inputs: Sequence[jax.Array],
    candidates: Collection[int],
    hoisted: Collection[int],
    *,
    every_read: bool = False,
) -> Flattened:
    """Flatten those of the ``candidates`` of which the jaxpr then only looks up rows.

    The lookups of the inputs numbered in ``hoisted`` may need `hoist_lookups` for that.
    """
    chosen = [i for i in candidates if _may_be_read_as_a_stack(closed, inputs[i])]
    while chosen:
        found = _flattened(closed, inputs, chosen)
        _, uses = survey(found.jaxpr, chosen, every_read=every_read)
        if needing := uses.not_plainly_read.intersection(hoisted):
            _, uses = survey(
                hoist_lookups(found.jaxpr, found.inputs, needing), chosen, every_read=every_read
            )
        tables = [i for i in chosen if i in uses.looked_up and i not in uses.dense]
        if tables == chosen:
            return found
        chosen = tables
    return Flattened(closed, list(inputs), {})


def _may_be_read_as_a_stack(closed: ClosedJaxpr, x: jax.Array) -> bool:
    """A quick test, which spares a dense layer of this shape from being traced again."""
    if not (stacks.has_stack_shape(x.shape) and stacks.can_flatten(x)):
        return False
    flat = (x.shape[0] * x.shape[1], *x.shape[2:])
    shapes = _shapes_looked_up_in(jaxprs.open_jaxpr(closed)[0].eqns)
    return any(shape[1 - x.ndim :] == x.shape[1:] or shape == flat for shape in shapes)


def _shapes_looked_up_in(eqns: Sequence[JaxprEqn]) -> Iterator[tuple[int, ...]]:
    for eqn in eqns:
        if eqn.primitive in (primitives.gather_p, primitives.dynamic_slice_p):
            yield jaxprs.array_type(eqn.invars[0]).shape
        elif eqn.primitive in (embedding_p.primitive, embedding_bag_p.primitive):
            yield jaxprs.array_type(eqn.invars[1]).shape
        for body in jaxprs_in_params(eqn.params):
            yield from _shapes_looked_up_in(body.eqns)


def _flattened(
    closed: ClosedJaxpr, inputs: Sequence[jax.Array], chosen: Collection[int]
) -> Flattened:
    counts = {i: len(inputs[i]) for i in chosen}

    def run(*arrays: jax.Array) -> list[jax.Array]:
        return _run_body(
            closed,
            [Levels.of_stack(x, counts[i]) if i in counts else x for i, x in enumerate(arrays)],
        )

    flat = [stacks.flattened(x) if i in counts else x for i, x in enumerate(inputs)]
    return Flattened(jax.make_jaxpr(run)(*flat), flat, counts)


def _run_body(closed: jaxprs.AnyJaxpr, inputs: Sequence[_Value]) -> list[jax.Array]:
    return list(map(_as_array, jaxprs.interpret(closed, inputs, _apply)))


def _as_array(x: _Value) -> jax.Array:
    return x.whole() if isinstance(x, Levels) else x


def _apply(_: int, eqn: JaxprEqn, operands: list[_Value]) -> Sequence[_Value]:
    stack = next((x for x in operands if isinstance(x, Levels)), None)
    if stack is None:
        return jaxprs.rebind(eqn, operands)  # type: ignore[arg-type]
    with jaxprs.at_source_of(eqn):
        if eqn.primitive is primitives.jit_p:
            return jaxprs.interpret(eqn.params["jaxpr"], operands, _apply)
        if parts := control_flow.take_apart(eqn):
            return _run_control_flow(*parts, operands)
        if _maps_elements(eqn, operands):
            arrays = [x.table if isinstance(x, Levels) else x for x in operands]
            return [replace(stack, table=jaxprs.rebind(eqn, arrays)[0])]
        return levels.apply(eqn, operands) or jaxprs.rebind(eqn, list(map(_as_array, operands)))


def _maps_elements(eqn: JaxprEqn, operands: Sequence[_Value]) -> bool:
    """Whether an equation does the same to each element, so that the table can take it instead."""
    if eqn.primitive in kinds.PLACEMENTS or not (
        keeps_table(eqn) or eqn.primitive in kinds.ELEMENTWISE
    ):
        return False
    stacked = [x for x in operands if isinstance(x, Levels)]
    has_only_scalars = sum(jaxprs.array_type(x).ndim > 0 for x in eqn.invars) == 1
    return has_only_scalars and (keeps_table(eqn) or stacked[0].is_whole)


def _run_control_flow(
    flow: control_flow.ControlFlow, bodies: Sequence[jaxprs.AnyJaxpr], operands: list[_Value]
) -> list[jax.Array]:
    """A ``scan`` over levels goes over their choices, and its body closes over the table."""
    roles = flow.roles if isinstance(flow, control_flow.Scan) else ()
    scanned = {
        i: x
        for i, (x, role) in enumerate(zip(operands, roles))
        if role == "scanned" and isinstance(x, Levels) and x.choices.ndim
    }

    def run_body(number: int, inputs: Sequence[PyTree], _: None) -> control_flow.Results:
        values = [scanned[i].choosing(x) if i in scanned else x for i, x in enumerate(inputs)]
        return _run_body(bodies[number], values), None

    given = [scanned[i].choices if i in scanned else x for i, x in enumerate(operands)]
    return flow.rebuild(run_body, given, _as_array, None)[0]
