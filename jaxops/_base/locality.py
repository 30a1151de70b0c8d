"""Which equations are row-local: row ``i`` of their results needs only row ``i`` of a table."""

import jax
from jax.extend.core import JaxprEqn

from jaxops._jax import activations, kinds, primitives
from jaxops._jax.shapes import Dim

_ELEMENTWISE = kinds.ELEMENTWISE | kinds.COPIES
# The parameter of a primitive that says along which axes it works.
_AXES = {
    **dict.fromkeys(kinds.REDUCTIONS, "axes"),
    **dict.fromkeys(kinds.CUMULATIVE | kinds.named("split stack"), "axis"),
    **dict.fromkeys(kinds.named("rev squeeze"), "dimensions"),
    **dict.fromkeys(kinds.named("concatenate sort"), "dimension"),
}


def row_sources(eqn: JaxprEqn) -> list[int] | None:
    """The operands from whose row ``i`` comes row ``i`` of the results. All rows share the others.

    None if the equation is not known to be row-local.
    """
    primitive, params = eqn.primitive, eqn.params
    shape = getattr(eqn.outvars[0].aval, "shape", ()) if eqn.outvars else ()
    if not shape:
        return None
    tall = operands_of_height(eqn, shape[0])
    if primitive in _ELEMENTWISE or activations.elementwise_function(eqn):
        return tall
    if primitive in _AXES:
        return None if 0 in jax.tree.leaves(params[_AXES[primitive]]) else tall
    if primitive is primitives.broadcast_in_dim_p:
        axes = tuple(params["broadcast_dimensions"])
        if 0 not in axes:
            return []
        return tall if axes[0] == 0 else None
    if primitive is primitives.reshape_p:
        return tall if tall and params["dimensions"] is None else None
    if primitive is primitives.transpose_p:
        return tall if params["permutation"][0] == 0 else None
    if primitive is primitives.dot_general_p:
        (contracted, _), (batched, _) = params["dimension_numbers"]
        return [0] if 0 in tall and 0 not in contracted and not batched else None
    return None


def operands_of_height(eqn: JaxprEqn, height: Dim) -> list[int]:
    """The positions of the operands that have this many rows."""
    return [i for i, x in enumerate(eqn.invars) if getattr(x.aval, "shape", ())[:1] == (height,)]
