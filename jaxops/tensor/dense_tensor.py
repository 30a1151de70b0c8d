"""The `DenseTensor` container: a flat holder seen through strides, with sequence offsets."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import SupportsIndex, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._base.checks import check_view_in_holder
from jaxops._frontend import display, exports, paddle_tensors, x64
from jaxops._frontend.arguments import as_array, as_axes, as_int, unwrapped
from jaxops._frontend.input_types import ArrayInput, BasicIndex, IntegerInput, StaticInts
from jaxops.primitives.read_view import read_view_p
from jaxops.tensor import holders
from jaxops.tensor.array_like import ArrayLikeTensor, Function, LeftToTheCaller
from jaxops.tensor.holders import StorageProperties, check_unbatched
from jaxops.tensor.indexing.assignment import assign
from jaxops.tensor.indexing.selection import Selection, is_basic_index, parse_index
from jaxops.tensor.lod import Lod, as_lod
from jaxops.tensor.meta import (
    DenseTensorMeta,
    checked_meta,
    reshaped_dims,
    selected_meta,
    view_of,
    with_view,
)
from jaxops.tensor.sequences import pack_integers


@jax.tree_util.register_pytree_with_keys_class
class DenseTensor(ArrayLikeTensor):
    """Paddle's tensor: a flat ``holder``, a static ``meta`` that views it, and a LoD.

    A LoD ("level of detail") is a list of offset vectors that cut axis 0 into sequences of
    different lengths. This is a pytree whose leaves are the holder and the LoD levels, so new
    offsets of the same shape do not recompile.

    ``t[index]``, for a static basic index, is a view. A view shares the holder and costs nothing
    until it is read. It keeps the LoD if it leaves axis 0 as it is.

    Arithmetic, comparisons and ``@`` give a tensor, which keeps the LoD if the rows stay. It also
    has ``len``, ``item``, ``tolist``, ``sum``, ``mean``, ``min``, ``max``, ``any`` and ``all``, and
    ``jax.numpy`` takes it for an array. It is hashed by identity.

    Args:
        holder: A vector that holds the elements.
        meta: Their dims, dtype, strides and offset.
        lod: Levels of offsets, outermost first. The last cuts axis 0 into sequences, and each
            other cuts the sequences of the next. They are validated unless traced. The ``lod`` of
            another tensor may end before axis 0 does, as with the padding of `from_sequences`.

    Raises:
        TypeError: If ``meta`` does not have the holder's dtype, or ``lod`` is not a list of
            integer vectors.
        ValueError: If the holder is not flat or has an integer that needs x64, the view leaves
            it, or a level of the LoD does not rise from 0 to the number of things that it cuts.

    Example:
        >>> t = jaxops.DenseTensor.from_array(jnp.arange(6).reshape(2, 3))
        >>> column = t[::-1, 1]
        >>> column
        DenseTensor(int32[2], strides=(-3,), offset=4, holder=int32[6])
        >>> column.set(0, 9).holder
        Array([0, 1, 2, 3, 9, 5], dtype=int32)
    """

    __slots__ = ("_holder", "_lod", "_meta")

    def __init__(
        self, holder: ArrayInput, meta: DenseTensorMeta, lod: Iterable[IntegerInput] = ()
    ) -> None:
        self._holder = as_array("DenseTensor", "holder", holder)
        self._meta = checked_meta("DenseTensor", meta, self._holder)
        self._lod = as_lod("DenseTensor", lod, meta.dims)

    @classmethod
    def from_array(cls, x: ArrayInput, lod: Iterable[IntegerInput] = ()) -> "DenseTensor":
        """Make a tensor of an array.

        Args:
            x: An array, a scalar, nested lists or a tensor, which may be Paddle's.
            lod: As for the constructor. By default, the LoD of ``x`` if it has one.

        Returns:
            A contiguous tensor with the shape and elements of ``x``.

        Raises:
            TypeError: If ``x`` is no array, or ``lod`` is not a list of integer vectors.
            ValueError: If the offsets do not cut axis 0, or ``x`` has an integer that needs x64.
        """
        array = as_array("from_array", "x", x)
        if isinstance(lod, tuple) and not lod:
            is_ours = isinstance(x, DenseTensor) and x.shape == array.shape
            lod = x.lod if is_ours else paddle_tensors.lod_of(x)  # type: ignore[union-attr]
        return cls(array.ravel(), DenseTensorMeta(array.shape, array.dtype), lod)

    @classmethod
    def from_sequences(
        cls,
        sequences: Iterable[IntegerInput],
        *,
        capacity: SupportsIndex | None = None,
        fill: SupportsIndex = -1,
    ) -> "DenseTensor":
        """Pack lists of ids end to end, on the host, with the LoD that tells them apart.

        For strings, or ids too large for JAX, use `Vocabulary.claim_sequences`.

        Args:
            sequences: Lists or vectors of integers.
            capacity: The length to pad to. Batches with one capacity and the same number of
                sequences share a compiled step. The padding lies past the end of the LoD, so it
                is in no sequence, and neither pooling nor a `Vocabulary` reads it.
            fill: The id to pad with. `embedding` reads a negative one as no row.

        Returns:
            A vector with one LoD level, in int32, or int64 under x64. It is unsigned only if an id
            needs that.

        Raises:
            TypeError: If a sequence is not one, or an id is traced or not an integer.
            ValueError: If there are more ids than ``capacity``, or one does not fit the dtype.

        Example:
            >>> ids = jaxops.DenseTensor.from_sequences([[4, 5], [], [6]], capacity=5)
            >>> ids.tolist(), ids.lod[0].tolist()
            ([4, 5, 6, -1, -1], [0, 2, 2, 3])
        """
        return unchecked_tensor(*pack_integers("from_sequences", sequences, capacity, fill))

    @property
    def holder(self) -> jax.Array:
        """The flat array that holds the elements."""
        return self._holder

    @property
    def meta(self) -> DenseTensorMeta:
        """The static description of the view."""
        return self._meta

    @property
    def lod(self) -> Lod:
        """The levels of offsets, outermost first."""
        return self._lod

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis, which Paddle calls the dims."""
        return self.meta.dims

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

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
    def size(self) -> int:
        """`numel`, under NumPy's name."""
        return self.numel

    @property
    def T(self) -> "DenseTensor":
        """The view with the axes reversed."""
        return self.transpose()

    @property
    def is_contiguous(self) -> bool:
        """Whether the strides are row-major, ignoring axes of length one as NumPy does."""
        return self.meta.is_contiguous

    @property
    def storage_properties(self) -> StorageProperties:
        """The holder's ``sharding``, ``devices``, ``memory_kind`` and ``nbytes``."""
        return holders.storage_of(self.holder)

    def __getitem__(self, index: BasicIndex) -> "DenseTensor":
        selection = self._select("DenseTensor", index)
        if selection.traced_starts:
            raise TypeError(
                "DenseTensor: a view's index must be static, got a JAX array. Index .to_array()."
            )
        keeps_rows = selection.source_axes[:1] == (0,) and selection.window[0].covers(self.shape[0])
        return self._view(selected_meta(self.meta, selection), keep_lod=keeps_rows)

    def __iter__(self) -> Iterator["DenseTensor"]:
        if not self.shape:
            raise TypeError("DenseTensor: cannot iterate over a scalar")
        return (self[i] for i in range(self.shape[0]))

    def transpose(self, perm: StaticInts | None = None) -> "DenseTensor":
        """Reorder the axes without moving an element.

        Args:
            perm: For each axis of the result, the axis of this tensor. Reversed by default.

        Returns:
            A view, which keeps the LoD if axis 0 stays first.

        Raises:
            ValueError: If ``perm`` does not list each axis once.
        """
        rank = len(self.shape)
        perm = range(rank)[::-1] if perm is None else perm
        axes = as_axes("transpose", "perm", perm, rank)
        if len(axes) != rank:
            raise ValueError(f"transpose: perm must list all {rank} axes, got {list(perm)}")
        dims, strides = [self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes]
        return self._view(
            with_view(self.meta, dims, strides, self.offset), keep_lod=axes[:1] == [0]
        )

    @overload
    def reshape(self, dims: StaticInts, /) -> "DenseTensor": ...
    @overload
    def reshape(self, *dims: SupportsIndex) -> "DenseTensor": ...
    def reshape(self, *dims: SupportsIndex | StaticInts, order: None = None) -> "DenseTensor":
        """Give the same elements, in row-major order, another shape.

        Args:
            *dims: The new lengths, or one sequence of them. One may be -1.
            order: Not supported. ``np.reshape`` and ``jnp.reshape`` take one, and give an array.

        Returns:
            A view if this tensor is contiguous, and otherwise a copy. The LoD stays if axis 0
            keeps its length.

        Raises:
            ValueError: If the number of elements would change.

        Example:
            >>> jaxops.DenseTensor.from_array([4, 5, 6], [[0, 1, 3]]).reshape(-1, 1)
            DenseTensor(int32[3, 1], strides=(1, 1), offset=0, holder=int32[3], lod=[[0, 1, 3]])
        """
        if order is not None:
            raise LeftToTheCaller("reshape: a DenseTensor takes no order. Use jnp.reshape.")
        shape = reshaped_dims(self.meta, dims)
        source = self.contiguous()
        meta = with_view(source.meta, shape, None, source.offset)
        return source._view(meta, keep_lod=shape[:1] == self.shape[:1])

    def astype(self, dtype: DTypeLike) -> "DenseTensor":
        """Cast the elements, as a JAX array does.

        Args:
            dtype: The new dtype.

        Returns:
            A contiguous tensor with the same LoD.

        Example:
            >>> jaxops.DenseTensor.from_array([1.5, -2.5]).astype("int8").tolist()
            [1, -2]
        """
        return tensor_like(self, self.to_array().astype(dtype), self.lod)

    def as_strided(
        self, dims: StaticInts, strides: StaticInts, offset: SupportsIndex = 0
    ) -> "DenseTensor":
        """View the holder through any strides.

        Args:
            dims: The shape of the view.
            strides: For each axis, the elements between neighbours, which may be negative or zero.
            offset: The position of the first element, counted from the start of the holder.

        Returns:
            A view without the LoD. Its elements may overlap, and it can then only be read.

        Raises:
            ValueError: If the view leaves the holder, or there is not one stride for each axis.
        """
        meta = with_view(self.meta, dims, strides, offset)
        check_view_in_holder("as_strided", self.holder.shape[-1:], view_of(meta))
        return self._view(meta, keep_lod=False)

    def contiguous(self) -> "DenseTensor":
        """Lay the elements out in row-major order.

        Returns:
            This tensor if it is contiguous, and otherwise a copy with the same LoD.
        """
        return self if self.is_contiguous else tensor_like(self, self.to_array(), self.lod)

    def to_array(self) -> jax.Array:
        """Read the elements of the view.

        Returns:
            An array of this shape, after any batch axes that ``vmap`` gave the holder.
        """
        x64.check_survives_narrowing("DenseTensor", "the holder", self.holder)
        read: Callable[[jax.Array], jax.Array] = partial(read_view_p, view=view_of(self.meta))
        for _ in self.holder.shape[:-1]:
            read = jax.vmap(read)
        return read(self.holder)

    def data(self, dtype: DTypeLike | None = None) -> jax.Array:
        """Read the elements, and check their type as Paddle's ``data<T>()`` does.

        Args:
            dtype: The dtype that the tensor must have, or None for any. Nothing is cast.

        Returns:
            The result of `to_array`.

        Raises:
            TypeError: If the tensor has another dtype.
        """
        if dtype is not None and np.dtype(dtype) != self.dtype:
            raise TypeError(f"data: the tensor holds {self.dtype}, not {np.dtype(dtype)}")
        return self.to_array()

    def set(self, index: BasicIndex, value: ArrayInput) -> "DenseTensor":
        """Write through the view. This tensor and the others that share its holder do not change.

        Args:
            index: A basic index, which may be traced as in `setitem`.
            value: A scalar, nested lists, an array or a tensor, broadcast and cast as in `setitem`.

        Returns:
            The same view of a new holder, with the same LoD.

        Raises:
            IndexError: If a static index is out of range.
            TypeError: If the index has an array or a mask, which only `setitem` takes.
            ValueError: If the elements written overlap, or the value does not broadcast or fit.
        """
        selection = self._select("set", index)
        holder = assign("set", self.holder, selection, value, meta=self.meta)
        return unchecked_tensor(holder, self.meta, self.lod)

    def resize(self, dims: StaticInts) -> "DenseTensor":
        """Change the shape, and with it perhaps the number of elements.

        Args:
            dims: The new shape.

        Returns:
            This tensor if it has that shape. Otherwise a contiguous view of the same holder if
            that is large enough, or else zeros. The LoD stays if axis 0 keeps its length.

        Raises:
            ValueError: If the shape changes and this tensor is not contiguous, or if it has batch
                axes from ``vmap``.
        """
        check_unbatched("resize", self.holder)
        meta = with_view(self.meta, dims, None, self.offset)
        if meta.dims == self.shape:
            return self
        if not self.is_contiguous:
            raise ValueError(
                f"resize: the tensor must be contiguous, got dims {self.shape} with strides "
                f"{self.strides}. Call .contiguous() first."
            )
        if meta.offset + meta.numel <= self.holder.size:
            return self.set_meta(meta)
        return self._on_zeros(meta.dims, self.dtype, meta.numel)

    def allocate(
        self, dtype: DTypeLike | None = None, requested_size: SupportsIndex = 0
    ) -> "DenseTensor":
        """Make sure of a holder of some dtype and size, as Paddle's ``AllocateFrom`` does.

        Args:
            dtype: The type of an element, by default the present one.
            requested_size: How many elements to have room for after the offset, so that a later
                `resize` keeps the holder. 0 asks for no more than the view needs.

        Returns:
            This tensor if its holder will do. Otherwise contiguous zeros with its shape and LoD.

        Raises:
            ValueError: If ``requested_size`` is neither 0 nor at least `numel`, or the tensor has
                batch axes from ``vmap``.

        Example:
            >>> jaxops.DenseTensor.from_array([1, 2]).allocate("float16", 8)
            DenseTensor(float16[2], strides=(1,), offset=0, holder=float16[8])
        """
        check_unbatched("allocate", self.holder)
        size = as_int("allocate", "requested_size", requested_size)
        if size != 0 and size < self.numel:
            raise ValueError(f"allocate: requested_size must be at least {self.numel}, got {size}")
        dtype = self.dtype if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
        if dtype == self.dtype and (size == 0 or self.offset + size <= self.holder.size):
            return self
        return self._on_zeros(self.shape, dtype, size or self.numel)

    def reset_lod(self, lod: Iterable[IntegerInput]) -> "DenseTensor":
        """Cut axis 0 into other sequences.

        Args:
            lod: As for the constructor. An empty list removes the LoD.

        Returns:
            The same view with this LoD.

        Raises:
            TypeError: If ``lod`` is not a list of integer vectors.
            ValueError: If the offsets do not cut axis 0.
        """
        return unchecked_tensor(self.holder, self.meta, as_lod("reset_lod", lod, self.shape))

    def set_meta(
        self, meta: DenseTensorMeta, lod: Iterable[IntegerInput] | None = None
    ) -> "DenseTensor":
        """View the holder through another meta.

        Args:
            meta: The new dims, dtype, strides, offset and layout. Another dtype reads the same
                bytes, as in Paddle, and its elements are the unit of the strides and the offset.
            lod: As for the constructor. By default the LoD stays if axis 0 keeps its length.

        Returns:
            A view. With another dtype its holder is a copy, since a JAX array has one dtype.

        Raises:
            TypeError: If the dtype needs x64, or ``lod`` is not a list of integer vectors.
            ValueError: If the view leaves the holder, or the offsets do not cut axis 0.
        """
        op, holder = "set_meta", self.holder
        check_unbatched(op, holder)
        if isinstance(meta, DenseTensorMeta):
            holder = holders.reinterpreted(op, holder, meta.dtype)
        meta = checked_meta(op, meta, holder)
        kept = self.lod if meta.dims[:1] == self.shape[:1] else ()
        return unchecked_tensor(holder, meta, kept if lod is None else as_lod(op, lod, meta.dims))

    def set_storage_properties(self, placement: holders.Placement) -> "DenseTensor":
        """Move the holder, and so change what `storage_properties` reports.

        Args:
            placement: A device, or a sharding of the flat holder, which has a memory kind.

        Returns:
            The same view of a holder that is placed there. Each of its devices has the whole LoD.

        Example:
            >>> cpu = jax.devices("cpu")[0]
            >>> t = jaxops.DenseTensor.from_array([1, 2]).set_storage_properties(cpu)
            >>> t.storage_properties.devices == {cpu}
            True
        """
        x64.check_survives_narrowing("set_storage_properties", "the holder", self.holder)
        lod = jax.device_put(self.lod, holders.replicated(placement))
        return unchecked_tensor(jax.device_put(self.holder, placement), self.meta, lod)

    def is_shared_with(self, other: "DenseTensor") -> bool:
        """Tell whether two tensors have one holder.

        Under a trace there are no buffers, so this says whether both holders are one traced
        value. Views made inside the trace are; two arguments of a jitted function never are.

        Args:
            other: Another tensor.

        Returns:
            True if the holder is shared, even if the two views have no element in common.

        Raises:
            TypeError: If ``other`` is not a `DenseTensor`.
        """
        if not isinstance(other, DenseTensor):
            raise TypeError(f"is_shared_with: expected a DenseTensor, got {type(other).__name__}")
        return holders.is_same_storage(self.holder, other.holder)

    def recursive_sequence_lengths(self) -> list[list[int] | jax.Array]:
        """Give the LoD as lengths instead of offsets.

        Returns:
            For each level, the lengths of its sequences: a list, or an array under a trace.
        """
        return [
            jnp.diff(level) if isinstance(level, jax.core.Tracer) else np.diff(level).tolist()
            for level in self.lod
        ]

    def __repr__(self) -> str:
        return display.dense_tensor_text(self.holder, self.dtype, view_of(self.meta), self.lod)

    def _repr_html_(self) -> str:
        view, layout = view_of(self.meta), self.meta.layout
        return display.dense_tensor_html(self.holder, self.dtype, view, layout, self.lod)

    def tree_flatten_with_keys(
        self,
    ) -> tuple[Iterable[tuple[object, jax.Array | Lod]], DenseTensorMeta]:
        key = jax.tree_util.GetAttrKey
        return ((key("holder"), self.holder), (key("lod"), self.lod)), self.meta

    @classmethod
    def tree_unflatten(
        cls, meta: DenseTensorMeta, children: tuple[jax.Array, Lod]
    ) -> "DenseTensor":
        holder, lod = children
        # jax.tree.map may have cast the holder, and the cotangent of an integer one is float0.
        if isinstance(holder, jax.Array) and holder.dtype != meta.dtype:
            meta = dataclasses.replace(meta, dtype=holder.dtype)
        return unchecked_tensor(holder, meta, lod)

    def _select(self, op: str, index: BasicIndex) -> Selection:
        if not is_basic_index(index):
            raise TypeError(
                "DenseTensor: the index must be integers, slices, None and an ellipsis, got an "
                "array or mask. Index .to_array(), or assign with jaxops.setitem."
            )
        return parse_index(op, index, self.shape)

    def _on_zeros(self, dims: StaticInts, dtype: DTypeLike, size: int) -> "DenseTensor":
        meta = DenseTensorMeta(dims, dtype, layout=self.meta.layout)
        zeros = jnp.zeros_like(self.holder, dtype, shape=(size,))
        return unchecked_tensor(zeros, meta, self.lod if meta.dims[:1] == self.shape[:1] else ())

    def _with_result(self, fun: Function, operands: Sequence[ArrayInput]) -> "DenseTensor":
        return _computed(fun, *operands)

    def _view(self, meta: DenseTensorMeta, *, keep_lod: bool) -> "DenseTensor":
        return unchecked_tensor(self.holder, meta, self.lod if keep_lod else ())


