"""Running a jaxpr by its `Plan`, with a perturbation added to the result of each lookup."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Primitive, Var
from jax.interpreters import ad

from jaxops._jax import control_flow, jaxprs, primitives, sharding
from jaxops._jax.jaxprs import array_type
from jaxops.autodiff import lookups
from jaxops.autodiff.plan import Lookup, Nested, PassOn, Plan
from jaxops.primitives.embedding import embedding_p

# Something for each perturbed lookup of a jaxpr, by the position of its equation. For a `Nested`
# equation it holds a tuple of such dicts, one for each body. A `scan` adds a leading axis.
PerLookup: TypeAlias = dict[int, Any]
# The value of a variable: an array, a scalar, a Ref or a `DeferredTable`.
Value: TypeAlias = Any
NestedResult: TypeAlias = tuple[list[Value], tuple[PerLookup, ...]]

_LOOKED_UP = "jaxops_looked_up_rows"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class DeferredTable:
    """A table, and the work on all of it that is put off, to be done on the rows that are read.

    Attributes:
        array: The table.
        gate: If the table stands broadcast to leading axes, which of the copies have a gradient.
        casts: The dtypes to cast it to, in order.
    """

    array: jax.Array
    gate: jax.Array | None = None
    casts: tuple[np.dtype, ...] = field(default=(), metadata={"static": True})


class Record(NamedTuple):
    """What the gradient of one lookup needs from the forward pass.

    Attributes:
        has_gradient: False in a branch that was not taken, and where the table's gate is shut.
        operands: The operands other than the table.
    """

    has_gradient: jax.Array
    operands: list[jax.Array]


def materialize(x: Value) -> Value:
    """The array that ``x`` stands for, with the deferred work done on the whole table."""
    if not isinstance(x, DeferredTable):
        return x
    array = lookups.cast(x.array, x.casts)
    if x.gate is None:
        return array
    return _gated(lax.broadcast(array, x.gate.shape), x.gate, range(x.gate.ndim))


def perturbations(plan: Plan) -> PerLookup:
    """A zero for each perturbed lookup. It is negative: adding it then changes no sign of zero."""
    return _for_each_lookup(plan, lambda lookup: -_zeros(array_type(lookup.eqn.outvars[0])))


def run(plan: Plan, inputs: Sequence[Value], deltas: PerLookup) -> tuple[list[Value], PerLookup]:
    """The outputs of the jaxpr, and a `Record` for each perturbed lookup."""
    jaxpr, records = plan.jaxpr, {}
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*plan.consts, *inputs]))

    def read(atoms: Sequence[Var | Literal]) -> list[Value]:
        return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

    for number, eqn in enumerate(jaxpr.eqns):
        action, operands = plan.actions.get(number), read(eqn.invars)
        if action is None:
            results = jaxprs.rebind(eqn, [materialize(x) for x in operands])
        elif isinstance(action, PassOn):
            results = [_pass_on(action, eqn, operands)]
        else:
            record: Record | tuple[PerLookup, ...] | None
            # The equation may have been traced under a mesh of its own, as in `auto_axes`.
            with jaxprs.at_source_of(eqn):
                delta = jax.tree.map(sharding.to_current_mesh, deltas.get(number))
                if isinstance(action, Lookup):
                    results, record = _look_up(action, operands, delta)
                elif action.primitive is primitives.jit_p:
                    results, record = _inline_jit(action, eqn, operands, delta)
                else:
                    results, record = _traced_once(action)(operands, delta)
            if record is not None:
                records[number] = jax.tree.map(sharding.to_current_mesh, record)
        values.update(zip(eqn.outvars, results))
    return read(jaxpr.outvars), records


def _pass_on(action: PassOn, eqn: JaxprEqn, operands: list[Value]) -> DeferredTable:
    table = operands[-1]
    rank = table.array.ndim
    match action:
        case PassOn.APPLY:
            return replace(table, array=jaxprs.rebind(eqn, [table.array])[0])
        case PassOn.SKIP:
            return table
        case PassOn.CAST:
            return replace(table, casts=(*table.casts, eqn.params["new_dtype"]))
        case PassOn.REPEAT:
            batch, axes = (eqn.params[name][:-rank] for name in ("shape", "broadcast_dimensions"))
            gate = True if table.gate is None else table.gate
            return replace(table, gate=lax.broadcast_in_dim(gate, batch, axes))
        case PassOn.GATE:
            return replace(table, gate=table.gate & operands[0][(..., *[0] * rank)])


def _look_up(
    lookup: Lookup, operands: list[Value], delta: jax.Array | None
) -> tuple[list[jax.Array], Record | None]:
    position = lookup.rule.table_position
    table = operands[position]
    arrays = [x.array if i == position else materialize(x) for i, x in enumerate(operands)]
    found = lookup.rule.read(lookup.eqn, table.casts, *arrays)
    if table.gate is not None:  # An enclosing derivative sees the table, and must see the gate.
        found = _gated(found, table.gate, lookups.result_axes(lookup.eqn, lookup.batch_axes))
    found = checkpoint_name(found, _LOOKED_UP)
    if delta is None:
        return [found], None
    del arrays[position]
    record = Record(jnp.asarray(True) if table.gate is None else table.gate, arrays)
    return [found + sharding.conform(delta, sharding.aval(found))], record


def _gated(x: jax.Array, gate: jax.Array, axes: Sequence[int]) -> jax.Array:
    """``x``, with a derivative only where ``gate``, which runs along ``axes``, is open."""
    return jnp.where(lax.broadcast_in_dim(gate, x.shape, tuple(axes)), x, lax.stop_gradient(x))


def _for_each_lookup(plan: Plan, make: Callable[[Lookup], Any]) -> PerLookup:
    found = {}
    for number, action in plan.actions.items():
        if isinstance(action, Lookup) and action.perturbed:
            found[number] = make(action)
        elif isinstance(action, Nested):
            found[number] = tuple(_for_each_lookup(body, make) for body in action.bodies)
            if action.primitive is primitives.scan_p:
                stack = functools.partial(lax.broadcast, sizes=(dict(action.options)["length"],))
                found[number] = jax.tree.map(stack, found[number])
    return found


def _zeros(like: ShapedArray) -> jax.Array:
    return ad.zeros_like_aval(sharding.for_current_mesh(like))


def _inline_jit(
    call: Nested, eqn: JaxprEqn, operands: list[Value], deltas: tuple[PerLookup]
) -> NestedResult:
    """Run the body in line, so that a table may come out of it still deferred."""

    def placed(x: Value, variable: Var) -> Value:
        if isinstance(x, DeferredTable) or not isinstance(variable.aval, ShapedArray):
            return x
        return (
            sharding.conform(x, variable.aval) if variable.aval.sharding.mesh.explicit_axes else x
        )

    (body,) = call.bodies
    outputs, records = run(body, list(map(placed, operands, body.jaxpr.invars)), deltas[0])
    return list(map(placed, outputs, eqn.outvars)), (records,)


@functools.lru_cache(maxsize=256)
def _traced_once(call: Nested) -> Callable[[list[Value], tuple[PerLookup, ...]], NestedResult]:
    """The rewritten control flow. A new closure at each eager call would be compiled each time."""
    return jax.jit(functools.partial(_CONTROL_FLOW[call.primitive], call))


def _run_body(
    plan: Plan, inputs: Sequence[Value], deltas: PerLookup
) -> tuple[list[Value], PerLookup]:
    outputs, records = run(plan, inputs, deltas)
    return [materialize(x) for x in outputs], records


def _checkpoint(call: Nested, operands: list[Value], deltas: tuple[PerLookup]) -> NestedResult:
    """Whatever the policy, the looked-up rows are saved, which are the size of the gradient.

    To read them again the backward pass would need the table. An enclosing ``cond`` would then
    return it, and an enclosing ``scan`` stack a copy for each step.
    """
    options = dict(call.options)
    own = options["policy"]
    keep_rows = jax.checkpoint_policies.save_only_these_names(_LOOKED_UP)

    def policy(primitive: Primitive, *args: Any, **params: Any) -> Any:
        # The derivative of a bag in its weights looks rows up too.
        if primitive is embedding_p.primitive or keep_rows(primitive, *args, **params):
            return True
        return own is not None and own(primitive, *args, **params)

    body = functools.partial(_run_body, call.bodies[0])
    remat = jax.checkpoint(body, prevent_cse=options["prevent_cse"], policy=policy)
    outputs, records = remat(operands, deltas[0])
    return outputs, (records,)


def _cond(call: Nested, operands: list[Value], deltas: tuple[PerLookup, ...]) -> NestedResult:
    """Every branch returns the records of all, and those of the others have no gradient."""

    def not_taken(lookup: Lookup) -> Record:
        others = [x for i, x in enumerate(lookup.eqn.invars) if i != lookup.rule.table_position]
        return Record(jnp.zeros(lookup.table.batch, bool), [_zeros(array_type(x)) for x in others])

    def branch(taken: int) -> NestedResult:
        outputs, records = _run_body(call.bodies[taken], operands[1:], deltas[taken])
        return outputs, tuple(
            records if i == taken else _for_each_lookup(body, not_taken)
            for i, body in enumerate(call.bodies)
        )

    branches = [functools.partial(branch, i) for i in range(len(call.bodies))]
    platforms = dict(call.options)["platforms"]
    if platforms is None:
        return lax.switch(operands[0], branches)
    named = {name: fun for fun, names in zip(branches, platforms) for name in names or ["default"]}
    return lax.platform_dependent(**named)


def _scan(call: Nested, operands: list[Value], deltas: tuple[PerLookup]) -> NestedResult:
    def with_role(role: control_flow.ScanRole) -> list[Value]:
        return [materialize(x) for x, own in zip(operands, call.roles) if own == role]

    def body(carry: list[Value], step: tuple[list[Value], PerLookup]) -> Any:
        changing = {"carry": iter(carry), "scanned": iter(step[0])}
        inputs = [x if r == "constant" else next(changing[r]) for x, r in zip(operands, call.roles)]
        outputs, records = _run_body(call.bodies[0], inputs, step[1])
        return outputs[: len(carry)], (outputs[len(carry) :], records)

    options = dict(call.options)
    steps = with_role("scanned"), deltas[0]
    carry, (stacked, records) = lax.scan(body, with_role("carry"), steps, **options)
    return [*carry, *stacked], (records,)


_CONTROL_FLOW: dict[Primitive, Callable[..., NestedResult]] = {
    primitives.remat_p: _checkpoint,
    primitives.cond_p: _cond,
    primitives.scan_p: _scan,
}
