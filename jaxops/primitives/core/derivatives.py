"""The JVP and transpose rules that every primitive shares."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxops._jax import sharding
from jaxops._jax.extending import MaybeLinear, Tangent, operand_type
from jaxops.primitives.core import backend, batching
from jaxops.primitives.core.operator import Call, Operator, Params, Rule


def _reference(op: Operator, operands: Sequence[MaybeLinear], call: Call, params: Params) -> Rule:
    """The operator's differentiable form, on flat operands."""
    if op.reference is None:
        raise NotImplementedError(f"{op.primitive.name} has no derivative in these operands")
    avals = [operand_type(x) for x in operands]
    results = op.result_types(avals, call, params)
    fun = batching.vmapped(call.flat(op.reference, params), call.levels)
    return sharding.automatic(fun, sharding.mesh_of(avals), results)


def _of_only(fun: Rule, operands: Sequence[MaybeLinear], positions: list[int]) -> Rule:
    """``fun`` as a function of the operands at ``positions``, with the others fixed."""

    def call(*chosen: jax.Array) -> list[jax.Array]:
        given = dict(zip(positions, chosen))
        return fun(*(given.get(i, x) for i, x in enumerate(operands)))

    return call


def _linear_leaves(op: Operator, call: Call) -> list[int]:
    """The positions, among the flat operands, of those in which the operator is linear."""
    numbers = call.operands.unflatten(range(call.operands.num_leaves))
    return jax.tree.leaves([numbers[position] for position in op.linear])


def jvp(
    op: Operator,
    primals: Sequence[jax.Array],
    tangents: Sequence[Tangent],
    *,
    call: Call,
    **params: object,
) -> tuple[list[jax.Array], list[Tangent]]:
    """Bind the primitive on the tangents if it is linear in them, else use the reference."""
    results = op.primitive.bind(*primals, call=call, **params)
    active = [i for i, dot in enumerate(tangents) if type(dot) is not ad.Zero]
    active = [i for i in active if _is_inexact(primals[i])]
    linear = _linear_leaves(op, call)
    if not active:
        dots = [None] * len(results)
    elif set(active) <= set(linear):
        bind = partial(op.primitive.bind, call=call, **params | dict(op.tangent_params))
        dots = _of_only(bind, primals, linear)(*(ad.instantiate_zeros(tangents[i]) for i in linear))
    else:
        fun = _of_only(_reference(op, primals, call, params), primals, active)
        _, dots = jax.jvp(fun, [primals[i] for i in active], [tangents[i] for i in active])
    return results, [
        dot if dot is not None and _is_inexact(x) else ad.Zero(jax.typeof(x).to_tangent_aval())
        for x, dot in zip(results, dots)
    ]


def transpose(
    op: Operator, given: Sequence[Tangent], *operands: MaybeLinear, call: Call, **params: object
) -> batching.Cotangents:
    """Use the operator's own rule where it has one, else transpose the reference."""
    unknown = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    if all(type(ct) is ad.Zero for ct in given):
        return [None] * len(operands)
    cotangents = [ad.instantiate_zeros(ct) for ct in given]
    if op.transpose is None or not set(unknown) <= set(_linear_leaves(op, call)):
        fun = _of_only(_reference(op, operands, call, params), operands, unknown)
        _, pullback = jax.vjp(
            fun, *(ad.zeros_like_aval(operand_type(operands[i])) for i in unknown)
        )
        found = dict(zip(unknown, pullback(cotangents)))
        return [found.get(i) for i in range(len(operands))]

    def rule(cotangents: list[jax.Array], *leaves: MaybeLinear) -> batching.Cotangents:
        assert op.transpose is not None
        with backend.choice(call.backend):
            results = op.transpose(*cotangents, *call.operands.unflatten(leaves), **params)
        results = call.operands.flatten_up_to(results)
        return [ct if i in unknown else None for i, ct in enumerate(results)]

    results = batching.transpose(rule, call.levels, cotangents, operands)
    return [
        ct if ct is None else sharding.reshard(ct, sharding.spec(operand_type(x)))
        for x, ct in zip(operands, results)
    ]


def _is_inexact(x: jax.Array) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)
