"""Registering the rules of a primitive, and reading what JAX tells a lowering rule."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

# An operand as a transpose rule gets it: only its type, if its cotangent is wanted.
MaybeLinear: TypeAlias = jax.Array | ad.UndefinedPrimal
# A tangent or a cotangent, which may be a symbolic zero.
Tangent: TypeAlias = jax.Array | ad.Zero
# The results, and the batch axis of each.
Batched: TypeAlias = tuple[Sequence[jax.Array], Sequence[int | None]]
# Which operands are used, and the equation that is left, if any.
Pruned: TypeAlias = tuple[list[bool], JaxprEqn | None]


def register_batching_rule(primitive: Primitive, rule: Callable[..., Batched]) -> None:
    """Make ``vmap`` call ``rule(operands, axes, **params)`` when some operand has a batch axis."""

    def batch(
        _: object, operands: Sequence[jax.Array], axes: Sequence[int | None], **params: object
    ) -> Batched:
        if any(axis is not None for axis in axes):
            return rule(operands, axes, **params)
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results)

    batching.fancy_primitive_batchers[primitive] = batch


def register_dce_rule(primitive: Primitive, rule: Callable[[list[bool], JaxprEqn], Pruned]) -> None:
    """Make JAX call ``rule(used_results, eqn)``. Its own arguments vary with the version."""

    def eliminate(used: list[bool], *rest: object) -> Pruned:
        return rule(used, next(x for x in rest if isinstance(x, JaxprEqn)))

    partial_eval.dce_rules[primitive] = eliminate


def operand_type(x: MaybeLinear) -> ShapedArray:
    return x.aval if isinstance(x, ad.UndefinedPrimal) else jax.typeof(x)


def device_count(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices XLA will partition the computation over (one inside ``shard_map``)."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


def accelerator_kind(ctx: mlir.LoweringRuleContext) -> str | None:
    """The model of the devices that the computation runs on, unless they are CPUs or unknown.

    A mesh names its model. JAX gives the devices themselves only if the program has a callback or
    the like, and says nothing of an array that is simply on one device.
    """
    assigned = getattr(ctx.module_context.axis_context, "device_assignment", None) or ()
    meshes = [x.sharding.mesh for x in ctx.avals_in if isinstance(x, ShapedArray)]
    named = [mesh.abstract_device for mesh in (*meshes, jax.sharding.get_abstract_mesh())]
    devices = (x for x in (*assigned, *named) if x is not None and x.platform != "cpu")
    return next((device.device_kind for device in devices), None)


def is_exporting(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def module_platforms(ctx: mlir.LoweringRuleContext) -> Sequence[str]:
    """What the whole program is for. A part under ``compute_on`` may be lowered for another."""
    return ctx.module_context.platforms
