"""Decoding log-quantized codes."""

from collections.abc import Callable

import jax

from jaxops._base.log_codes import padded_dictionary
from jaxops._base.target import Target
from jaxops.lowering.native.runtime.bands import band_maker, decode, load, store
from jaxops.lowering.native.runtime.buffers import Buffer
from jaxops.lowering.native.runtime.launch import Matrix, launch
from jaxops.lowering.native.runtime.vectors import Banding


def _decode_kernel(banding: Banding) -> Callable[..., None]:
    band_at, lanes = band_maker(banding), banding.lanes

    def kernel(start: int, stop: int, codes: Buffer, entries: Buffer, out: Buffer) -> None:
        for number in range(start, stop):
            band = band_at(number * lanes)
            store(out, 0, band, decode(load(codes, 0, band), entries))

    return kernel


def dequantize_log(
    codes: jax.Array, dictionary: jax.Array, *, nan_past_end: bool, target: Target
) -> jax.Array:
    """All the codes are one long row, and each band of it is an item."""
    banding = Banding.of(codes.size)
    out = jax.ShapeDtypeStruct(codes.shape, dictionary.dtype)
    return launch(
        _decode_kernel,
        (banding,),
        (Matrix(codes, 1), padded_dictionary(dictionary, nan_past_end)),
        (Matrix(out, 1),),
        items=-(-codes.size // banding.lanes),
        elements=codes.size,
        target=target,
    )[0]
