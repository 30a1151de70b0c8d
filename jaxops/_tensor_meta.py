"""The static description of a `DenseTensor`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._base.slices import View, row_major
from jaxops._frontend.arguments import as_int, as_ints

_LAYOUTS = ("NCHW", "NHWC", "NCDHW", "NDHWC", "STRIDED", "ANY")


@dataclass(frozen=True, init=False)
class DenseTensorMeta:
    """How a flat holder is seen as a tensor. It is frozen and hashable.

    Args:
        dims: The shape.
        dtype: The type of an element.
        strides: For each axis, the elements between neighbours, which may be negative or zero.
            Row-major by default.
        offset: The position of the first element, in elements.
        layout: Paddle's label for the meaning of the axes, which moves no data: ``NCHW``,
            ``NHWC``, ``NCDHW``, ``NDHWC``, ``STRIDED`` or ``ANY``.

    Example:
        >>> jaxops.DenseTensorMeta((2, 3), "float32").strides
        (3, 1)
    """

    dims: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]
    offset: int
    layout: str

    def __init__(
        self,
        dims: Sequence[int],
        dtype: Any,
        *,
        strides: Sequence[int] | None = None,
        offset: int = 0,
        layout: str = "NCHW",
    ) -> None:
        op = "DenseTensorMeta"
        dims, offset = as_ints(op, "dims", dims), as_int(op, "offset", offset)
        strides = row_major(dims) if strides is None else as_ints(op, "strides", strides)
        if any(n < 0 for n in dims):
            raise ValueError(f"{op}: dims must not be negative, got {dims}")
        if len(strides) != len(dims):
            raise ValueError(f"{op}: strides must have one entry for each of {dims}, got {strides}")
        if offset < 0:
            raise ValueError(f"{op}: offset must not be negative, got {offset}")
        if layout not in _LAYOUTS:
            raise ValueError(f"{op}: layout must be one of {_LAYOUTS}, got {layout!r}")
        if dtype is None or not (jnp.issubdtype(dtype, jnp.number) or np.dtype(dtype) == bool):
            raise TypeError(f"{op}: dtype must be a number type or bool, got {dtype!r}")
        fields = dict(
            dims=dims, dtype=np.dtype(dtype), strides=strides, offset=offset, layout=layout
        )
        self.__dict__.update(fields)

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.dims)

    @property
    def is_scalar(self) -> bool:
        """Whether there are no axes."""
        return not self.dims

    @property
    def is_contiguous(self) -> bool:
        """Whether the strides are row-major, ignoring axes of length one as NumPy does."""
        return view_of(self).is_contiguous


def view_of(meta: DenseTensorMeta) -> View:
    return View(meta.dims, meta.strides, meta.offset)
