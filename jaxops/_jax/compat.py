"""Everything that depends on the version of JAX, or on a corner of it that may move."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias, cast

import jax
from jax import lax, nn
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var
from jax.extend.core import Literal as JaxprLiteral
from jax.extend.core import primitives as primitives
from jax.interpreters import batching, mlir, partial_eval
from jax.sharding import AbstractMesh, AxisType

# JAX 0.12 has one class for the two.
AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr
ScanRole: TypeAlias = Literal["constant", "carry", "scanned"]

# Before 0.12, XLA:CPU scatters into a bfloat16 array by converting all of it to float32.
CPU_WIDENS_BFLOAT16_SCATTER = jax.__version_info__ < (0, 12)

DynamicSlice: Any = type(jax.ds(0, 1))


def device_count(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices XLA will partition the computation over (one inside ``shard_map``)."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


def is_exporting(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def register_batching_rule(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Make ``vmap`` call ``rule(operands, axes, **params)`` when some operand has a batch axis."""

    def batch(_: Any, operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
        if any(axis is not None for axis in axes):
            return rule(operands, axes, **params)
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results)

    batching.fancy_primitive_batchers[primitive] = batch


def register_dce_rule(primitive: Primitive, rule: Callable[[list[bool], JaxprEqn], Any]) -> None:
    """Make JAX call ``rule(used_results, eqn)``. Its own arguments vary with the version."""

    def eliminate(used: list[bool], *rest: Any) -> Any:
        return rule(used, next(x for x in rest if isinstance(x, JaxprEqn)))

    partial_eval.dce_rules[primitive] = eliminate


def rebind(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Run an equation on new operands, as if from the user's own source line."""
    with at_source_of(eqn):
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


@contextmanager
def at_source_of(eqn: JaxprEqn) -> Iterator[None]:
    stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=stack),
        eqn.ctx.manager,
    ):
        yield


def array_type(atom: Var | JaxprLiteral) -> ShapedArray:
    """The type of a variable or literal that is known to be an array."""
    return cast(ShapedArray, atom.aval)


def open_jaxpr(jaxpr: AnyJaxpr) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr and its constants, whether or not this JAX wraps the two together."""
    inner: Any = getattr(jaxpr, "jaxpr", jaxpr)
    return inner, list(getattr(jaxpr, "consts", ()))


@contextmanager
def without_triton_deprecation() -> Iterator[None]:
    """JAX warns at each lowering of a Triton kernel, which users can do nothing about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
        yield


def innermost(x: Any) -> Any:
    """The array or ``jit`` tracer that the tracers of ``vmap``, ``jvp`` and the like wrap."""
    while isinstance(x, jax.core.Tracer) and not hasattr(type(x), "parent"):
        x = x.primal if hasattr(x, "primal") else x.val
    return x


def producer(tracer: jax.core.Tracer) -> tuple[JaxprEqn, list[jax.core.Tracer]] | None:
    """The equation that made a ``jit`` tracer, and its operands. None for an input or constant."""
    eqn = tracer.parent
    return None if eqn is None else (eqn, eqn.in_tracers)


def literal_value(tracer: jax.core.Tracer) -> Any:
    """The scalar that a ``jit`` tracer stands for, or None if it is a variable."""
    return getattr(tracer.val, "val", None)


# Primitives are matched by object, so that one that JAX renames or removes fails on import. Those
# that JAX does not export are found by tracing the public function that binds them.


def _equations(fun: Callable[..., Any]) -> list[JaxprEqn]:
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        return jax.make_jaxpr(fun)(jax.ShapeDtypeStruct((2,), "float32")).eqns


def _bound_by(fun: Callable[..., Any]) -> Primitive:
    return _equations(fun)[-1].primitive


def _mesh_primitives() -> list[Primitive]:
    mesh = AbstractMesh((2,), ("x",), (AxisType.Explicit,))

    @jax.shard_map(mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=True)
    def total(x: jax.Array) -> jax.Array:
        return lax.psum(lax.pcast(x, "x", to="varying"), "x")

    def program(x: jax.Array) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return total(x), jax.sharding.reshard(x, jax.P("x"))

    *_, mapped, placed = _equations(program)
    return [eqn.primitive for eqn in (placed, mapped, *mapped.params["jaxpr"].eqns)]


def _exported(names: str) -> frozenset[Primitive]:
    return frozenset(getattr(primitives, f"{name}_p") for name in names.split())


reshard_p, shard_map_p, pvary_p, psum_invariant_p = _mesh_primitives()