def unchecked_tensor(holder: jax.Array, meta: DenseTensorMeta, lod: Lod) -> DenseTensor:
    """A `DenseTensor` without the constructor's checks, for parts that are known to fit."""
    tensor = object.__new__(DenseTensor)
    tensor._holder, tensor._meta, tensor._lod = holder, meta, lod
    return tensor


def tensor_like(source: DenseTensor, elements: jax.Array, lod: Lod) -> DenseTensor:
    """A contiguous tensor of ``elements``, with the layout and any batch axes of ``source``."""
    batch = source.holder.shape[:-1]
    meta = DenseTensorMeta(elements.shape[len(batch) :], elements.dtype, layout=source.meta.layout)
    return unchecked_tensor(elements.reshape(*batch, meta.numel), meta, lod)


def _computed(fun: Function, *operands: ArrayInput) -> DenseTensor:
    """The result of an operator, with the LoD of the first tensor whose rows are its rows."""
    axes = [0 if isinstance(x, DenseTensor) and x.holder.ndim > 1 else None for x in operands]
    if 0 in axes:
        return jax.vmap(partial(_computed, fun), axes)(*operands)
    result = fun(*map(unwrapped, operands))
    tensors = [x for x in operands if isinstance(x, DenseTensor)]
    alike = [t for t in tensors if t.ndim == result.ndim and t.shape[:1] == result.shape[:1]]
    if fun is jnp.matmul:  # which sums over the rows of a vector, and of a matrix on the right
        alike = [t for t in tensors if t is operands[0] and 1 < t.ndim >= result.ndim]
        alike = [t for t in alike if t.shape[0] == result.shape[0]]
    return tensor_like(tensors[0], result, next((t.lod for t in alike if t.lod), ()))


exports.serialize_structure(
    DenseTensor, lambda meta: dataclasses.asdict(meta) | {"dtype": meta.dtype.name}, DenseTensorMeta
)
