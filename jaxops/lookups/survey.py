"""Following the candidate tables through a jaxpr, without running it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.ref import AbstractRef

from jaxops._jax import control_flow, jaxprs, kinds, primitives
from jaxops._jax.jaxprs import array_type
from jaxops.lookups import equations, mapped_cond
from jaxops.lookups.plan import Action, Lookup, Nested, PassOn, Plan, TableAlias
from jaxops.primitives.share_data import share_data_p

_STOP_GRADIENTS = frozenset({primitives.stop_gradient_p, share_data_p})
_KEEPING = kinds.COPIES | kinds.PLACEMENTS | _STOP_GRADIENTS

# For each operand or result, the table that it stands for, if any.
Aliases: TypeAlias = Sequence[TableAlias | None]


@dataclass
class LeafUses:
    """How the leaves are used.

    Attributes:
        looked_up: The leaves that have rows looked up.
        sliced: Those from which a run of rows is cut.
        dense: For a leaf that is used densely, the first equation that does so, preceded by
            the calls that lead to it.
    """

    looked_up: set[int] = field(default_factory=set)
    sliced: set[int] = field(default_factory=set)
    dense: dict[int, tuple[JaxprEqn, ...]] = field(default_factory=dict)

    @property
    def not_plainly_read(self) -> set[int]:
        """The leaves that have some use other than a lookup by ids."""
        return self.sliced.union(self.dense)


def survey(
    closed: jaxprs.AnyJaxpr, leaves: Collection[int], *, every_read: bool = False
) -> tuple[Plan, LeafUses]:
    """Follow the inputs numbered ``leaves`` through a jaxpr whose first output is the loss."""
    uses = LeafUses()
    jaxpr, _ = jaxprs.open_jaxpr(closed)
    aliases = {i: TableAlias(i, every_read=every_read) for i in leaves}
    inputs = [aliases.get(i) for i in range(len(jaxpr.invars))]
    live = [i == 0 for i in range(len(jaxpr.outvars))]
    plan, _ = _Surveyor(uses, ()).follow_jaxpr(closed, inputs, live)
    return plan, uses


def survey_reads(closed: jaxprs.AnyJaxpr, tables: Collection[int]) -> Plan:
    """The plan for only running a jaxpr whose inputs numbered ``tables`` are tables."""
    jaxpr, _ = jaxprs.open_jaxpr(closed)
    inputs = [TableAlias(i) if i in tables else None for i in range(len(jaxpr.invars))]
    surveyor = _Surveyor(LeafUses(), (), only_reads=True)
    return surveyor.follow_jaxpr(closed, inputs, [False] * len(jaxpr.outvars))[0]


@dataclass
class _Surveyor:
    """The walk, at the depth of ``calls``. A value is live if the loss has a derivative in it."""

    uses: LeafUses
    calls: tuple[JaxprEqn, ...]
    only_reads: bool = False

    def follow_jaxpr(
        self, closed: jaxprs.AnyJaxpr, inputs: Aliases, live_outputs: Sequence[bool]
    ) -> tuple[Plan, Aliases]:
        jaxpr, _ = jaxprs.open_jaxpr(closed)
        live = set() if self.only_reads else _live_variables(jaxpr, live_outputs)
        actions = {}

        def follow(number: int, eqn: JaxprEqn, operands: Aliases) -> Aliases:
            results: Aliases = []
            if any(operands):
                live_results = [x in live for x in eqn.outvars]
                action, results = self.follow_equation(jaxpr, eqn, operands, live_results)
                if action is not None:
                    actions[number] = action
            return results or [None] * len(eqn.outvars)

        outputs = jaxprs.interpret(closed, inputs, follow, constant=lambda atom, value: None)
        plan = Plan(jaxpr, tuple(inputs), tuple(live_outputs), self.only_reads, closed, actions)
        return plan, outputs

    def follow_equation(
        self, jaxpr: Jaxpr, eqn: JaxprEqn, operands: Aliases, live: list[bool]
    ) -> tuple[Action | None, Aliases]:
        """What to do with an equation that gets a table, and its results if any is a table."""
        if passed := _passed_on(jaxpr, eqn, operands):
            action, table = passed
            return action, [table]
        if eqn.primitive is primitives.jit_p:
            plan, results = self.inside(eqn).follow_jaxpr(eqn.params["jaxpr"], operands, live)
            return Nested(None, (plan,)), results
        if parts := control_flow.take_apart(eqn):
            return self.follow_control_flow(eqn, *parts, operands, live), []
        if self.only_reads and (loop := control_flow.take_apart_while(eqn)):
            return self.follow_while(eqn, *loop, operands), []
        if lookup := _as_lookup(eqn, operands, any(live)):
            operands = [x for i, x in enumerate(operands) if i != lookup.rule.table_position]
            kind = self.uses.sliced if lookup.rule.is_slicing else self.uses.looked_up
            kind.add(lookup.table.leaf)
        self.note_dense_use(eqn, operands, any(live) or _has_effects(eqn))
        return lookup, []

    def follow_control_flow(
        self,
        eqn: JaxprEqn,
        flow: control_flow.ControlFlow,
        bodies: Sequence[jaxprs.AnyJaxpr],
        operands: Aliases,
        live: list[bool],
    ) -> Nested:
        """Tables may enter the bodies. One that a body returns, carries or scans over is dense."""
        if isinstance(flow, control_flow.Cond):
            operands = operands[1:]
        elif isinstance(flow, control_flow.Scan):
            constants, carried = flow.roles.count("constant"), flow.roles.count("carry")
            changing = operands[constants:]
            reaches_loss = any(live) or _has_effects(eqn)
            self.note_dense_use(eqn, changing, reaches_loss)
            operands = [*operands[:constants], *[None] * len(changing)]
            live = [reaches_loss] * carried + live[carried:]
        plans = []
        for body in bodies:
            plan, results = self.inside(eqn).follow_jaxpr(body, operands, live)
            for result, is_live in zip(results, live):
                self.note_dense_use(eqn, [result], is_live)
            plans.append(plan)
        return Nested(flow, tuple(plans))

    def follow_while(
        self,
        eqn: JaxprEqn,
        loop: control_flow.While,
        bodies: Sequence[jaxprs.AnyJaxpr],
        operands: Aliases,
    ) -> Nested:
        *constants, carry = loop.split(operands)
        plans = []
        for body, own in zip(bodies, constants):
            live = [False] * len(jaxprs.open_jaxpr(body)[0].outvars)
            plans.append(self.inside(eqn).follow_jaxpr(body, [*own, *[None] * len(carry)], live)[0])
        return Nested(loop, tuple(plans))

    def inside(self, eqn: JaxprEqn) -> "_Surveyor":
        return _Surveyor(self.uses, (*self.calls, eqn), self.only_reads)

    def note_dense_use(self, eqn: JaxprEqn, operands: Aliases, reaches_loss: bool) -> None:
        for x in operands:
            if x and x.counts(reaches_loss):
                self.uses.dense.setdefault(x.leaf, (*self.calls, eqn))


def keeps_table(eqn: JaxprEqn) -> bool:
    """Whether the result is still the table, if the one operand is."""
    return eqn.primitive in _KEEPING or _is_float_cast(eqn)


def _is_float_cast(eqn: JaxprEqn) -> bool:
    return eqn.primitive is primitives.convert_element_type_p and all(
        jnp.issubdtype(array_type(x).dtype, jnp.floating) for x in (*eqn.invars, *eqn.outvars)
    )


def _passed_on(jaxpr: Jaxpr, eqn: JaxprEqn, operands: Aliases) -> tuple[PassOn, TableAlias] | None:
    """The action and the result, if an equation only passes a table on."""
    primitive, table = eqn.primitive, operands[-1]
    if table is None:
        return None
    batch_rank = len(table.batch)
    if primitive in (primitives.copy_p, primitives.name_p):
        return PassOn.SKIP, table
    if primitive is primitives.pvary_p or (primitive in kinds.PLACEMENTS and not batch_rank):
        return PassOn.APPLY, table
    if primitive in _STOP_GRADIENTS:
        return PassOn.APPLY, table._replace(stopped=True)
    if _is_float_cast(eqn):
        return PassOn.CAST, table._replace(casts=(*table.casts, eqn.params["new_dtype"]))
    if primitive is primitives.broadcast_in_dim_p:
        if mapped_cond.repeats_table(eqn, batch_rank):
            table_rank = array_type(eqn.invars[0]).ndim - batch_rank
            return PassOn.REPEAT, table._replace(batch=tuple(eqn.params["shape"][:-table_rank]))
    elif primitive is primitives.select_n_p:
        is_gate = list(operands) == [None, table._replace(stopped=True), table]
        if is_gate and mapped_cond.selects_examples(eqn, jaxpr, batch_rank):
            return PassOn.SKIP if table.every_read else PassOn.GATE, table
    return None


def _as_lookup(eqn: JaxprEqn, operands: Aliases, is_live: bool) -> Lookup | None:
    position, table = next((i, x) for i, x in enumerate(operands) if x)
    unbatched = mapped_cond.on_one_table(eqn, len(table.batch)) if table.batch else (eqn, ())
    if unbatched is None:
        return None
    eqn, batch_axes = unbatched
    rule = equations.rule_for(eqn, len(table.batch))
    if rule is None or rule.table_position != position:
        return None
    if table.every_read:
        eqn = equations.with_gradient_where_read(eqn)
    return Lookup(rule, table, table.counts(is_live), eqn, batch_axes)


def _live_variables(jaxpr: Jaxpr, live_outputs: Sequence[bool]) -> set[Var]:
    """The variables through which the loss may have a derivative. Too many is safe."""
    live: set[Var] = set()

    def mark(atoms: Sequence[Var | Literal]) -> None:
        live.update(x for x in atoms if not isinstance(x, Literal) and not _is_discrete(x))

    mark([x for x, is_live in zip(jaxpr.outvars, live_outputs) if is_live])
    for eqn in reversed(jaxpr.eqns):
        reaches_loss = any(x in live for x in eqn.outvars) or _has_effects(eqn)
        if reaches_loss and eqn.primitive not in _STOP_GRADIENTS:
            mark(eqn.invars)
    return live


def _has_effects(eqn: JaxprEqn) -> bool:
    """Whether a value may leave by a way other than the results, such as through a Ref."""
    if eqn.effects:
        return eqn.primitive not in kinds.OBSERVERS
    return any(isinstance(x.aval, AbstractRef) for x in eqn.invars)


def _is_discrete(variable: Var) -> bool:
    return hasattr(variable.aval, "dtype") and not jnp.issubdtype(variable.aval.dtype, jnp.inexact)