# The result is the operand, with the same derivative.
COPIES = frozenset({primitives.copy_p, primitives.name_p, pvary_p})
PLACEMENTS = frozenset({reshard_p, primitives.sharding_constraint_p})
# These have an effect, but hand no value back to the program.
OBSERVERS = frozenset(
    {
        _bound_by(lambda x: jax.debug.callback(print, x)),
        _bound_by(lambda x: jax.debug.print("{}", x)),
    }
)
ELEMENTWISE = _exported(
    """abs acos acosh add add_jaxvals and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type cos cosh div eq erf erfc exp exp2 expm1 floor ge gt imag integer_pow
    is_finite le log log1p logistic lt max min mul ne neg nextafter not or pow real
    reduce_precision rem round rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh
    xor"""
)
# Over the parameter `axes`.
REDUCTIONS = _exported(
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor"
)
# Along the parameter `axis`.
CUMULATIVE = _exported("cumlogsumexp cummax cummin cumprod cumsum")
# The others that compute new numbers from several elements.
COMBINING = _exported(
    "dot_general pmax pmin psum scatter_add scatter_max scatter_min scatter_mul sort"
) | {psum_invariant_p}
# Calls whose value is that of a jaxpr, and the parameter that holds it.
CALLS = {
    primitives.jit_p: "jaxpr",
    primitives.remat_p: "jaxpr",
    primitives.custom_jvp_call_p: "call_jaxpr",
    primitives.custom_vjp_call_p: "call_jaxpr",
}
# The result is the first operand, with the last one written to a part of it.
SCATTERS = _exported("scatter scatter_add scatter_max scatter_min scatter_mul") | {
    lax.scatter_sub_p
}
# Every operand is a part of the result.
JOINING = frozenset({primitives.concatenate_p, lax.stack_p})


# With the upgrade flags `jax_remat3` and `jax_custom_jvp3`, JAX binds one generic primitive, whose
# parameter `_prim` is an object that says what the operation is. `jax_scan3` does so too, but JAX
# cannot yet differentiate the result.
_UPGRADE_FLAGS = ("jax_remat3", "jax_custom_jvp3")


def primitive_of(eqn: JaxprEqn) -> Primitive:
    """The primitive of an equation, as it would be with JAX's upgrade flags off."""
    if "_prim" not in eqn.params:
        return eqn.primitive
    flags = tuple(jax.config.values.get(name) for name in _UPGRADE_FLAGS)
    return _upgraded_operations(flags).get(type(eqn.params["_prim"]), eqn.primitive)


def params_of(eqn: JaxprEqn) -> Mapping[str, Any]:
    """The parameters that go with `primitive_of`."""
    if "_prim" not in eqn.params:
        return eqn.params
    params = eqn.params["_prim"].params
    return params | {"call_jaxpr": params["traced"].jaxpr} if "traced" in params else params


def name_for_checkpoint(x: jax.Array, name: str) -> jax.Array:
    """``checkpoint_name``, which JAX 0.10 cannot ``vmap`` under `jax_remat3`, so it is left out."""
    is_broken = jax.__version_info__ < (0, 11) and jax.config.values["jax_remat3"]
    return x if is_broken else checkpoint_name(x, name)


@functools.cache
def _upgraded_operations(flags: tuple[bool | None, ...]) -> dict[type, Primitive]:
    """The classes that stand in for primitives while the flags are as given."""
    sine = jax.custom_jvp(lambda x: lax.sin(x))
    sine.defjvps(lambda dot, _, x: dot * lax.cos(x))
    examples: dict[Primitive, Callable[..., Any]] = {
        primitives.remat_p: jax.checkpoint(lambda x: lax.sin(x)),
        primitives.name_p: lambda x: checkpoint_name(x, "example"),
        primitives.custom_jvp_call_p: sine,
    }
    return {
        type(eqn.params["_prim"]): primitive
        for primitive, example in examples.items()
        for eqn in _equations(example)
        if "_prim" in eqn.params
    }


def elementwise_function(eqn: JaxprEqn) -> Callable[..., jax.Array] | None:
    """The function that an equation calls, if it is one of JAX's with a derivative of its own.

    Such a derivative is traced for one shape, so for another the function must be called again.
    """
    if primitive_of(eqn) is not primitives.custom_jvp_call_p:
        return None
    shapes = [shape for x in eqn.invars if (shape := getattr(x.aval, "shape", ()))]
    if shapes != [array_type(x).shape for x in eqn.outvars] or _transposes(eqn):  # under vmap
        return None
    return _elementwise_functions().get(_callee(eqn).debug_info.func_src_info)


@functools.cache
def _elementwise_functions() -> dict[str, Callable[..., jax.Array]]:
    def definition(call: Callable[..., jax.Array]) -> str:
        eqn = _equations(call)[-1]
        while eqn.primitive is primitives.jit_p:
            eqn = _callee(eqn).eqns[-1]
        return _callee(eqn).debug_info.func_src_info

    found: dict[str, Callable[..., jax.Array]] = {definition(f): f for f in (nn.relu, nn.relu6)}
    return found | {definition(nn.softplus): jax.numpy.logaddexp}


def _callee(eqn: JaxprEqn) -> Jaxpr:
    return open_jaxpr(params_of(eqn)[CALLS[primitive_of(eqn)]])[0]


def _transposes(eqn: JaxprEqn) -> bool:
    if primitive_of(eqn) in CALLS:
        return any(map(_transposes, _callee(eqn).eqns))
    return eqn.primitive is primitives.transpose_p


def scan_roles(eqn: JaxprEqn) -> tuple[ScanRole, ...]:
    """What each operand of a ``scan`` equation is to its body."""
    params = eqn.params
    if "num_consts" in params:
        consts, carry = params["num_consts"], params["num_carry"]
    else:
        consts, carry, _ = (len(list(group)) for group in params["ft_in"].unpack())
    roles: list[ScanRole] = ["constant"] * consts
    roles += ["carry"] * carry
    roles += ["scanned"] * (len(eqn.invars) - len(roles))
    return tuple(roles)
