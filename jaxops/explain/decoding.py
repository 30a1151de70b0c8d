"""The check for a quantized table that is decoded whole."""

from jaxops._jax import scopes
from jaxops.explain.dataflow import Dataflow, uses_of, versions_of
from jaxops.explain.report import Finding
from jaxops.primitives.dequantize_log import dequantize_log_p


def decoded_whole(flow: Dataflow) -> dict[int, Finding]:
    """By their positions among the inputs, the quantized tables of which every row is decoded."""
    found = {}
    for number, codes in enumerate(flow.inputs):
        for use in uses_of(versions_of(codes)):
            operation = use.operation
            is_log = operation.primitive is dequantize_log_p.primitive and use.position == 0
            if is_log or operation.is_within(scopes.DECODING):
                found[number] = Finding(
                    "decoded whole",
                    "Every row of this quantized table is decoded at once, at each call, which "
                    "can take more memory than the table did before it was quantized.",
                    operation.source,
                    "Look up only the rows that are needed. To score all rows, as for a top-k "
                    "search or a tied output layer, loop over blocks of rows and read each block "
                    "with jaxops.embedding.",
                )
    return found
