"""Everything that depends on the version of JAX, or on a corner of it that may move."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, mlir, partial_eval

T = TypeVar("T")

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


def split_scan_operands(eqn: JaxprEqn, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """The constants, carry and scanned inputs of a ``scan`` equation."""
    if "num_consts" in eqn.params:
        consts, carry = eqn.params["num_consts"], eqn.params["num_carry"]
    else:
        consts, carry, _ = (len(list(group)) for group in eqn.params["ft_in"].unpack())
    operands = list(operands)
    return operands[:consts], operands[consts : consts + carry], operands[consts + carry :]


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


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and its constants, whether or not this JAX wraps the two together."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


@contextmanager
def without_triton_deprecation() -> Iterator[None]:
    """JAX warns at each lowering of a Triton kernel, which users can do nothing about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
        yield
