"""Running a jaxpr with a perturbation added to each lookup, as its `Plan` says.

Perturbations and records share one structure: a dict from equation number to what belongs to a
lookup, or to a tuple of such dicts for sub-jaxprs. Inside ``scan`` each gains a leading axis.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal
from jax.interpreters import ad

from jaxops._base import compat
from jaxops._base.summation import Terms
from jaxops.autodiff import lookups
from jaxops.autodiff.survey import Plan, Site

Nest = dict[int, Any]


@dataclass(frozen=True, eq=False)
class Table:
    """A table, and the casts that are applied to the rows read from it instead of to all of it.

    ``gate`` has the shape of the leading axes that the table stands broadcast to, and says which
    of those copies have a gradient.
    """

    array: jax.Array
    casts: tuple[Any, ...] = ()
    gate: Any = True

    def cast(self, x: jax.Array) -> jax.Array:
        for dtype in self.casts:
            x = lax.convert_element_type(x, dtype)
        return x


def force(x: Any) -> Any:
    return lax.broadcast(x.cast(x.array), np.shape(x.gate)) if isinstance(x, Table) else x


def perturbations(plan: Plan) -> Nest:
    """A zero for the result of each perturbed lookup."""
    return _zeros(plan, lambda eqn, site: ad.zeros_like_aval(eqn.outvars[0].aval))


def run(plan: Plan, inputs: Sequence[Any], deltas: Nest) -> tuple[list[Any], Nest]:
    """The outputs, and a record for each perturbed lookup: whether it ran, and its operands."""
    jaxpr, records = plan.jaxpr, {}
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*plan.consts, *inputs]))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

    for number, eqn in enumerate(jaxpr.eqns):
        action, operands = plan.actions.get(number), read(eqn.invars)
        if action is None:
            results = compat.rebind(eqn, [force(x) for x in operands])
        elif isinstance(action, str):
            results = [_pass_on(action, eqn, operands)]
        elif isinstance(action, Site):
            results = [_look_up(action, operands)]
            if action.perturbed:
                results = [results[0] + deltas[number]]
                gate = jnp.asarray(operands[action.lookup.position].gate)
                records[number] = gate, [force(x) for x in _but_table(action, operands)]
        else:
            with compat.at_source_of(eqn):
                rule = _CALLS[eqn.primitive.name]
                results, records[number] = rule(eqn, action, operands, deltas[number])
        values.update(zip(eqn.outvars, results))
    return read(jaxpr.outvars), records


def gradients(
    plan: Plan, records: Nest, cotangents: Nest, leaves: dict[int, jax.Array], scans: int = 0
) -> Iterator[tuple[int, jax.Array, Terms]]:
    """For each perturbed lookup: the leaf, and the rows and terms of its gradient."""
    for number, record in records.items():
        eqn, action = plan.jaxpr.eqns[number], plan.actions[number]
        if isinstance(action, Site):
            gradient: Any = partial(_gradient, action, leaves[action.leaf])
            for _ in range(scans):
                gradient = jax.vmap(gradient)
            rows, terms = gradient(cotangents[number], *record)
            yield action.leaf, rows, terms
            continue
        depth = scans + (eqn.primitive.name == "scan")
        for parts in zip(action, record, cotangents[number]):
            yield from gradients(*parts, leaves, depth)


def _gradient(
    site: Site, table: jax.Array, ct: jax.Array, ran: jax.Array, others: list[Any]
) -> lookups.Slots:
    position = site.lookup.position
    rows, terms = site.lookup.gradient(site.eqn, ct, *others[:position], table, *others[position:])
    ran = lax.broadcast_in_dim(ran, rows.shape, site.batch_axes) if site.batch else ran
    terms = terms._replace(values=terms.values.astype(table.dtype))
    return jnp.where(ran, rows, table.shape[0]), terms


def _zeros(plan: Plan, for_site: Callable[[Any, Site], Any]) -> Nest:
    nest = {}
    for number, action in plan.actions.items():
        eqn = plan.jaxpr.eqns[number]
        if isinstance(action, Site):
            if action.perturbed:
                nest[number] = for_site(eqn, action)
        elif not isinstance(action, str):
            nest[number] = tuple(_zeros(inner, for_site) for inner in action)
            if eqn.primitive.name == "scan":
                repeat = partial(lax.broadcast, sizes=(eqn.params["length"],))
                nest[number] = jax.tree.map(repeat, nest[number])
    return nest


def _but_table(site: Site, operands: Sequence[Any]) -> list[Any]:
    return [x for i, x in enumerate(operands) if i != site.lookup.position]


def _pass_on(action: str, eqn: Any, operands: list[Any]) -> Table:
    table = operands[-1]
    if action == "cast":
        return replace(table, casts=(*table.casts, eqn.params["new_dtype"]))
    if action == "repeat":
        batch = eqn.params["shape"][: -table.array.ndim]
        axes = eqn.params["broadcast_dimensions"][: -table.array.ndim]
        return replace(table, gate=lax.broadcast_in_dim(table.gate, batch, axes))
    if action == "gate":
        return replace(table, gate=table.gate & operands[0][(..., *[0] * table.array.ndim)])
    if eqn.primitive.name == "copy":
        return table
    return replace(table, array=compat.rebind(eqn, [table.array])[0])


def _look_up(site: Site, operands: list[Any]) -> jax.Array:
    table = operands[site.lookup.position]
    source = table.array if site.lookup.copies else table.cast(table.array)
    found = lookups.read(site.eqn, [source if x is table else force(x) for x in operands])
    return table.cast(found) if site.lookup.copies else found


def _run_to_arrays(plan: Plan, inputs: Sequence[Any], deltas: Nest) -> tuple[list[Any], Nest]:
    outputs, records = run(plan, inputs, deltas)
    return [force(x) for x in outputs], records


def _jit(eqn: Any, plans: tuple[Plan], operands: list[Any], deltas: tuple[Nest]) -> Any:
    outputs, records = run(plans[0], operands, deltas[0])
    return outputs, (records,)


def _checkpoint(eqn: Any, plans: tuple[Plan], operands: list[Any], deltas: tuple[Nest]) -> Any:
    def body(arrays: list[Any], deltas: Nest) -> Any:
        inputs = [old if isinstance(old, Table) else new for old, new in zip(operands, arrays)]
        return _run_to_arrays(plans[0], inputs, deltas)

    prevent_cse = bool(np.any(eqn.params["prevent_cse"]))
    arrays = [None if isinstance(x, Table) else x for x in operands]
    remat = jax.checkpoint(body, prevent_cse=prevent_cse, policy=eqn.params["policy"])
    outputs, records = remat(arrays, deltas[0])
    return outputs, (records,)


def _cond(eqn: Any, plans: tuple[Plan, ...], operands: list[Any], deltas: tuple[Nest, ...]) -> Any:
    def not_run(eqn: Any, site: Site) -> Any:
        return jnp.zeros(site.batch, bool), [
            ad.zeros_like_aval(x.aval) for x in _but_table(site, eqn.invars)
        ]

    def branch(taken: int) -> Any:
        outputs, records = _run_to_arrays(plans[taken], operands[1:], deltas[taken])
        return outputs, tuple(
            records if i == taken else _zeros(plan, not_run) for i, plan in enumerate(plans)
        )

    return lax.switch(operands[0], [partial(branch, i) for i in range(len(plans))])


def _scan(eqn: Any, plans: tuple[Plan], operands: list[Any], deltas: tuple[Nest]) -> Any:
    consts, carry, xs = compat.split_scan_operands(eqn, operands)

    def body(carry: list[Any], step: tuple[list[Any], Nest]) -> Any:
        outputs, records = _run_to_arrays(plans[0], [*consts, *carry, *step[0]], step[1])
        return outputs[: len(carry)], (outputs[len(carry) :], records)

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, xs = [force(x) for x in carry], [force(x) for x in xs]
    carry, (ys, records) = lax.scan(body, carry, (xs, deltas[0]), **options)
    return [*carry, *ys], (records,)


_CALLS: dict[str, Callable[..., Any]] = {
    "jit": _jit,
    "remat2": _checkpoint,
    "cond": _cond,
    "scan": _scan,
}
