"""JAX's own primitives, such as ``primitives.gather_p``, each found when it is first asked for.

For one that the installed JAX lacks there is a stand-in that no equation holds. Whatever took its
place is then an unknown operation, which is run as it is, or refused.
"""

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.core import primitives as exported
from jax.sharding import AbstractMesh, AxisType


class Missing(Primitive):
    """The stand-in for a primitive that this JAX does not have."""


def __getattr__(name: str) -> Primitive:
    if not name.endswith("_p"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = _probe(name) if name in _PROBES else _look_up(name)
    return globals().setdefault(name, found or Missing(name.removesuffix("_p")))


def equations_of(fun: Callable[[jax.Array], object]) -> list[JaxprEqn]:
    """What ``fun`` binds for a vector. A new thread is outside the caller's trace and mesh."""
    vector = jax.ShapeDtypeStruct((2,), "float32")
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(jax.make_jaxpr(fun), vector).result().eqns


def _look_up(name: str) -> Primitive | None:
    return getattr(exported, name, None) or getattr(lax, name, None)


def _probe(name: str) -> Primitive | None:
    try:
        return _PROBES[name]().primitive
    except Exception:  # There is no telling how a changed JAX fails.
        return None


def _on_a_mesh(fun: Callable[[jax.Array], object]) -> JaxprEqn:
    def program(x: jax.Array) -> object:
        with jax.sharding.use_abstract_mesh(AbstractMesh((2,), ("x",), (AxisType.Explicit,))):
            return fun(x)

    return equations_of(program)[-1]


@functools.cache
def _sum_over_shards() -> JaxprEqn:
    """A ``shard_map`` whose body makes a value vary, and then sums it."""

    @jax.shard_map(in_specs=jax.P(), out_specs=jax.P(), check_vma=True)
    def total(x: jax.Array) -> jax.Array:
        return lax.psum(lax.pcast(x, "x", to="varying"), "x")

    return _on_a_mesh(total)


# JAX does not export these, so each is read from an equation that a public function makes.
_PROBES: Mapping[str, Callable[[], JaxprEqn]] = {
    "debug_callback_p": lambda: equations_of(lambda x: jax.debug.callback(print, x))[-1],
    "debug_print_p": lambda: equations_of(lambda x: jax.debug.print("{}", x))[-1],
    "pvary_p": lambda: _sum_over_shards().params["jaxpr"].eqns[0],
    "reshard_p": lambda: _on_a_mesh(lambda x: jax.sharding.reshard(x, jax.P("x"))),
    "shard_map_p": _sum_over_shards,
}


def with_weak_type(x: jax.Array, is_weak: bool) -> jax.Array:
    """``x``, typed as a Python number is, or not. JAX has no public function for the first."""
    if jax.typeof(x).weak_type == is_weak:
        return x
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=is_weak, sharding=None)
