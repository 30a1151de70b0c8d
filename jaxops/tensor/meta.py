"""The static description of a `DenseTensor`, and the arithmetic that makes views of it."""

import math
from dataclasses import dataclass, replace
from typing import SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._base.checks import check_view_in_holder
from jaxops._base.slices import View, row_major
from jaxops._frontend.arguments import as_int, as_ints
from jaxops._frontend.input_types import StaticInts
from jaxops.tensor.indexing.selection import Selection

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

    Raises:
        TypeError: If a length, stride or offset is no integer, or ``dtype`` no number type or bool.
        ValueError: If a length or the offset is negative, there is not one stride for each axis,
            or the layout is unknown.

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
        dims: StaticInts,
        dtype: DTypeLike,
        *,
        strides: StaticInts | None = None,
        offset: SupportsIndex = 0,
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
        self.__dict__.update(fields)  # a frozen dataclass refuses plain assignment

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
    """The part of a meta that the primitives need."""
    return View(meta.dims, meta.strides, meta.offset)


def with_view(
    meta: DenseTensorMeta, dims: StaticInts, strides: StaticInts | None, offset: SupportsIndex
) -> DenseTensorMeta:
    """The dtype and layout of ``meta``, over other elements of the holder."""
    return DenseTensorMeta(dims, meta.dtype, strides=strides, offset=offset, layout=meta.layout)


def selected_meta(meta: DenseTensorMeta, selection: Selection) -> DenseTensorMeta:
    """The meta of ``t[index]``, from that of ``t`` and the selection of a static index."""
    view = View.of(selection.window, meta.strides, meta.offset)
    dims = selection.shape
    strides = [0 if axis is None else view.strides[axis] for axis in selection.source_axes]
    # An empty view has no first element, and the computed offset may lie outside the holder.
    return with_view(meta, dims, strides, 0 if 0 in dims else view.offset)


def reshaped_dims(meta: DenseTensorMeta, dims: tuple[object, ...]) -> tuple[int, ...]:
    """The shape that the arguments of ``reshape`` ask for, with one -1 in it worked out."""
    is_sequence = len(dims) == 1 and np.iterable(dims[0])
    given = as_ints("reshape", "dims", dims[0] if is_sequence else dims)
    known = math.prod(n for n in given if n != -1)
    found = given
    if given.count(-1) == 1 and known != 0:
        found = tuple(meta.numel // known if n == -1 else n for n in given)
    if math.prod(found) != meta.numel or any(n < 0 for n in found):
        raise ValueError(f"reshape: cannot reshape {meta.dims} to {given}")
    return found


def checked_meta(op: str, meta: object, holder: jax.Array) -> DenseTensorMeta:
    """A user's meta, which must fit the holder. A 64-bit dtype is narrowed as the holder's was."""
    if not isinstance(meta, DenseTensorMeta):
        raise TypeError(f"{op}: meta must be a DenseTensorMeta, got {type(meta).__name__}")
    if jax.dtypes.canonicalize_dtype(meta.dtype) != holder.dtype:
        raise TypeError(f"{op}: meta must have the holder's dtype {holder.dtype}, got {meta.dtype}")
    check_view_in_holder(op, holder.shape, view_of(meta))
    return meta if meta.dtype == holder.dtype else replace(meta, dtype=holder.dtype)
