"""Reading the ``weight`` and ``padding_idx`` of a lookup."""

from typing import SupportsIndex, TypeAlias

import jax

from jaxops._base.checks import check_table
from jaxops._frontend.arguments import as_array, as_padding
from jaxops._frontend.input_types import ArrayInput
from jaxops.tables.log_quantized import LogQuantized
from jaxops.tensor.dense_tensor import DenseTensor

TableInput: TypeAlias = ArrayInput | DenseTensor | LogQuantized


def as_table(
    op: str, weight: TableInput, padding_idx: SupportsIndex | None
) -> tuple[jax.Array, jax.Array | None, int]:
    """The stored rows, the dictionary that decodes them if they are codes, and the padding row."""
    dictionary = None
    if isinstance(weight, LogQuantized):
        dictionary = as_array(op, "dict", weight.dict)
        weight = weight.codes
    table = as_array(op, "weight", weight)
    padding_idx = as_padding(op, padding_idx)
    check_table(op, table, padding_idx)
    return table, dictionary, padding_idx
