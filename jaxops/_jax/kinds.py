"""Kinds of primitive: sets of JAX's operations that do alike."""

import functools
from collections.abc import Callable, Iterable, Iterator

from jax.extend.core import Primitive

from jaxops._jax import primitives


class Kind:
    """A set of primitives, whose members are not looked for until it is first consulted."""

    def __init__(self, find: Callable[[], Iterable[Primitive]]) -> None:
        self._find = find

    @functools.cached_property
    def _members(self) -> frozenset[Primitive]:
        return frozenset(self._find())

    def __contains__(self, primitive: object) -> bool:
        return primitive in self._members

    def __iter__(self) -> Iterator[Primitive]:
        return iter(self._members)

    def __or__(self, others: Iterable[Primitive]) -> "Kind":
        return Kind(lambda: self._members.union(others))

    def __sub__(self, others: Iterable[Primitive]) -> "Kind":
        return Kind(lambda: self._members.difference(others))


def named(names: str) -> Kind:
    """The primitives with some names, such as ``"add mul"``."""
    return Kind(lambda: (getattr(primitives, f"{name}_p") for name in names.split()))


# The result is the operand, with the same derivative.
COPIES = named("copy name pvary")
PLACEMENTS = named("reshard sharding_constraint")
# These have an effect, but hand no value back to the program.
OBSERVERS = named("debug_callback debug_print")
ELEMENTWISE = named(
    """abs acos acosh add add_jaxvals and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type cos cosh div eq erf erfc exp exp2 expm1 floor ge gt imag integer_pow
    is_finite le log log1p logistic lt max min mul ne neg nextafter not or pow real
    reduce_precision rem round rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh
    xor"""
)
# Over the parameter `axes`.
REDUCTIONS = named(
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor"
)
# Along the parameter `axis`.
CUMULATIVE = named("cumlogsumexp cummax cummin cumprod cumsum")
# The result is the first operand, with the last one written to a part of it.
SCATTERS = named("scatter scatter_add scatter_max scatter_min scatter_mul scatter_sub")
