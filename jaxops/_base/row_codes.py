"""The format of a row-quantized table. A row is bytes: its codes, its scale, and then its bias.

They lie together so that reading a row misses the cache in one place. A code is a signed integer,
and of two that share a byte the first has the low bits. It stands for::

    bias + scale * (code / 2 ** (bits - 1))

The scale is about half the row's range, and not one step of it, so it neither overflows in a huge
row nor is flushed to zero in a tiny one. Its last `SPARE_BITS` are zero. The product is then exact,
and every back end gives the same bits, whether or not it fuses the product with the sum. An
8-bit table from PyTorch keeps all the bits of its scales, so back ends may differ in its last bit.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jaxops._base.dtypes import accumulator_dtype
from jaxops._jax.sharding import result_type, spec

SPARE_BITS = 8


@jax.tree_util.register_static
@dataclass(frozen=True)
class RowCodec:
    """The codec of a uint8 matrix with a row of that format for each row of values.

    Attributes:
        bits: The size of a code: 8 or 4.
        row_shape: The shape of a row of values.
        dtype: Their dtype.
    """

    bits: int
    row_shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)

    @property
    def unit(self) -> float:
        """What a code is multiplied by, before the scale."""
        return 2.0 ** (1 - self.bits)

    @property
    def scale_dtype(self) -> np.dtype:
        """Of the scale and the bias, which are little-endian, and of the arithmetic."""
        return accumulator_dtype(self.dtype)

    @property
    def scale_start(self) -> int:
        """The byte of a row at which the codes end."""
        return -(-self.width * self.bits // 8)

    @property
    def bias_start(self) -> int:
        return self.scale_start + self.scale_dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return self.bias_start + self.scale_dtype.itemsize

    def check(self, op: str, rows: ShapedArray) -> None:
        if rows.dtype != jnp.uint8:
            raise TypeError(f"{op}: the data of a RowQuantized must be uint8, got {rows.dtype}")
        if rows.shape[-1:] != (self.row_bytes,):
            raise ValueError(
                f"{op}: a {self.dtype} row of shape {self.row_shape} takes {self.row_bytes} bytes "
                f"in {self.bits} bits, but the data has shape {rows.shape}"
            )
        if jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            raise TypeError(f"{op}: this table was quantized from {self.dtype}, so it needs x64")

    def decoded_type(self, rows: ShapedArray) -> ShapedArray:
        return result_type(rows, rows.shape[:-1] + self.row_shape, self.dtype, spec(rows)[:-1])

    def codes(self, rows: jax.Array) -> jax.Array:
        """As int8, with one axis for the whole of a row."""
        packed = lax.bitcast_convert_type(rows[..., : self.scale_start], jnp.int8)
        if self.bits == 8:
            return packed
        pairs = jnp.stack([packed << 4, packed], -1) >> 4
        return pairs.reshape(*rows.shape[:-1], 2 * self.scale_start)[..., : self.width]

    def scale(self, rows: jax.Array) -> jax.Array:
        return self.read_float(lambda column: rows[..., column], self.scale_start)

    def bias(self, rows: jax.Array) -> jax.Array:
        return self.read_float(lambda column: rows[..., column], self.bias_start)

    def read_float(self, read_byte: Callable[[int], jax.Array], start: int) -> jax.Array:
        """A scale or a bias. It may lie at any address, so it is put together from its bytes."""
        size = self.scale_dtype.itemsize
        parts = (read_byte(start + i).astype(f"uint{8 * size}") * 256**i for i in range(size))
        return lax.bitcast_convert_type(functools.reduce(lax.add, parts), self.scale_dtype)

    def values(self, codes: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        """From int32 whose low bits are codes.

        A code becomes the first bits of a float from 2 to 4. If it were multiplied by `unit`, XLA
        would multiply the scale instead, and a tiny one would be flushed to zero.
        """
        ranks = (codes ^ 2 ** (self.bits - 1)) & (2**self.bits - 1)
        levels = lax.bitcast_convert_type(ranks * 2 ** (23 - self.bits) | 2**30, jnp.float32) - 3
        return (bias + scale * levels.astype(self.scale_dtype)).astype(self.dtype)

    def decode(self, rows: jax.Array) -> jax.Array:
        """In plain JAX, along the last axis."""
        codes = self.codes(rows).astype(jnp.int32)
        values = self.values(codes, self.scale(rows)[..., None], self.bias(rows)[..., None])
        return values.reshape(rows.shape[:-1] + self.row_shape)
