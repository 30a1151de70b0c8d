"""The lowering rule that every primitive shares: find the target, then trace an implementation."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import jax
from jax.core import ShapedArray
from jax.export import is_symbolic_dim
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, ManualAxisType

from jaxops._base.target import Request, Target
from jaxops._jax import extending, sharding
from jaxops._jax.pytrees import PyTree
from jaxops.primitives.core import batching, dispatch
from jaxops.primitives.core.operator import Call, Operator


def lower(
    op: Operator,
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    *args: ir.Value,
    call: Call,
    **params: object,
) -> Sequence[ir.Value]:
    """Emit one use of ``op``. On an explicit mesh, its shard rule says what each device runs."""
    target = _target(ctx, platform, call)
    mesh = target.mesh
    avals_in, avals_out = _unvarying(ctx.avals_in), _unvarying(ctx.avals_out)
    whole = batching.vmapped(call.flat(partial(_implement, op, target), params), call.levels)

    def flat_implementation(*leaves: jax.Array) -> list[jax.Array]:
        if mesh is None or not mesh.explicit_axes:
            return whole(*leaves)
        if op.shard is not None and not call.levels:
            rest = mesh if _has_automatic_devices(mesh) else None
            local = partial(_implement, op, dataclasses.replace(target, mesh=rest))
            if results := call.flat(partial(op.shard, local, mesh), params)(*leaves):
                return [sharding.reshard(x, sharding.spec(to)) for x, to in zip(results, avals_out)]
        return sharding.automatic(whole, mesh, avals_out)(*leaves)

    ctx = ctx.replace(avals_in=avals_in, avals_out=avals_out)
    # Operands arrive checked, so the user's strictness has nothing left to find.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return mlir.lower_fun(flat_implementation, multiple_results=True)(ctx, *args)


def _unvarying(avals: Sequence[object]) -> list[ShapedArray]:
    """By now each device runs its own program, so what varies between them no longer matters."""
    return [sharding.aval(x).update(manual_axis_type=ManualAxisType()) for x in avals]


def _implement(op: Operator, target: Target, *operands: PyTree, **params: object) -> PyTree:
    """Trace ``op`` for one example, on one shard or on whole arrays."""
    results = op.abstract_eval(*jax.tree.map(jax.typeof, operands), **params)
    name = op.primitive.name.removeprefix("jaxops_")
    request = Request(name, operands, params, jax.tree.leaves(results), target)
    return dispatch.run(op.implementations, request)


def _target(ctx: mlir.LoweringRuleContext, platform: str | None, call: Call) -> Target:
    results = [sharding.aval(x) for x in ctx.avals_out]
    avals = [*map(sharding.aval, ctx.avals_in), *results]
    return Target(
        platform=platform,
        backend=call.backend,
        mesh=_partitioning_mesh(sharding.mesh_of(avals), extending.device_count(ctx)),
        examples=batching.count_examples(call.levels, results),
        symbolic=any(is_symbolic_dim(size) for x in avals for size in x.shape),
        exporting=extending.is_exporting(ctx),
        eager=call.eager,
        offloaded=platform is not None and platform not in extending.module_platforms(ctx),
        device_kind=extending.accelerator_kind(ctx),
    )


def _partitioning_mesh(mesh: AbstractMesh, devices: int) -> AbstractMesh | None:
    """The devices that a call is spread over. The types of its operands need not name them."""
    if mesh.explicit_axes or _has_automatic_devices(mesh):
        return mesh
    return AbstractMesh((devices,), ("devices",)) if devices > 1 else None


def _has_automatic_devices(mesh: AbstractMesh) -> bool:
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
