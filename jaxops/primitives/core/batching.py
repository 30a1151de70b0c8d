"""The batching rule that every primitive shares.

``vmap`` binds the same primitive again, with the batch axes in front and a record of which
operands have one. Each rule and lowering is written for one example and mapped as recorded.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxops._jax import sharding

# For each enclosing vmap, outermost first, which operands it maps.
Levels = tuple[tuple[bool, ...], ...]


def vmapped(fun: Callable[..., Any], levels: Levels) -> Callable[..., Any]:
    """``fun`` of flat operands, mapped over every level."""
    for level in reversed(levels):
        fun = jax.vmap(fun, in_axes=tuple(0 if mapped else None for mapped in level))
    return fun


def count_examples(levels: Levels, avals: Sequence[ShapedArray]) -> Any:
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
    rule: Callable[..., list[Any]], levels: Levels, cotangents: list[Any], operands: Sequence[Any]
) -> list[Any]:
    """The cotangents of a mapped primitive's linear operands, with None for the others."""
    if not levels:
        return rule(cotangents, *operands)
    known = [None if ad.is_undefined_primal(x) else x for x in operands]

    def example(cotangents: list[Any], known: list[Any]) -> list[Any]:
        inner = [
            given if given is not None else ad.UndefinedPrimal(one_example(x.aval)) if mapped else x
            for x, given, mapped in zip(operands, known, levels[0])
        ]
        return transpose(rule, levels[1:], cotangents, inner)

    axes = [0 if mapped else None for mapped in levels[0]]
    results = jax.vmap(example, in_axes=(0, axes))(cotangents, known)
    return [x if x is None or mapped else x.sum(0) for x, mapped in zip(results, levels[0])]
