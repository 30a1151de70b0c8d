"""The one way to define an operator: `define` ties a primitive to all of its rules."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import ManualAxisType

from jaxops import _backend, _compat, _dispatch, _mapped, _sharding

Rule = Callable[..., Any]


def define(name: str, **rules: Any) -> "Operator":
    """Create the primitive ``jaxops_<name>`` from the rules that `Operator` lists."""
    operator = Operator(Primitive(f"jaxops_{name}"), **rules)
    primitive = operator.primitive
    primitive.multiple_results = True
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(partial(_infer, operator))
    ad.primitive_jvps[primitive] = partial(_jvp, operator)
    ad.primitive_transposes[primitive] = partial(_transpose, operator)
    batching.primitive_batchers[primitive] = partial(_batch, operator)
    mlir.register_lowering(primitive, partial(_lower, operator, None))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, partial(_lower, operator, platform), platform=platform)
    return operator


@dataclass(frozen=True)
class Operator:
    """A primitive and its rules. Calling it binds the primitive.

    An operand is an array, None or a tuple of arrays. Every rule is written for one example, and
    takes the operands by position and the hashable parameters by keyword.

    Attributes:
        infer: Checks the operand types and returns the result type, or a tuple of them.
        xla: The lowering, which also takes ``target``.
        kernel: ``"module.function"`` in ``kernels_gpu``, if there is a kernel.
        linear: The positions of the operands in which the operator is jointly linear. The JVP
            then binds the same primitive on their tangents.
        tangent_params: Parameters to override in that JVP.
        transpose: ``(cotangent, *operands)`` to one cotangent or None for each operand.
        reference: A differentiable function equal to the operator. It supplies the derivatives
            that ``linear`` and ``transpose`` do not.
        batch: ``(mapped, *operands)`` to the result, for batchings that the plain primitive
            already covers, else None. Batch axes are in front; ``mapped`` says who has one.
        shard: ``(local, mesh, *operands)`` to the result on an explicit mesh, where ``local``
            runs the kernel or lowering on one shard. If absent or None, XLA partitions ``xla``.
    """

    primitive: Primitive
    infer: Rule
    xla: Rule
    kernel: str | None = None
    linear: tuple[int, ...] = ()
    tangent_params: tuple[tuple[str, Any], ...] = ()
    transpose: Rule | None = None
    reference: Rule | None = None
    batch: Rule | None = None
    shard: Rule | None = None

    def __call__(self, *operands: Any, **params: Any) -> Any:
        leaves, tree = jax.tree.flatten(operands)
        # Operands that vary over different shard_map axes would pass here and fail in grad.
        if jax.sharding.get_abstract_mesh().manual_axes:
            axes = _sharding.varying(leaves)
            leaves = [_sharding.vary_over(x, axes) for x in leaves]
        call = Call(tree, _backend.choice.value, ())
        results = self.primitive.bind(*leaves, call=call, **params)
        return results[0] if len(results) == 1 else tuple(results)


@dataclass(frozen=True)
class Call:
    """The parameter that all our primitives share."""

    operands: Any  # the structure of the operands
    backend: str
    levels: _mapped.Levels

    def flat(self, rule: Rule, params: dict[str, Any]) -> Callable[..., list[Any]]:
        """``rule`` from flat operands to flat results."""

        def call(*leaves: Any) -> list[Any]:
            with _backend.choice(self.backend):
                return jax.tree.leaves(rule(*self.operands.unflatten(leaves), **params))

        return call

    def __str__(self) -> str:
        return f"{self.backend}{f' mapped={self.levels}' if self.levels else ''}"

    __repr__ = __str__


def _infer(op: Operator, *avals: ShapedArray, call: Call, **params: Any) -> list[ShapedArray]:
    return _mapped.infer(call.flat(op.infer, params), call.levels, avals)


def _reference(op: Operator, operands: Sequence[Any], call: Call, params: Any) -> Rule:
    if op.reference is None:
        raise NotImplementedError(f"{op.primitive.name} has no derivative in these operands")
    avals = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in operands]
    results = _infer(op, *avals, call=call, **params)
    fun = _mapped.vmapped(call.flat(op.reference, params), call.levels)
    return _sharding.automatic(fun, _sharding.mesh_of(avals), results)


def _of_only(fun: Rule, operands: Sequence[Any], positions: list[int]) -> Rule:
    """``fun`` as a function of the operands at ``positions``, with the others fixed."""

    def call(*chosen: Any) -> Any:
        given = dict(zip(positions, chosen))
        return fun(*(given.get(i, x) for i, x in enumerate(operands)))

    return call


def _linear_leaves(op: Operator, call: Call) -> list[int]:
    numbers = call.operands.unflatten(range(call.operands.num_leaves))
    return jax.tree.leaves([numbers[position] for position in op.linear])


def _jvp(
    op: Operator, primals: Sequence[Any], tangents: Sequence[Any], *, call: Call, **params: Any
) -> tuple[list[Any], list[Any]]:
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


def _transpose(
    op: Operator, cotangents: list[Any], *operands: Any, call: Call, **params: Any
) -> list[Any]:
    unknown = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    if all(type(ct) is ad.Zero for ct in cotangents):
        return [None] * len(operands)
    cotangents = [ad.instantiate_zeros(ct) for ct in cotangents]
    if op.transpose is None or not set(unknown) <= set(_linear_leaves(op, call)):
        fun = _of_only(_reference(op, operands, call, params), operands, unknown)
        _, pullback = jax.vjp(fun, *(ad.zeros_like_aval(operands[i].aval) for i in unknown))
        found = dict(zip(unknown, pullback(cotangents)))
        return [found.get(i) for i in range(len(operands))]

    def rule(cotangents: list[Any], *leaves: Any) -> list[Any]:
        assert op.transpose is not None
        with _backend.choice(call.backend):
            results = op.transpose(*cotangents, *call.operands.unflatten(leaves), **params)
        results = call.operands.flatten_up_to(results)
        return [ct if i in unknown else None for i, ct in enumerate(results)]

    results = _mapped.transpose(rule, call.levels, cotangents, operands)
    return [
        ct if ct is None else _sharding.reshard(ct, _sharding.spec(x.aval))
        for x, ct in zip(operands, results)
    ]


def _batch(
    op: Operator, operands: Sequence[Any], axes: Sequence[int | None], *, call: Call, **params: Any
) -> tuple[list[Any], list[int]]:
    level = tuple(axis is not None for axis in axes)
    operands = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes)]
    results = []
    if op.batch is not None and not call.levels:
        results = call.flat(partial(op.batch, call.operands.unflatten(level)), params)(*operands)
    if not results:
        call = dataclasses.replace(call, levels=(level, *call.levels))
        results = op.primitive.bind(*operands, call=call, **params)
    return results, [0] * len(results)


def _lower(
    op: Operator, platform: str | None, ctx: Any, *args: Any, call: Call, **params: Any
) -> Any:
    site = _dispatch.Site.of(ctx, op.primitive.name, call.backend, platform, bool(call.levels))
    mesh = site.mesh
    # By now each device runs its own program, so what varies between them no longer matters.
    avals_in, avals_out = (
        [x.update(manual_axis_type=ManualAxisType()) for x in avals]
        for avals in (ctx.avals_in, ctx.avals_out)
    )
    whole = call.flat(partial(_dispatch.run, site, op.xla, op.kernel), params)
    whole = _mapped.vmapped(whole, call.levels)

    def implementation(*leaves: Any) -> list[Any]:
        if mesh is None or not mesh.explicit_axes:
            return whole(*leaves)
        if op.shard is not None and not call.levels:
            rest = mesh if any(mesh.shape[axis] > 1 for axis in mesh.auto_axes) else None
            local = partial(_dispatch.run, dataclasses.replace(site, mesh=rest), op.xla, op.kernel)
            if results := call.flat(partial(op.shard, local, mesh), params)(*leaves):
                return [
                    _sharding.reshard(x, _sharding.spec(to)) for x, to in zip(results, avals_out)
                ]
        return _sharding.automatic(whole, mesh, avals_out)(*leaves)

    ctx = ctx.replace(avals_in=avals_in, avals_out=avals_out)
    # Operands arrive checked, so the user's strictness has nothing left to find.
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        _compat.without_triton_deprecation() if platform == "cuda" else nullcontext(),
    ):
        return mlir.lower_fun(implementation, multiple_results=True)(ctx, *args)


def _is_inexact(x: jax.Array) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)
