"""Finding the weights that a Keras optimizer decays.

``exclude_from_weight_decay`` has no public counterpart that reads the choice back. So the
optimizer's own update is traced, to see which of the new weights depend on ``weight_decay``.
"""

from collections.abc import Sequence

import jax
from jax.extend.core import Literal

from jaxops._jax import jaxprs
from jaxops._jax.pytrees import PyTree


def decayed_variables(optimizer: PyTree, variables: Sequence[PyTree]) -> list[bool]:
    """Whether each of the ``variables`` that ``optimizer`` was built on has weight decay."""
    strength = optimizer.weight_decay

    def update(traced_strength: jax.Array, own: PyTree, weights: PyTree) -> PyTree:
        optimizer.weight_decay = traced_strength
        try:
            return optimizer.stateless_apply(own, weights, weights)[0]
        finally:
            optimizer.weight_decay = strength

    closed = jax.make_jaxpr(update)(1.0, types_of(optimizer.variables), types_of(variables))
    jaxpr, _ = jaxprs.open_jaxpr(closed)
    dependent = {jaxpr.invars[0]}
    for eqn in jaxpr.eqns:
        if any(x in dependent for x in eqn.invars if not isinstance(x, Literal)):
            dependent.update(eqn.outvars)
    return [x in dependent for x in jaxpr.outvars]


def types_of(variables: Sequence[PyTree]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in variables]
