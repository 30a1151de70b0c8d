"""The container of log-quantized data."""

from typing import NamedTuple

import jax

from jaxops._frontend import display


class LogQuantized(NamedTuple):
    """int8 codes and the dictionary that decodes them, in the order `dequantize_log` takes.

    `embedding` and `embedding_bag` take one as their table, and decode only the rows they read.

    Attributes:
        codes: The sign in the top bit, and an index into ``dict`` in the other seven.
        dict: Up to 128 magnitudes.
    """

    codes: jax.Array
    dict: jax.Array

    def __repr__(self) -> str:
        return display.log_quantized_text(self.codes, self.dict)

    def _repr_html_(self) -> str:
        return display.log_quantized_html(self.codes, self.dict)


jax.export.register_namedtuple_serialization(LogQuantized, serialized_name="jaxops.LogQuantized")
