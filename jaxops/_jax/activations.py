"""Recognising the elementwise functions of ``jax.nn`` that have a derivative of their own."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from jaxops._jax import jaxprs, primitives
from jaxops._jax.jaxprs import array_type


def elementwise_function(eqn: JaxprEqn) -> Callable[..., jax.Array] | None:
    """The function that an equation calls, if it is one of those.

    Such a derivative is traced for one shape, so for another the function must be called again.
    """
    if eqn.primitive is not primitives.custom_jvp_call_p:
        return None
    shapes = [shape for x in eqn.invars if (shape := getattr(x.aval, "shape", ()))]
    if shapes != [array_type(x).shape for x in eqn.outvars] or _transposes(eqn):  # under vmap
        return None
    return _functions_by_definition().get(_definition(eqn))


@functools.cache
def _functions_by_definition() -> dict[str, Callable[..., jax.Array]]:
    def definition_within(activation: Callable[[jax.Array], jax.Array]) -> str:
        eqn = primitives.equations_of(activation)[-1]
        while eqn.primitive is primitives.jit_p:
            eqn = _opened(eqn.params["jaxpr"]).eqns[-1]
        return _definition(eqn)

    return {
        definition_within(jax.nn.relu): jax.nn.relu,
        definition_within(jax.nn.relu6): jax.nn.relu6,
        definition_within(jax.nn.softplus): jnp.logaddexp,
    }


def _definition(eqn: JaxprEqn) -> str:
    """The name, file and line of the function under a ``custom_jvp``."""
    return _opened(eqn.params["call_jaxpr"]).debug_info.func_src_info


def _transposes(eqn: JaxprEqn) -> bool:
    if (body := jaxprs.callee(eqn)) is not None:
        return any(map(_transposes, _opened(body).eqns))
    return eqn.primitive is primitives.transpose_p


def _opened(closed: jaxprs.AnyJaxpr) -> Jaxpr:
    return jaxprs.open_jaxpr(closed)[0]
