"""A flat holder seen through strides, with optional levels of sequence offsets."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.checks import check_inside
from jaxops._base.slices import View, simplified
from jaxops._frontend import display
from jaxops._frontend.arguments import as_array
from jaxops._frontend.lod import as_lod
from jaxops._frontend.selection import (
    Selection,
    distinct_axes,
    from_index,
    is_basic,
)
from jaxops._frontend.values import align, cast
from jaxops._tensor_meta import DenseTensorMeta, view_of
from jaxops.primitives.read_view import read_view_p
from jaxops.primitives.set_value import set_value_p
from jaxops.primitives.write_view import write_view_p


class StorageProperties(NamedTuple):
    """Where a holder lives. Under a trace only its type is known, so ``devices`` is None."""

    sharding: jax.sharding.Sharding
    devices: frozenset[jax.Device] | None  # type: ignore[name-defined]
    memory_kind: str | None
    nbytes: int


@jax.tree_util.register_pytree_with_keys_class
class DenseTensor:
    """Paddle's tensor: a flat ``holder``, a static ``meta`` that views it, and a LoD.

    This is a pytree whose leaves are the holder and the LoD levels, so new offsets of the same
    shape do not recompile. A view shares the holder and costs nothing until it is read. It keeps
    the LoD if it leaves axis 0 as it is.

    Args:
        holder: A vector that holds the elements.
        meta: Their dims, dtype, strides and offset.
        lod: Levels of offsets, outermost first. The last cuts axis 0 into sequences, and each
            other cuts the sequences of the next. They are validated unless traced.

    Example:
        >>> t = jaxops.DenseTensor.from_array(jnp.arange(6).reshape(2, 3))
        >>> column = t[::-1, 1]
        >>> column
        DenseTensor(int32[2], strides=(-3,), offset=4, holder=int32[6])
        >>> column.set(0, 9).holder
        Array([0, 1, 2, 3, 9, 5], dtype=int32)
    """

    __slots__ = ("_holder", "_lod", "_meta")

    def __init__(self, holder: Any, meta: DenseTensorMeta, lod: Sequence[Any] = ()) -> None:
        self._holder = as_array("DenseTensor", "holder", holder)
        self._meta = _fitted("DenseTensor", self._holder, meta)
        self._lod = as_lod("DenseTensor", lod, meta.dims)

    @classmethod
    def from_array(cls, x: Any, lod: Sequence[Any] = ()) -> "DenseTensor":
        """A contiguous tensor with the elements of ``x``."""
        x = as_array("from_array", "x", x)
        return cls(x.ravel(), DenseTensorMeta(x.shape, x.dtype), lod)

    @property
    def holder(self) -> jax.Array:
        """The flat array that holds the elements."""
        return self._holder

    @property
    def meta(self) -> DenseTensorMeta:
        """The static description of the view."""
        return self._meta

    @property
    def lod(self) -> tuple[jax.Array, ...]:
        """The levels of offsets, outermost first."""
        return self._lod

    @property
    def shape(self) -> tuple[int, ...]:
        """The dims."""
        return self.meta.dims

    @property
    def dtype(self) -> np.dtype:
        """The type of an element."""
        return self.meta.dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides, in elements."""
        return self.meta.strides

    @property
    def offset(self) -> int:
        """The position of the first element in the holder."""
        return self.meta.offset

    @property
    def numel(self) -> int:
        """The number of elements in the view."""
        return self.meta.numel

    @property
    def is_contiguous(self) -> bool:
        """Whether the strides are row-major, by NumPy's rule."""
        return self.meta.is_contiguous

    @property
    def storage_properties(self) -> StorageProperties:
        """The holder's ``sharding``, ``devices``, ``memory_kind`` and ``nbytes``."""
        holder = jnp.asarray(self.holder)
        if isinstance(holder, jax.core.Tracer):
            return StorageProperties(jax.typeof(holder).sharding, None, None, holder.nbytes)
        devices = frozenset(holder.devices())
        return StorageProperties(
            holder.sharding, devices, holder.sharding.memory_kind, holder.nbytes
        )

    def __getitem__(self, index: Any) -> "DenseTensor":
        selection = from_index("DenseTensor", _basic(index), self.shape)
        if selection.starts:
            raise TypeError(
                "DenseTensor: a view's index must be static, got a JAX array. Index .to_array()."
            )
        window, target = selection.window, selection.target
        view = View.of(window, self.strides, self.offset)
        dims = [length for length, _ in target]
        strides = [0 if axis is None else view.strides[axis] for _, axis in target]
        same_rows = bool(target) and target[0][1] == 0 and window[0].covers(self.shape[0])
        return self._view(dims, strides, 0 if 0 in dims else view.offset, keep_lod=same_rows)

    def __iter__(self) -> Iterator["DenseTensor"]:
        if not self.shape:
            raise TypeError("DenseTensor: cannot iterate over a scalar")
        return (self[i] for i in range(self.shape[0]))

    def transpose(self, perm: Sequence[int] | None = None) -> "DenseTensor":
        """A view with the axes in the order ``perm``, reversed by default."""
        rank = len(self.shape)
        perm = range(rank)[::-1] if perm is None else perm
        axes = distinct_axes("transpose", "perm", perm, rank)
        if len(axes) != rank:
            raise ValueError(f"transpose: perm must list all {rank} axes, got {list(perm)}")
        dims, strides = ([field[axis] for axis in axes] for field in (self.shape, self.strides))
        return self._view(dims, strides, self.offset, keep_lod=axes[:1] == [0])

    def as_strided(
        self, dims: Sequence[int], strides: Sequence[int], offset: int = 0
    ) -> "DenseTensor":
        """Any view of the holder, without the LoD. ``offset`` counts from the holder's start."""
        view = self._view(dims, strides, offset, keep_lod=False)
        check_inside("as_strided", self.holder.shape[-1:], view_of(view.meta))
        return view

    def contiguous(self) -> "DenseTensor":
        """This tensor if it is contiguous, else a contiguous copy."""
        return self if self.is_contiguous else rewrap(self.to_array(), self)

    def to_array(self) -> jax.Array:
        """The elements of the view, after any batch axes that ``vmap`` gave the holder."""
        read: Any = partial(read_view_p, view=view_of(self.meta))
        for _ in self.holder.shape[:-1]:
            read = jax.vmap(read)
        return read(self.holder)

    def data(self, dtype: Any = None) -> jax.Array:
        """`to_array`, after checking that the tensor has this dtype."""
        if dtype is not None and np.dtype(dtype) != self.dtype:
            raise TypeError(f"data: the tensor holds {self.dtype}, not {np.dtype(dtype)}")
        return self.to_array()

    def set(self, index: Any, value: Any) -> "DenseTensor":
        """Assign to a basic index, as `setitem` does, and return the same view of a new holder.

        Raises:
            ValueError: If the elements written overlap.
        """
        selection = from_index("set", _basic(index), self.shape)
        return assign("set", self, selection, cast("set", unwrap(value), self.dtype))

    def resize(self, dims: Sequence[int]) -> "DenseTensor":
        """A contiguous tensor with new dims: the same holder if it is large enough, else zeros."""
        check_unbatched("resize", self)
        if not self.is_contiguous:
            raise ValueError(
                f"resize: the tensor must be contiguous, got dims {self.shape} with strides "
                f"{self.strides}. Call .contiguous() first."
            )
        meta = dataclasses.replace(self.meta, dims=dims, strides=None)  # type: ignore[arg-type]
        if meta.offset + meta.numel <= self.holder.size:
            return self.set_meta(meta)
        holder = jnp.zeros_like(self.holder, shape=(meta.numel,))
        return assemble(holder, self.meta, self.lod).set_meta(dataclasses.replace(meta, offset=0))

    def reset_lod(self, lod: Sequence[Any]) -> "DenseTensor":
        """The same view with another LoD."""
        return assemble(self.holder, self.meta, as_lod("reset_lod", lod, self.shape))

    def set_meta(self, meta: DenseTensorMeta) -> "DenseTensor":
        """The same holder under another meta. The LoD stays if axis 0 keeps its length."""
        meta = _fitted("set_meta", self.holder, meta)
        return assemble(self.holder, meta, self.lod if meta.dims[:1] == self.shape[:1] else ())

    def is_shared_with(self, other: "DenseTensor") -> bool:
        """Whether both have one holder, even if their views are disjoint.

        Under a trace there are no buffers, so this says whether both holders are one traced
        value. Views made inside the trace are; two arguments of a jitted function never are.
        """
        if not isinstance(other, DenseTensor):
            raise TypeError(f"is_shared_with: expected a DenseTensor, got {type(other).__name__}")
        if self.holder is other.holder:
            return True
        mine, theirs = (_buffers(t.holder) for t in (self, other))
        return bool(mine) and mine == theirs

    def recursive_sequence_lengths(self) -> list[Any]:
        """The lengths of each level's sequences: lists of integers, or arrays under a trace."""
        return [
            jnp.diff(level) if isinstance(level, jax.core.Tracer) else np.diff(level).tolist()
            for level in self.lod
        ]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.to_array(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.to_array().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return jax.device_put(self.holder).__dlpack_device__()

    def __repr__(self) -> str:
        return display.dense_tensor_text(self.holder, self.meta, self.lod)

    def _repr_html_(self) -> str:
        return display.dense_tensor_html(self.holder, self.meta, self.lod)

    def tree_flatten_with_keys(self) -> tuple[tuple[Any, Any], DenseTensorMeta]:
        key = jax.tree_util.GetAttrKey
        return ((key("holder"), self.holder), (key("lod"), self.lod)), self.meta

    @classmethod
    def tree_unflatten(cls, meta: DenseTensorMeta, children: Any) -> "DenseTensor":
        holder, lod = children
        # jax.tree.map may have cast the holder, and the cotangent of an integer one is float0.
        if isinstance(holder, jax.Array) and holder.dtype != meta.dtype:
            meta = dataclasses.replace(meta, dtype=holder.dtype)
        return assemble(holder, meta, lod)

    def _view(self, dims: Any, strides: Any, offset: int, *, keep_lod: bool) -> "DenseTensor":
        meta = dataclasses.replace(self.meta, dims=dims, strides=strides, offset=offset)
        return assemble(self.holder, meta, self.lod if keep_lod else ())


def assemble(holder: Any, meta: DenseTensorMeta, lod: Any) -> DenseTensor:
    """A `DenseTensor` of these parts, unchecked."""
    t = object.__new__(DenseTensor)
    t._holder, t._meta, t._lod = holder, meta, lod
    return t


def unwrap(x: Any) -> Any:
    """The elements of a `DenseTensor`, and anything else as it is."""
    return x.to_array() if isinstance(x, DenseTensor) else x


def rewrap(result: jax.Array, source: Any) -> Any:
    """``result`` with the LoD and layout of ``source``, if that is a `DenseTensor`."""
    if not isinstance(source, DenseTensor):
        return result
    batch = source.holder.shape[:-1]
    meta = DenseTensorMeta(result.shape[len(batch) :], result.dtype, layout=source.meta.layout)
    return assemble(result.reshape(*batch, meta.numel), meta, source.lod)


def assign(op: str, t: DenseTensor, selection: Selection, value: Any) -> DenseTensor:
    """Write a value of the tensor's dtype through its view."""
    check_unbatched(op, t)
    window, starts = simplified(selection.window), selection.starts
    value = align(op, value, selection.target, len(t.shape))
    if starts:
        value, view = set_value_p(t.to_array(), value, starts, window=window), view_of(t.meta)
    else:
        view = View.of(window, t.strides, t.offset)
    return assemble(write_view_p(t.holder, value, view=view), t.meta, t.lod)


def check_unbatched(op: str, t: DenseTensor) -> None:
    if t.holder.ndim != 1:
        raise ValueError(
            f"{op}: the tensor has batch axes {t.holder.shape[:-1]} from vmap. Call it inside vmap."
        )


def _fitted(op: str, holder: jax.Array, meta: Any) -> DenseTensorMeta:
    if not isinstance(meta, DenseTensorMeta):
        raise TypeError(f"{op}: meta must be a DenseTensorMeta, got {type(meta).__name__}")
    if jax.dtypes.canonicalize_dtype(meta.dtype) != holder.dtype:
        raise TypeError(f"{op}: meta must have the holder's dtype {holder.dtype}, got {meta.dtype}")
    check_inside(op, holder.shape, view_of(meta))
    return meta if meta.dtype == holder.dtype else dataclasses.replace(meta, dtype=holder.dtype)


def _basic(index: Any) -> Any:
    if not is_basic(index):
        raise TypeError(
            "DenseTensor: the index must be integers, slices, None and an ellipsis, got an array "
            "or mask. Index .to_array(), or assign with jaxops.setitem."
        )
    return index


def _buffers(holder: Any) -> list[int]:
    if isinstance(holder, jax.core.Tracer) or not isinstance(holder, jax.Array) or not holder.size:
        return []
    return [shard.data.unsafe_buffer_pointer() for shard in holder.addressable_shards]
