"""Defining a primitive that hands back its operands' buffers."""

from collections.abc import Sequence

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jaxops._jax import extending


def define_identity(name: str, *, differentiable: bool) -> Primitive:
    """Create ``jaxops_<name>``. It computes nothing, so it needs no choice of back end."""
    primitive = Primitive(f"jaxops_{name}")
    primitive.multiple_results = True

    def jvp(
        primals: Sequence[jax.Array], tangents: Sequence[extending.Tangent]
    ) -> tuple[list[jax.Array], Sequence[extending.Tangent]]:
        zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in primals]
        return primitive.bind(*primals), list(tangents) if differentiable else zeros

    primitive.def_impl(lambda *xs: list(xs))
    primitive.def_abstract_eval(lambda *xs: list(xs))
    ad.primitive_jvps[primitive] = jvp
    if differentiable:
        ad.primitive_transposes[primitive] = lambda cts, *xs: list(cts)
    extending.register_batching_rule(primitive, lambda xs, axes: (primitive.bind(*xs), list(axes)))
    mlir.register_lowering(primitive, lambda ctx, *xs: list(xs))
    return primitive
