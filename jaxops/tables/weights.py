"""Reading the ``weight`` and ``padding_idx`` of a lookup."""

from typing import SupportsIndex, TypeAlias

import jax

from jaxops._base.checks import check_table
from jaxops._base.codecs import Codec
from jaxops._base.log_codes import LogCodec
from jaxops._frontend.arguments import as_array, as_padding
from jaxops._frontend.input_types import ArrayInput
from jaxops.tables.log_quantized import LogQuantized
from jaxops.tables.row_quantized import RowQuantized
from jaxops.tensor.dense_tensor import DenseTensor

Quantized: TypeAlias = LogQuantized | RowQuantized
TableInput: TypeAlias = ArrayInput | DenseTensor | Quantized


def stored_form(op: str, weight: TableInput) -> tuple[jax.Array, Codec | None]:
    """The array in which a table is stored, and its codec, which is None unless it is quantized."""
    if isinstance(weight, LogQuantized):
        return as_array(op, "weight", weight.codes), LogCodec(as_array(op, "dict", weight.dict))
    if not isinstance(weight, RowQuantized):
        return as_array(op, "weight", weight), None
    rows = weight._rows(op)
    if rows.ndim != 2:
        raise ValueError(
            f"{op}: the data of a RowQuantized must be a matrix, got shape {rows.shape}. "
            "For a stack of tables, put jax.vmap around the lookup, or around accept_quantized."
        )
    return rows, weight._codec


def as_table(
    op: str, weight: TableInput, padding_idx: SupportsIndex | None
) -> tuple[jax.Array, Codec | None, int]:
    """The stored rows, their codec, and the padding row."""
    table, codec = stored_form(op, weight)
    padding_idx = as_padding(op, padding_idx)
    check_table(op, table, padding_idx)
    return table, codec, padding_idx
