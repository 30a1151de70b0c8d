"""Quantizing a table row by row. This runs on the host, a few rows at a time."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.row_codes import RowCodec
from jaxops._frontend.input_types import ArrayInput
from jaxops._jax.host_memory import aligned_empty
from jaxops.tables.blocks import check_finite, concrete_reals, row_blocks
from jaxops.tables.row_encoding import encode_rows
from jaxops.tables.row_quantized import RowQuantized, row_codec
from jaxops.tensor.dense_tensor import DenseTensor

# A block and its temporaries stay in the second-level cache.
_BLOCK_SIZE = 2**16


def quantize_rows(table: ArrayInput | DenseTensor, *, bits: int = 8) -> RowQuantized:
    """Encode each row in evenly spaced levels between its own least and greatest elements.

    No element is off by more than half a step, which is the row's range over ``2**bits - 1``,
    before it is rounded to the table's dtype. So a constant row comes back exactly. A row's bytes
    depend on that row alone. This reads the values of ``table``, so call it outside ``jit``.

    Args:
        table: A real array with a row axis, and no NaN or infinity. Integers are read as float32.
        bits: 8, or 4 for two codes in a byte. Each row also takes 8 bytes, or 16 if it is float64.

    Returns:
        A `RowQuantized` with the shape and dtype of ``table``. Its rows are placed as those of
        ``table`` are, but each is whole on its devices.

    Raises:
        TypeError: If ``table`` is traced, or does not hold real numbers of 16 bits or more.
        ValueError: If ``table`` is a scalar or has a row that is not finite, or ``bits`` is
            neither 8 nor 4.

    Example:
        >>> table = jaxops.quantize_rows([[0.0, 255.0, 7.0], [1e-9, 1e-9, 1e-9]])
        >>> jaxops.embedding([0, 1], table)
        Array([[0.00e+00, 2.55e+02, 7.00e+00],
               [1.00e-09, 1.00e-09, 1.00e-09]], dtype=float32)
    """
    op = "quantize_rows"
    array = concrete_reals(op, "table", table)
    if not array.shape:
        raise ValueError(f"{op}: table must have a row axis, got a scalar")
    dtype = array.dtype.name if jnp.issubdtype(array.dtype, jnp.floating) else "float32"
    codec = row_codec(op, bits, array.shape[1:], jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)))
    if isinstance(array, jax.Array) and isinstance(array.sharding, jax.NamedSharding):
        data = _encode_shards(array, array.sharding, codec)
    else:
        placement = array.sharding if isinstance(array, jax.Array) and array.committed else None
        data = jax.device_put(_encode(np.asarray(array), codec), placement, may_alias=True)
    return RowQuantized.tree_unflatten(codec, [data])


def _encode(table: np.ndarray, codec: RowCodec, first_row: int = 0) -> np.ndarray:
    data = aligned_empty((len(table), codec.row_bytes), np.dtype("uint8"))
    for rows, block in row_blocks(table, codec.scale_dtype, _BLOCK_SIZE):
        check_finite("quantize_rows", "table", block, first_row + rows.start)
        encode_rows(block, codec, data[rows])
    return data


def _encode_shards(table: jax.Array, placement: jax.NamedSharding, codec: RowCodec) -> jax.Array:
    """Each host encodes the rows that its devices hold, once however many hold them."""
    by_rows = placement.update(spec=jax.P(*placement.spec[:1]))
    if any(placement.spec[1:]):
        table = jax.device_put(table, by_rows)
    encoded: dict[int, np.ndarray] = {}
    placed = []
    for shard in table.addressable_shards:
        if (first_row := shard.index[0].start or 0) not in encoded:
            encoded[first_row] = _encode(np.asarray(shard.data), codec, first_row)
        placed.append(jax.device_put(encoded[first_row], shard.device, may_alias=True))
    return jax.make_array_from_single_device_arrays((len(table), codec.row_bytes), by_rows, placed)
