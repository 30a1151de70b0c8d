"""Reading the ``argnums`` of a transformation."""

from collections.abc import Iterable, Sequence
from typing import SupportsIndex, TypeAlias, cast

import numpy as np

from jaxops._frontend.arguments import as_int

ArgNums: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


def argument_positions(op: str, argnums: ArgNums, count: int) -> list[int]:
    """The positions that ``argnums`` names among ``count`` arguments."""
    asked = argnums if np.iterable(argnums) else [argnums]
    numbers = [_position(op, n, count) for n in cast(Iterable[SupportsIndex], asked)]
    if len(set(numbers)) != len(numbers):
        raise ValueError(f"{op}: argnums must not name an argument twice, got {argnums}")
    return numbers


def _position(op: str, argnum: SupportsIndex, count: int) -> int:
    number = as_int(op, "argnums", argnum)
    if not -count <= number < count:
        raise TypeError(f"{op}: argnums names argument {number}, but only {count} came by position")
    return number % count
