"""Primitives that hand back their operands' buffers."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxops.lowering.rows import fence
from jaxops.lowering.target import Target


def _define_identity(name: str, *, differentiable: bool) -> Primitive:
    """These compute nothing, so they need none of the backend choice that `define` brings."""
    primitive = Primitive(f"jaxops_{name}")
    primitive.multiple_results = True

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in primals]
        return primitive.bind(*primals), list(tangents) if differentiable else zeros

    primitive.def_impl(lambda *xs: list(xs))
    primitive.def_abstract_eval(lambda *xs: list(xs))
    ad.primitive_jvps[primitive] = jvp
    if differentiable:
        ad.primitive_transposes[primitive] = lambda cts, *xs: list(cts)
    batching.primitive_batchers[primitive] = lambda xs, axes: (primitive.bind(*xs), list(axes))
    mlir.register_lowering(primitive, lambda ctx, *xs: list(xs))
    return primitive


share_data_p = _define_identity("share_data", differentiable=False)
get_tensor_p = _define_identity("get_tensor_from_selected_rows", differentiable=True)

# All operands are computed before any result is used; see `lowering.rows.fence`.
fence_p = _define_identity("fence", differentiable=True)


def _fence_only_what_is_used(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = next(x for x in rest if isinstance(x, JaxprEqn))  # its position varies with the version
    if not any(used):
        return used, None
    return used, eqn.replace(
        invars=[x for x, keep in zip(eqn.invars, used) if keep],
        outvars=[x for x, keep in zip(eqn.outvars, used) if keep],
    )


partial_eval.dce_rules[fence_p] = _fence_only_what_is_used
mlir.register_lowering(fence_p, mlir.lower_fun(lambda *xs: fence(list(xs), Target())))
mlir.register_lowering(
    fence_p, mlir.lower_fun(lambda *xs: fence(list(xs), Target(cpu=True))), platform="cpu"
)
