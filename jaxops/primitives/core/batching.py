"""The batching rule that every primitive shares.

``vmap`` binds the same primitive again, with the batch axes in front and a record of which
operands have one. Each rule and lowering is written for one example and mapped as recorded.
"""

import math
from collections.abc import Callable, Sequence

import jax
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxops._jax import sharding
from jaxops._jax.extending import MaybeLinear, operand_type
from jaxops._jax.pytrees import SameTree
from jaxops._jax.shapes import Dim

# For each enclosing vmap, outermost first, which operands it maps.
Levels = tuple[tuple[bool, ...], ...]
# For each operand its cotangent, or None if the primitive is not being transposed in it.
Cotangents = list[jax.Array | None]


def vmapped(fun: Callable[..., SameTree], levels: Levels) -> Callable[..., SameTree]:
    """``fun`` of flat operands, mapped over every level."""
    for level in reversed(levels):
        fun = jax.vmap(fun, in_axes=tuple(0 if mapped else None for mapped in level))
    return fun


def count_examples(levels: Levels, avals: Sequence[ShapedArray]) -> Dim | None:
    """How many examples all the levels have together, given the types of the results."""
    return math.prod(avals[0].shape[: len(levels)]) if levels else None


def one_example(aval: ShapedArray) -> ShapedArray:
    """A type without its leading batch axis."""
    return sharding.result_type(aval, aval.shape[1:], aval.dtype, sharding.spec(aval)[1:])


def result_types(
    rule: Callable[..., list[ShapedArray]], levels: Levels, avals: Sequence[ShapedArray]
) -> list[ShapedArray]:
    """The result types of a mapped primitive, from the rule for one example."""
    if not levels:
        return rule(*avals)
    batch = avals[levels[0].index(True)]
    inner = [one_example(x) if mapped else x for x, mapped in zip(avals, levels[0])]
    results = []
    for out in result_types(rule, levels[1:], inner):
        axes = sharding.spec(out)
        axes = sharding.without(sharding.spec(batch)[:1], axes) + axes
        results.append(sharding.result_type(out, (batch.shape[0], *out.shape), out.dtype, axes))
    return results


def transpose(
    rule: Callable[..., Cotangents],
    levels: Levels,
    cotangents: list[jax.Array],
    operands: Sequence[MaybeLinear],
) -> Cotangents:
    """The cotangents of a mapped primitive's linear operands, with None for the others."""
    if not levels:
        return rule(cotangents, *operands)
    known = [None if isinstance(x, ad.UndefinedPrimal) else x for x in operands]

    def unknown(x: MaybeLinear, mapped: bool) -> MaybeLinear:
        return ad.UndefinedPrimal(one_example(operand_type(x))) if mapped else x

    def example(cotangents: list[jax.Array], known: list[jax.Array | None]) -> Cotangents:
        inner = [
            unknown(x, mapped) if given is None else given
            for x, given, mapped in zip(operands, known, levels[0])
        ]
        return transpose(rule, levels[1:], cotangents, inner)

    axes = [0 if mapped else None for mapped in levels[0]]
    results = jax.vmap(example, in_axes=(0, axes))(cotangents, known)
    return [x if x is None or mapped else x.sum(0) for x, mapped in zip(results, levels[0])]
