"""Running a jaxpr by its `Plan`, with a perturbation added to the result of each lookup."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import ad

from jaxops._base.codecs import Codec, decoded_type
from jaxops._jax import jaxprs, sharding
from jaxops._jax.control_flow import Checkpoint, ControlFlow, Scan
from jaxops._jax.jaxprs import array_type
from jaxops._jax.pytrees import PyTree
from jaxops.lookups import equations, quantized
from jaxops.lookups.plan import Lookup, Nested, PassOn, Plan
from jaxops.primitives.embedding import embedding_p

# Something for each perturbed lookup of a jaxpr, by the position of its equation. For a `Nested`
# equation it holds a tuple of such dicts, one for each body. A `scan` adds a leading axis.
PerLookup: TypeAlias = dict[int, PyTree]
NestedResult: TypeAlias = tuple[Sequence["Operand"], tuple[PerLookup, ...]]

_LOOKED_UP = "jaxops_looked_up_rows"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class DeferredTable:
    """A table, and the work on all of it that is put off, to be done on the rows that are read.

    Attributes:
        array: The table.
        gate: If the table stands broadcast to leading axes, which of the copies have a gradient.
        casts: The dtypes to cast it to, in order.
        split: Under `sharded_lookups`, how an explicit mesh split it.
        codec: Under `accept_quantized`, how to decode ``array``, which holds codes.
    """

    array: jax.Array
    gate: jax.Array | None = None
    casts: tuple[np.dtype, ...] = field(default=(), metadata={"static": True})
    split: jax.NamedSharding | None = field(default=None, metadata={"static": True})
    codec: Codec | None = None


# What a variable holds. A scalar or a Ref passes for an array.
Operand: TypeAlias = jax.Array | DeferredTable


class Record(NamedTuple):
    """What the gradient of one lookup needs from the forward pass.

    Attributes:
        has_gradient: False in a branch that was not taken, and where the table's gate is shut.
        operands: The operands other than the table.
    """

    has_gradient: jax.Array
    operands: list[jax.Array]


def materialize(x: Operand) -> jax.Array:
    """The array that ``x`` stands for, with the deferred work done on the whole table."""
    if not isinstance(x, DeferredTable):
        return x
    array = equations.cast(quantized.decode_whole(x.array, x.codec), x.casts)
    if x.gate is None:
        return array
    return _gated(lax.broadcast(array, x.gate.shape), x.gate, range(x.gate.ndim))


def perturbations(plan: Plan) -> PerLookup:
    """A zero for each perturbed lookup. It is negative: adding it then changes no sign of zero."""
    return _for_each_lookup(plan, lambda lookup: -_zeros(array_type(lookup.eqn.outvars[0])))


def run(
    plan: Plan, inputs: Sequence[Operand], deltas: PerLookup
) -> tuple[list[Operand], PerLookup]:
    """The outputs of the jaxpr, and a `Record` for each perturbed lookup."""
    records: PerLookup = {}

    def run_equation(number: int, eqn: JaxprEqn, operands: list[Operand]) -> Sequence[Operand]:
        action = plan.actions.get(number)
        if action is None:
            return jaxprs.rebind(eqn, [materialize(x) for x in operands])
        if isinstance(action, PassOn):
            return [_pass_on(action, eqn, operands)]
        results: Sequence[Operand]
        record: Record | tuple[PerLookup, ...] | None
        # The equation may have been traced under a mesh of its own, as in `auto_axes`.
        with jaxprs.at_source_of(eqn):
            delta = jax.tree.map(sharding.to_current_mesh, deltas.get(number))
            if isinstance(action, Lookup):
                results, record = _look_up(action, operands, delta)
            elif action.flow is None:
                results, record = _inline_jit(action, eqn, operands, delta)
            else:
                results, record = _traced_once(action.flow, action.bodies)(operands, delta)
        if record is not None:
            records[number] = jax.tree.map(sharding.to_current_mesh, record)
        return results

    return jaxprs.interpret(plan.closed, inputs, run_equation), records


def _pass_on(action: PassOn, eqn: JaxprEqn, operands: list[Operand]) -> DeferredTable:
    table = cast(DeferredTable, operands[-1])
    rank = decoded_type(table.array, table.codec).ndim
    match action:
        case PassOn.APPLY if table.codec is not None:
            array, codec = quantized.pass_on(eqn, table.array, table.codec)
            return replace(table, array=array, codec=codec)
        case PassOn.APPLY:
            return replace(table, array=jaxprs.rebind(eqn, [table.array])[0])
        case PassOn.SKIP:
            return table
        case PassOn.CAST:
            return replace(table, casts=(*table.casts, eqn.params["new_dtype"]))
        case PassOn.REPEAT:
            batch = eqn.params["shape"][:-rank]
            axes = eqn.params["broadcast_dimensions"][:-rank]
            gate = True if table.gate is None else table.gate
            return replace(table, gate=lax.broadcast_in_dim(gate, batch, axes))
        case PassOn.GATE:
            # The predicate is the same over the whole of each table.
            is_chosen = materialize(operands[0])[(..., *[0] * rank)]
            return replace(table, gate=is_chosen if table.gate is None else table.gate & is_chosen)


def _look_up(
    lookup: Lookup, operands: list[Operand], delta: jax.Array | None
) -> tuple[list[jax.Array], Record | None]:
    position = lookup.rule.table_position
    table = cast(DeferredTable, operands[position])
    arrays = [table.array if i == position else materialize(x) for i, x in enumerate(operands)]
    if table.codec is not None:
        found = quantized.read(table.codec, lookup.eqn, table.casts, *arrays)
    elif table.split is None:
        found = lookup.rule.read(lookup.eqn, table.casts, *arrays)
    else:
        found = equations.read_from_owners(
            table.split, lookup.rule, lookup.eqn, table.casts, *arrays
        )
    if table.gate is not None:  # An enclosing derivative sees the table, and must see the gate.
        found = _gated(found, table.gate, equations.result_axes(lookup.eqn, lookup.batch_axes))
    found = checkpoint_name(found, _LOOKED_UP)
    if delta is None:
        return [found], None
    del arrays[position]
    record = Record(jnp.asarray(True) if table.gate is None else table.gate, arrays)
    return [found + sharding.conform(delta, sharding.aval(found))], record


def _gated(x: jax.Array, gate: jax.Array, axes: Sequence[int]) -> jax.Array:
    """``x``, with a derivative only where ``gate``, which runs along ``axes``, is open."""
    return jnp.where(lax.broadcast_in_dim(gate, x.shape, tuple(axes)), x, lax.stop_gradient(x))


def _for_each_lookup(plan: Plan, make: Callable[[Lookup], PyTree]) -> PerLookup:
    found: PerLookup = {}
    for number, action in plan.actions.items():
        if isinstance(action, Lookup) and action.perturbed:
            found[number] = make(action)
        elif isinstance(action, Nested):
            found[number] = tuple(_for_each_lookup(body, make) for body in action.bodies)
            if isinstance(action.flow, Scan):
                stack = functools.partial(lax.broadcast, sizes=(action.flow.length,))
                found[number] = jax.tree.map(stack, found[number])
    return found


def _zeros(like: ShapedArray) -> jax.Array:
    return ad.zeros_like_aval(sharding.for_current_mesh(like))


def _inline_jit(
    call: Nested, eqn: JaxprEqn, operands: list[Operand], deltas: tuple[PerLookup]
) -> NestedResult:
    """Run the body in line, so that a table may come out of it still deferred."""

    def placed(x: Operand, variable: Var) -> Operand:
        if isinstance(x, DeferredTable) or not isinstance(variable.aval, ShapedArray):
            return x
        is_explicit = variable.aval.sharding.mesh.explicit_axes
        return sharding.conform(x, variable.aval) if is_explicit else x

    (body,) = call.bodies
    outputs, records = run(body, list(map(placed, operands, body.jaxpr.invars)), deltas[0])
    return list(map(placed, outputs, eqn.outvars)), (records,)


@functools.lru_cache(maxsize=256)
def _traced_once(flow: ControlFlow, bodies: tuple[Plan, ...]) -> Callable[..., NestedResult]:
    """The rewritten control flow. A new closure at each eager call would be compiled each time."""
    if isinstance(flow, Checkpoint):
        flow = replace(flow, policy=_saving_looked_up_rows(flow.policy))

    def run_body(
        taken: int, inputs: Sequence[Operand], deltas: tuple[PerLookup, ...]
    ) -> tuple[list[jax.Array], tuple[PerLookup, ...]]:
        """Every branch returns the records of all, and those of the others have no gradient."""
        outputs, records = run(bodies[taken], inputs, deltas[taken])
        all_records = tuple(
            records if i == taken else _for_each_lookup(body, _not_taken)
            for i, body in enumerate(bodies)
        )
        return [materialize(x) for x in outputs], all_records

    def rewritten(operands: list[Operand], deltas: tuple[PerLookup, ...]) -> NestedResult:
        return flow.rebuild(run_body, operands, materialize, deltas)

    return jax.jit(rewritten)


def _not_taken(lookup: Lookup) -> Record:
    others = [x for i, x in enumerate(lookup.eqn.invars) if i != lookup.rule.table_position]
    return Record(jnp.zeros(lookup.table.batch, bool), [_zeros(array_type(x)) for x in others])


def _saving_looked_up_rows(own: Callable[..., bool] | None) -> Callable[..., bool]:
    """A checkpoint's policy, but the looked-up rows are saved, which are the size of the gradient.

    To read them again the backward pass would need the table. An enclosing ``cond`` would then
    return it, and an enclosing ``scan`` stack a copy for each step.
    """
    keep_rows = jax.checkpoint_policies.save_only_these_names(_LOOKED_UP)

    def policy(primitive: Primitive, *args: object, **params: object) -> bool:
        # The derivative of a bag in its weights looks rows up too.
        if primitive is embedding_p.primitive or keep_rows(primitive, *args, **params):
            return True
        return own is not None and own(primitive, *args, **params)

    return policy
