"""Following the candidate tables through a jaxpr, without running it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Literal

from jaxops import _compat
from jaxops.autodiff import lookups

# Primitives whose result is their operand, under another name or placement.
_ALIASES = frozenset({"copy", "name", "pvary", "reshard", "sharding_constraint"})
_STOPS = frozenset({"stop_gradient", "jaxops_share_data"})
_OBSERVERS = frozenset({"debug_callback", "debug_print"})


class Handle(NamedTuple):
    """A variable that is a leaf of the parameters, perhaps cast, perhaps with no gradient."""

    leaf: int
    stopped: bool = False


class Site(NamedTuple):
    """A lookup of a leaf. Its result is perturbed if the loss has a derivative through it."""

    lookup: lookups.Lookup
    leaf: int
    perturbed: bool


class Plan(NamedTuple):
    """What to do with the equations of a jaxpr that receive a table, by their number.

    Each is a `Site`, the plans of its sub-jaxprs, or ``"cast"`` or ``"alias"`` if its result is
    the table again. The other equations run as they are.
    """

    jaxpr: Any
    consts: list[Any]
    actions: dict[int, Any]


@dataclass
class Findings:
    """Which leaves are looked up, and for some the first equation that uses them densely."""

    looked_up: set[int] = field(default_factory=set)
    # The equation, preceded by the calls that lead to it.
    dense: dict[int, tuple[Any, ...]] = field(default_factory=dict)


def survey(closed: Any, leaves: Sequence[int]) -> tuple[Plan, Findings]:
    """Follow the inputs numbered ``leaves`` through a jaxpr whose first output is the loss."""
    findings = Findings()
    jaxpr, _ = _compat.open_jaxpr(closed)
    inputs = [Handle(i) if i in leaves else None for i in range(len(jaxpr.invars))]
    live = [i == 0 for i in range(len(jaxpr.outvars))]
    plan, _ = _Surveyor(findings, ()).jaxpr(closed, inputs, live)
    return plan, findings


@dataclass
class _Surveyor:
    findings: Findings
    calls: tuple[Any, ...]

    def jaxpr(
        self, closed: Any, inputs: Sequence[Handle | None], live_outputs: Sequence[bool]
    ) -> tuple[Plan, list[Handle | None]]:
        jaxpr, consts = _compat.open_jaxpr(closed)
        live = _differentiated(jaxpr, live_outputs)
        handles = dict(zip(jaxpr.invars, inputs))

        def read(atoms: Sequence[Any]) -> list[Handle | None]:
            return [None if isinstance(x, Literal) else handles.get(x) for x in atoms]

        actions = {}
        for number, eqn in enumerate(jaxpr.eqns):
            if any(operands := read(eqn.invars)):
                action, results = self.equation(eqn, operands, [x in live for x in eqn.outvars])
                handles.update(zip(eqn.outvars, results))
                if action is not None:
                    actions[number] = action
        return Plan(jaxpr, consts, actions), read(jaxpr.outvars)

    def equation(
        self, eqn: Any, operands: list[Handle | None], live: list[bool]
    ) -> tuple[Any, list[Handle | None]]:
        name = eqn.primitive.name
        if name in _ALIASES:
            return "alias", operands
        if name in _STOPS:
            return "alias", [x and x._replace(stopped=True) for x in operands]
        if name == "convert_element_type" and all(map(_is_float, (*eqn.invars, *eqn.outvars))):
            return "cast", operands
        if name == "jit":
            plan, results = self.inside(eqn).jaxpr(eqn.params["jaxpr"], operands, live)
            return (plan,), results
        if name in ("remat2", "cond", "scan"):
            return self.control_flow(eqn, operands, live), []
        action, lookup = None, lookups.recognise(eqn)
        if lookup and (table := operands[lookup.position]):
            action = Site(lookup, table.leaf, any(live) and not table.stopped)
            operands = [x for i, x in enumerate(operands) if i != lookup.position]
            if not lookup.incidental:
                self.findings.looked_up.add(table.leaf)
        if any(live) or _has_effects(eqn):
            self.used_densely(eqn, operands)
        return action, []

    def control_flow(
        self, eqn: Any, operands: list[Handle | None], live: list[bool]
    ) -> tuple[Plan, ...]:
        if eqn.primitive.name == "cond":
            bodies, operands = eqn.params["branches"], operands[1:]
        else:
            bodies = [eqn.params["jaxpr"]]
        if eqn.primitive.name == "scan":
            consts, carry, xs = _compat.split_scan_operands(eqn, operands)
            reaches_loss = any(live) or _has_effects(eqn)
            if reaches_loss:
                self.used_densely(eqn, carry + xs)
            operands = consts + [None] * len(carry + xs)
            live = [reaches_loss] * len(carry) + live[len(carry) :]
        plans = []
        for body in bodies:
            plan, results = self.inside(eqn).jaxpr(body, operands, live)
            self.used_densely(eqn, [x for x, is_live in zip(results, live) if is_live])
            plans.append(plan)
        return tuple(plans)

    def inside(self, eqn: Any) -> "_Surveyor":
        return _Surveyor(self.findings, (*self.calls, eqn))

    def used_densely(self, eqn: Any, operands: Sequence[Handle | None]) -> None:
        for x in operands:
            if x and not x.stopped:
                self.findings.dense.setdefault(x.leaf, (*self.calls, eqn))


def _differentiated(jaxpr: Any, live_outputs: Sequence[bool]) -> set[Any]:
    """The variables through which the loss may have a derivative. Too many is safe."""
    live: set[Any] = set()

    def mark(atoms: Sequence[Any]) -> None:
        live.update(x for x in atoms if not isinstance(x, Literal) and not _is_discrete(x))

    mark([x for x, is_live in zip(jaxpr.outvars, live_outputs) if is_live])
    for eqn in reversed(jaxpr.eqns):
        reaches_loss = any(x in live for x in eqn.outvars) or _has_effects(eqn)
        if reaches_loss and eqn.primitive.name not in _STOPS:
            mark(eqn.invars)
    return live


def _has_effects(eqn: Any) -> bool:
    """Whether a value may leave by a way other than the results, such as through a Ref."""
    return bool(eqn.effects) and eqn.primitive.name not in _OBSERVERS


def _is_float(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.floating)


def _is_discrete(atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and not jnp.issubdtype(atom.aval.dtype, jnp.inexact)
