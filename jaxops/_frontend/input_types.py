"""What the public functions accept, spelled out for type checkers."""

from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import Any, Protocol, SupportsIndex, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike


class HostArray(Protocol):
    """A container that NumPy can read, such as a pandas ``Series``."""

    def __array__(self) -> np.ndarray: ...

    def __len__(self) -> int: ...


class ArrayWrapper(Protocol):
    """An object that stands for a JAX array, such as a `DenseTensor` or a Flax ``Param``."""

    def __jax_array__(self) -> jax.Array: ...


class DynamicSliceLike(Protocol):
    """What ``jax.ds`` returns. JAX keeps the class private."""

    start: Any
    size: Any
    stride: int


# An array, a scalar, or nested lists of them. A `DenseTensor` is one too, so an operator that gives
# a tensor for a tensor lists that overload first, and tells mypy that the overlap is meant.
ArrayInput: TypeAlias = ArrayLike | HostArray | ArrayWrapper | Sequence["ArrayInput"]
# The same, of integers: ids and offsets.
IntegerInput: TypeAlias = int | np.integer | jax.Array | HostArray | Sequence["IntegerInput"]
# Python or NumPy integers that are known when tracing: shapes and axes.
StaticInts: TypeAlias = Iterable[SupportsIndex]
# The same, but each may also be traced: a list of scalars, or one vector.
SliceBounds: TypeAlias = Iterable[SupportsIndex]

_BasicItem: TypeAlias = SupportsIndex | slice | DynamicSliceLike | EllipsisType | None
# An index that NumPy calls basic: it has no array or mask, so it selects evenly spaced elements.
BasicIndex: TypeAlias = _BasicItem | tuple[_BasicItem, ...]
Index: TypeAlias = _BasicItem | ArrayInput | tuple[_BasicItem | ArrayInput, ...]
