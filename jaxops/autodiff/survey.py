"""Following the candidate tables through a jaxpr, without running it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Literal

from jaxops._base import compat
from jaxops.autodiff import lookups, mapped_cond

# Primitives whose result is their operand, under another name or placement.
_ALIASES = frozenset({"copy", "name", "pvary"})
_PLACEMENTS = frozenset({"reshard", "sharding_constraint"})
_STOPS = frozenset({"stop_gradient", "jaxops_share_data"})
_OBSERVERS = frozenset({"debug_callback", "debug_print"})


class Handle(NamedTuple):
    """A variable that is a leaf of the parameters, perhaps cast, perhaps with no gradient."""

    leaf: int
    stopped: bool = False
    casts: tuple[Any, ...] = ()
    batch: tuple[int, ...] = ()  # the leading axes that it was broadcast to


class Site(NamedTuple):
    """A lookup of a leaf. Its result is perturbed if the loss has a derivative through it."""

    lookup: lookups.Lookup
    leaf: int
    perturbed: bool
    eqn: Any  # as it reads the leaf itself
    batch: tuple[int, ...]
    batch_axes: tuple[int, ...]  # where the rows have those axes


class Plan(NamedTuple):
    """What to do with the equations of a jaxpr that receive a table, by their number.

    Each is a `Site`, the plans of its sub-jaxprs, or a word if its result is the table again:
    ``"alias"``, ``"cast"``, ``"repeat"``, or ``"gate"``. The other equations run as they are.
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
    jaxpr, _ = compat.open_jaxpr(closed)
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
        jaxpr, consts = compat.open_jaxpr(closed)
        live = _differentiated(jaxpr, live_outputs)
        handles = dict(zip(jaxpr.invars, inputs))

        def read(atoms: Sequence[Any]) -> list[Handle | None]:
            return [None if isinstance(x, Literal) else handles.get(x) for x in atoms]

        actions = {}
        for number, eqn in enumerate(jaxpr.eqns):
            if any(operands := read(eqn.invars)):
                action, results = self.equation(
                    jaxpr, eqn, operands, [x in live for x in eqn.outvars]
                )
                handles.update(zip(eqn.outvars, results))
                if action is not None:
                    actions[number] = action
        return Plan(jaxpr, consts, actions), read(jaxpr.outvars)

    def equation(
        self, jaxpr: Any, eqn: Any, operands: list[Handle | None], live: list[bool]
    ) -> tuple[Any, list[Handle | None]]:
        name = eqn.primitive.name
        if again := _table_again(jaxpr, eqn, operands):
            return again[0], [again[1]]
        if name == "jit":
            plan, results = self.inside(eqn).jaxpr(eqn.params["jaxpr"], operands, live)
            return (plan,), results
        if name in ("remat2", "cond", "scan"):
            return self.control_flow(eqn, operands, live), []
        if site := _site(eqn, operands, any(live)):
            operands = [x for i, x in enumerate(operands) if i != site.lookup.position]
            if not site.lookup.incidental:
                self.findings.looked_up.add(site.leaf)
        if any(live) or _has_effects(eqn):
            self.used_densely(eqn, operands)
        return site, []

    def control_flow(
        self, eqn: Any, operands: list[Handle | None], live: list[bool]
    ) -> tuple[Plan, ...]:
        if eqn.primitive.name == "cond":
            bodies, operands = eqn.params["branches"], operands[1:]
        else:
            bodies = [eqn.params["jaxpr"]]
        if eqn.primitive.name == "scan":
            consts, carry, xs = compat.split_scan_operands(eqn, operands)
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


def _table_again(jaxpr: Any, eqn: Any, operands: list[Handle | None]) -> tuple[str, Handle] | None:
    """The action and the result, if an equation only passes a table on."""
    name, table = eqn.primitive.name, operands[-1]
    if table is None:
        return None
    batch = len(table.batch)
    if name in _ALIASES or (name in _PLACEMENTS and not batch):
        return "alias", table
    if name in _STOPS:
        return "alias", table._replace(stopped=True)
    if name == "convert_element_type" and all(map(_is_float, (*eqn.invars, *eqn.outvars))):
        return "cast", table._replace(casts=(*table.casts, eqn.params["new_dtype"]))
    if name == "broadcast_in_dim" and mapped_cond.repeats_table(eqn, batch):
        rank = eqn.invars[0].aval.ndim - batch
        return "repeat", table._replace(batch=tuple(eqn.params["shape"][:-rank]))
    is_gate = name == "select_n" and operands == [None, table._replace(stopped=True), table]
    return ("gate", table) if is_gate and mapped_cond.selects_examples(eqn, jaxpr, batch) else None


def _site(eqn: Any, operands: list[Handle | None], is_live: bool) -> Site | None:
    position, table = next((i, x) for i, x in enumerate(operands) if x)
    found = mapped_cond.on_one_table(eqn, len(table.batch)) if table.batch else (eqn, ())
    lookup = found and lookups.recognise(found[0], len(table.batch))
    if not found or not lookup or lookup.position != position:
        return None
    return Site(lookup, table.leaf, is_live and not table.stopped, found[0], table.batch, found[1])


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
