"""Tracing a step down to its one ``jit`` call, through whatever a framework has put round it."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeGuard, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Sharding
from jax.tree_util import keystr

from jaxops._jax import jaxprs, primitives
from jaxops._jax.jaxprs import array_type
from jaxops._jax.pytrees import KeyPath, PyTree, TreeDef
from jaxops.lookups.sources import LIBRARIES, location

Array = jax.Array | np.ndarray | jax.ShapeDtypeStruct


class Argument(NamedTuple):
    """An array that the jitted function takes.

    Attributes:
        number: Its position among those arrays.
        path: Its name, such as ``args[0]['table']``.
        holder: The position or keyword of the step's argument that it came in, if it came in one.
        aval: Its type.
        sharding: Where it lies, if that is known.
        donated: Whether the function may reuse its buffer.
    """

    number: int
    path: str
    holder: int | str | None
    aval: ShapedArray
    sharding: Sharding | None
    donated: bool

    @property
    def nbytes(self) -> int:
        return _nbytes(self.aval)


@dataclass(frozen=True)
class CapturedStep:
    """A step, traced on the arguments of one call.

    Attributes:
        function: What the user jitted, with any wrappers.
        call: The ``jit`` equation.
        arguments: Its operands.
    """

    function: Callable[..., object]
    call: JaxprEqn
    arguments: list[Argument]

    @property
    def source(self) -> str | None:
        """Where the user defined the step, unless a library did."""
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        if code is None or code.co_filename.startswith(LIBRARIES):
            return None
        return location(code.co_filename, code.co_firstlineno)

    def compile(self) -> jax.stages.Compiled:
        """The program that a call would run. Its last parameters are the `arguments`."""
        params = self.call.params
        jitted = jax.jit(
            lambda *arrays: tuple(jaxprs.rebind(self.call, arrays)),
            out_shardings=tuple(map(_if_given, params["out_shardings"])),
            donate_argnums=[x.number for x in self.arguments if x.donated],
            keep_unused=True,
            compiler_options=dict(params["compiler_options_kvs"]),
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            return jitted.lower(*(_stand_in(x.aval, x.sharding) for x in self.arguments)).compile()


def capture(
    step: Callable[..., object], args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> CapturedStep:
    """Call ``step`` under a trace, on copies of its arguments that hold tracers."""
    while type(step) is functools.partial:  # A subclass may bind its arguments in its own way.
        bound = cast(functools.partial[object], step)
        step = bound.func
        args = (*bound.args, *args)
        kwargs = {**bound.keywords, **kwargs}
    leaves, rebuild = _flatten((tuple(args), dict(kwargs)))
    given = [(path, x) for path, x in leaves if _is_array(x)]

    def call_step(*tracers: jax.Array) -> None:
        rest = iter(tracers)
        args, kwargs = rebuild([next(rest) if _is_array(x) else x for _, x in leaves])
        step(*args, **kwargs)

    stand_ins = [_stand_in(jax.typeof(x), _placement(x)) for _, x in given]
    jaxpr, _ = jaxprs.open_jaxpr(jax.make_jaxpr(call_step)(*stand_ins))
    call = _without_dead_code(_jitted_call(jaxpr))
    origins = {id(variable): origin for variable, origin in zip(jaxpr.invars, given)}
    own_names = jaxprs.open_jaxpr(call.params["jaxpr"])[0].debug_info.arg_names
    arguments = []
    for i, operand in enumerate(call.invars):
        name = own_names[i] if own_names else f"operand {i}"
        holder = None
        sharding = _if_given(call.params["in_shardings"][i])
        if id(operand) in origins:
            (group, *path), x = origins[id(operand)]
            name = ("args", "kwargs")[group.idx] + keystr(tuple(path))
            holder = path[0].key if group.idx else path[0].idx
            sharding = sharding or _placement(x)
        donated = call.params["donated_invars"][i]
        arguments.append(Argument(i, name, holder, array_type(operand), sharding, donated))
    return CapturedStep(step, call, arguments)


def _flatten(
    tree: PyTree,
) -> tuple[list[tuple[KeyPath, object]], Callable[[Sequence[object]], PyTree]]:
    """The leaves with their paths, and a function that makes a new tree from other leaves.

    Flax NNX objects may share variables, which a pytree would tear apart, so NNX splits those.
    """
    nnx = sys.modules.get("flax.nnx")
    node_types = (nnx.Pytree, nnx.Variable) if nnx else ()
    structure: TreeDef
    state_structure: TreeDef
    found, structure = jax.tree.flatten_with_path(tree, lambda x: isinstance(x, node_types))
    nodes = {i: x for i, (_, x) in enumerate(found) if isinstance(x, node_types)}
    if nnx is None or not nodes:
        return found, structure.unflatten
    graph, state = nnx.split(nodes)
    plain = [leaf for i, leaf in enumerate(found) if i not in nodes]
    of_nodes, state_structure = jax.tree.flatten_with_path(state)

    def rebuild(leaves: Sequence[object]) -> PyTree:
        merged = nnx.merge(graph, state_structure.unflatten(leaves[len(plain) :]))
        rest = iter(leaves)
        return structure.unflatten(
            merged[i] if i in nodes else next(rest) for i in range(len(found))
        )

    def full_path(path: KeyPath) -> KeyPath:
        node, *keys = (x.key for x in path if isinstance(x, jax.tree_util.DictKey))
        return (*found[node][0], *map(_attribute_or_item, keys))

    return plain + [(full_path(path), x) for path, x in of_nodes], rebuild


def _attribute_or_item(key: object) -> object:
    is_name = isinstance(key, str) and key.isidentifier()
    return (jax.tree_util.GetAttrKey if is_name else jax.tree_util.DictKey)(key)


def _jitted_call(jaxpr: Jaxpr) -> JaxprEqn:
    """The one equation that does the work. Others may prepare a batch, or a key."""
    calls = [eqn for eqn in jaxpr.eqns if eqn.primitive is primitives.jit_p]
    if calls and jaxpr.invars:
        call = max(calls, key=lambda eqn: sum(_nbytes(array_type(x)) for x in eqn.invars))
        returned = {array_type(x).shape for x in call.outvars} - {()}
        shapes = [array_type(x).shape for x in jaxpr.invars]
        largest = max([x for x in shapes if x in returned] or shapes, key=np.prod)
        others = (eqn for eqn in jaxpr.eqns if eqn is not call)
        if not any(array_type(x).shape == largest for eqn in others for x in eqn.invars):
            return call
    elif len(calls) == 1:
        return calls[0]
    raise TypeError(
        "explain_step: step must hand its arrays to one jitted function, but it computes on them "
        "outside jit, or in several. Wrap it in jax.jit, nnx.jit or eqx.filter_jit, or explain "
        "each jitted part on its own."
    )


def _without_dead_code(call: JaxprEqn) -> JaxprEqn:
    """The call as ``jit`` would lower it. That settles which kernel writes each table."""
    jaxpr, consts = jaxprs.open_jaxpr(call.params["jaxpr"])
    live, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return call.replace(params=call.params | {"jaxpr": ClosedJaxpr(live, consts)})


def _is_array(x: object) -> TypeGuard[Array]:
    return isinstance(x, Array) and not isinstance(x, jax.Ref)


def _placement(x: Array) -> Sharding | None:
    if isinstance(x, jax.core.Tracer | np.ndarray):
        return None
    return x.sharding if isinstance(x, jax.ShapeDtypeStruct) or x.committed else None


def _if_given(sharding: object) -> Sharding | None:
    return sharding if isinstance(sharding, Sharding) else None


def _stand_in(aval: ShapedArray, sharding: Sharding | None) -> jax.ShapeDtypeStruct:
    if sharding is None and aval.sharding.mesh.explicit_axes:
        sharding = aval.sharding
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def _nbytes(aval: ShapedArray) -> int:
    return aval.size * aval.dtype.itemsize
