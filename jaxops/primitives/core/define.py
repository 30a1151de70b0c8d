"""The one way to define an operator: `define` registers a primitive's rules with JAX."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir, xla

from jaxops._jax import extending
from jaxops.primitives.core import derivatives
from jaxops.primitives.core.lower import lower
from jaxops.primitives.core.operator import Call, Operator


def define(name: str, **rules: Any) -> Operator:
    """Create the primitive ``jaxops_<name>`` from the rules that `Operator` lists."""
    op = Operator(Primitive(f"jaxops_{name}"), **rules)
    primitive = op.primitive
    primitive.multiple_results = True
    primitive.def_impl(partial(_run_eagerly, primitive))
    primitive.def_abstract_eval(lambda *avals, call, **params: op.result_types(avals, call, params))
    ad.primitive_jvps[primitive] = partial(derivatives.jvp, op)
    ad.primitive_transposes[primitive] = partial(derivatives.transpose, op)
    extending.register_batching_rule(primitive, partial(_batch, op))
    mlir.register_lowering(primitive, partial(lower, op, None))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, partial(lower, op, platform), platform=platform)
    return op


def _run_eagerly(
    primitive: Primitive, *operands: jax.Array, call: Call, **params: object
) -> list[jax.Array]:
    eager = Call(call.operands, call.backend, call.levels, eager=True)
    return xla.apply_primitive(primitive, *operands, call=eager, **params)


def _batch(
    op: Operator,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    call: Call,
    **params: object,
) -> tuple[list[jax.Array], list[int]]:
    """Use the operator's own rule if it covers this batching, else record one more level."""
    level = tuple(axis is not None for axis in axes)
    operands = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes)]
    results = []
    if op.batch is not None and not call.levels:
        results = call.flat(partial(op.batch, call.operands.unflatten(level)), params)(*operands)
    if not results:
        call = dataclasses.replace(call, levels=(level, *call.levels))
        results = op.primitive.bind(*operands, call=call, **params)
    return results, [0] * len(results)
