"""Reading a jaxpr, and running its equations again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar, cast

import jax
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters.partial_eval import dce_jaxpr as dce_jaxpr
from jax.typing import ArrayLike

from jaxops._jax import primitives

# JAX 0.12 has one class for the two.
AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr
Atom: TypeAlias = Var | Literal
Held = TypeVar("Held")

# Calls whose value is that of a jaxpr, and the parameter that holds it.
_CALLS = {
    primitives.jit_p: "jaxpr",
    primitives.remat_p: "jaxpr",
    primitives.custom_jvp_call_p: "call_jaxpr",
    primitives.custom_vjp_call_p: "call_jaxpr",
}


def open_jaxpr(jaxpr: AnyJaxpr) -> tuple[Jaxpr, list[jax.Array]]:
    """A jaxpr and its constants, whether or not this JAX wraps the two together."""
    inner: Any = getattr(jaxpr, "jaxpr", jaxpr)
    return inner, list(getattr(jaxpr, "consts", ()))


def callee(eqn: JaxprEqn) -> AnyJaxpr | None:
    """The jaxpr whose value an equation has, if it is a call."""
    name = _CALLS.get(eqn.primitive)
    return None if name is None else eqn.params[name]


def array_type(atom: Atom) -> ShapedArray:
    """The type of a variable or literal that is known to be an array."""
    return cast(ShapedArray, atom.aval)


def interpret(
    closed: AnyJaxpr,
    inputs: Sequence[Held],
    apply: Callable[[int, JaxprEqn, list[Held]], Sequence[Held]],
    constant: Callable[[Atom, Any], Held] = lambda atom, value: value,
) -> list[Held]:
    """Go through a jaxpr with anything at all held in its variables, and give its outputs.

    Args:
        closed: The jaxpr.
        inputs: What its inputs hold.
        apply: From the position of an equation, the equation and its operands, to its results.
        constant: From a constant or a literal, and its value, to what it holds.
    """
    jaxpr, consts = open_jaxpr(closed)
    held = {x: constant(x, value) for x, value in zip(jaxpr.constvars, consts, strict=True)}
    held.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Atom]) -> list[Held]:
        return [constant(x, x.val) if isinstance(x, Literal) else held[x] for x in atoms]

    for position, eqn in enumerate(jaxpr.eqns):
        results = apply(position, eqn, read(eqn.invars))
        held.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def forwarded_inputs(closed: AnyJaxpr) -> list[int | None]:
    """For each output, the position of the input that it merely hands on, through any calls."""

    def apply(_: int, eqn: JaxprEqn, sources: list[int | None]) -> list[int | None]:
        if (body := callee(eqn)) is None:
            return [None] * len(eqn.outvars)
        return [None if i is None else sources[i] for i in forwarded_inputs(body)]

    positions: list[int | None] = list(range(len(open_jaxpr(closed)[0].invars)))
    return interpret(closed, positions, apply, lambda atom, value: None)


def rebind(eqn: JaxprEqn, operands: Sequence[ArrayLike]) -> list[jax.Array]:
    """Run an equation on new operands, as if from the user's own source line."""
    with at_source_of(eqn):
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


@contextmanager
def at_source_of(eqn: JaxprEqn) -> Iterator[None]:
    """Give what is bound inside the source line, the named scopes and the mesh of an equation."""
    stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=stack),
        eqn.ctx.manager,
    ):
        yield
