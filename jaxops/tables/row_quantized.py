"""The container of a row-quantized table."""

import functools
import math
from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._base.row_codes import RowCodec
from jaxops._frontend import display, exports
from jaxops._frontend.arguments import as_array, as_int, as_ints
from jaxops._frontend.input_types import ArrayInput, HostArray
from jaxops._jax import scopes, sharding
from jaxops.tables import torch_rows

_DTYPES = ("bfloat16", "float16", "float32", "float64")
_REMEDY = (
    "Use jaxops.embedding or .to_dense(), or pass it as an argument to a function that "
    "jaxops.accept_quantized wraps."
)


@jax.tree_util.register_pytree_with_keys_class
class RowQuantized:
    """A table that is quantized to codes of 8 or 4 bits, with a scale and a bias for each row.

    Create one with `quantize_rows`. `embedding` and `embedding_bag` accept it as their table, and
    decode only the rows that they read. An element is ``bias + scale * code / 2 ** (bits - 1)``.

    This is a pytree whose one leaf, ``data``, has a row of bytes for each row of the table: the
    codes, the scale and the bias. So ``jax.tree.map`` can slice, concatenate and replace rows.

    Args:
        data: The ``data`` of another `RowQuantized`, such as one that was saved as a plain array.
            PyTorch's 8-bit rows have the same length but a different meaning, and would be decoded
            wrongly: convert those with `from_torch` and `to_torch`.
        row_shape: The shape of one row of the table.
        bits: The number of bits in a code, 8 or 4.
        dtype: The dtype of the decoded table.

    Raises:
        TypeError: If ``data`` is not uint8, or ``dtype`` is not a float of 16 bits or more.
        ValueError: If ``bits`` is not 8 or 4, or the rows of ``data`` have the wrong length.

    Example:
        >>> table = jaxops.quantize_rows(jnp.ones((1000, 64)), bits=4)
        >>> jax.tree.map(lambda data: data[:10], table)
        RowQuantized(float32[10, 64], bits=4, data=uint8[10, 40])
    """

    data: jax.Array

    def __init__(
        self,
        data: ArrayInput,
        row_shape: Sequence[int],
        *,
        bits: int = 8,
        dtype: DTypeLike = "float32",
    ) -> None:
        op = "RowQuantized"
        self._codec = row_codec(op, bits, row_shape, dtype)
        self.data = as_array(op, "data", data)
        self._codec.check(op, jax.typeof(self.data))

    @classmethod
    def from_torch(cls, packed: HostArray, *, bits: int = 8) -> "RowQuantized":
        """Convert a row-wise quantized table from PyTorch or FBGEMM, without quantizing again.

        Args:
            packed: The uint8 matrix from ``torch.ops.quantized.embedding_bag_byte_prepack`` or
                ``embedding_bag_4bit_prepack``, as a tensor on the CPU or an array.
            bits: 8 or 4, as it was packed.

        Returns:
            A float32 table with the values that PyTorch decodes, to float32's precision.

        Raises:
            TypeError: If ``packed`` is not uint8.
            ValueError: If it is not a matrix of such rows, or ``bits`` is not 8 or 4.

        Example:
            >>> packed = jaxops.quantize_rows(jnp.ones((10, 64))).to_torch()
            >>> jaxops.RowQuantized.from_torch(packed)
            RowQuantized(float32[10, 64], bits=8, data=uint8[10, 72])
        """
        op, packed = "RowQuantized.from_torch", np.asarray(packed)
        bits = row_codec(op, bits, (), "float32").bits
        codec = row_codec(op, bits, [torch_rows.width_of(op, packed, bits)], "float32")
        return cls(torch_rows.from_torch(op, packed, codec), codec.row_shape, bits=bits)

    def to_torch(self) -> np.ndarray:
        """Convert to the row-wise format of PyTorch and FBGEMM, without quantizing again.

        Returns:
            A uint8 matrix, for ``torch.from_numpy``. With 4 bits, PyTorch keeps each row's minimum
            and step in float16, so those are rounded.

        Raises:
            ValueError: If 4-bit rows have an odd width, or values that float16 cannot hold.
        """
        op = "RowQuantized.to_torch"
        data = np.asarray(self._rows(op))
        packed = torch_rows.to_torch(op, data.reshape(-1, data.shape[-1]), self._codec)
        return packed.reshape(*data.shape[:-1], packed.shape[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the decoded table."""
        return (*self.data.shape[:-1], *self._codec.row_shape)

    @property
    def ndim(self) -> int:
        """The number of axes of the decoded table."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """How many elements the table has."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the decoded table, and so of the rows that are looked up."""
        return self._codec.dtype

    @property
    def bits(self) -> int:
        """The number of bits in a code, 8 or 4."""
        return self._codec.bits

    @property
    def codes(self) -> jax.Array:
        """The codes, unpacked to int8 in the shape of the table."""
        return self._codec.codes(self._rows()).reshape(self.shape)

    @property
    def scale(self) -> jax.Array:
        """For each row, about half of its range. It is float32, unless the table is float64."""
        return self._codec.scale(self._rows())

    @property
    def bias(self) -> jax.Array:
        """For each row, the value of code zero, which is near the middle of its range."""
        return self._codec.bias(self._rows())

    def to_dense(self) -> jax.Array:
        """The whole table, decoded."""
        with jax.named_scope(scopes.DECODING):
            return _decode(self._codec, self._rows())

    def _rows(self, op: str = "RowQuantized") -> jax.Array:
        """Validate ``data``, and unshard its last axis, because decoding needs whole rows."""
        rows = as_array(op, "data", self.data)
        self._codec.check(op, jax.typeof(rows))
        return sharding.reshard(rows, sharding.spec(rows)[:-1])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(f"A RowQuantized is not an array. {_REMEDY} To store it, save its .data.")

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(f"A RowQuantized cannot be indexed. {_REMEDY}")

    def __repr__(self) -> str:
        return display.row_quantized_text(self.data, self._codec)

    def _repr_html_(self) -> str:
        return display.row_quantized_html(self.data, self._codec)

    def __getstate__(self) -> tuple[jax.Array, int, tuple[int, ...], str]:
        """Store plain values, so that a pickle does not refer to the private `RowCodec`."""
        return self.data, self.bits, self._codec.row_shape, self.dtype.name

    def __setstate__(self, state: tuple[jax.Array, int, tuple[int, ...], str]) -> None:
        self.data, bits, row_shape, dtype = state
        self._codec = row_codec("RowQuantized", bits, row_shape, dtype)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, jax.Array]], RowCodec]:
        return [(jax.tree_util.GetAttrKey("data"), self.data)], self._codec

    @classmethod
    def tree_unflatten(cls, codec: RowCodec, leaves: Sequence[jax.Array]) -> "RowQuantized":
        table = object.__new__(cls)
        (table.data,) = leaves
        table._codec = codec
        return table


_decode = jax.jit(RowCodec.decode)


def row_codec(op: str, bits: int, row_shape: Sequence[int], dtype: DTypeLike) -> RowCodec:
    """Validate the user's arguments, and build a codec from them."""
    if (bits := as_int(op, "bits", bits)) not in (8, 4):
        raise ValueError(f"{op}: bits must be 8 or 4, got {bits}")
    if (dtype := jnp.dtype(dtype)).name not in _DTYPES:
        raise TypeError(f"{op}: the table's dtype must be one of {_DTYPES}, got {dtype}")
    return RowCodec(bits, as_ints(op, "row_shape", row_shape), dtype)


exports.serialize_structure(
    RowQuantized,
    lambda codec: dict(bits=codec.bits, row_shape=codec.row_shape, dtype=codec.dtype.name),
    functools.partial(row_codec, "RowQuantized"),
)
