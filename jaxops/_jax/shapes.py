"""The types of lengths and shapes, which are not always plain integers."""

from typing import Any, Protocol, TypeAlias

import numpy as np

# A length, stride or position that is known when tracing. Under `jax.export` it may be a symbolic
# expression such as `2*batch`, whose class JAX keeps private: hence the `Any`.
Dim: TypeAlias = int | Any
Shape: TypeAlias = tuple[Dim, ...]


class ShapeAndDtype(Protocol):
    """An array, or what stands for one: an abstract value or a ``jax.ShapeDtypeStruct``."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...
