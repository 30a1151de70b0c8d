"""Converting between the bytes of a `RowQuantized` and those of PyTorch and FBGEMM, in NumPy.

A PyTorch row holds unsigned codes, a step and a minimum, and an element is
``minimum + step * code``. The step and the minimum are float32 for 8-bit codes, and float16 for
4-bit codes. jaxops's codes are PyTorch's with the top bit flipped, so a conversion never quantizes
again.
"""

import numpy as np

from jaxops._base.row_codes import RowCodec

_FLOATS: dict[int, np.dtype] = {8: np.dtype("<f4"), 4: np.dtype("<f2")}
_TOP_BITS = {8: np.uint8(0x80), 4: np.uint8(0x88)}


def width_of(op: str, packed: np.ndarray, bits: int) -> int:
    if packed.dtype != np.uint8:
        raise TypeError(
            f"{op}: packed must be uint8, as from torch.ops.quantized.embedding_bag_byte_prepack, "
            f"got {packed.dtype}"
        )
    trailer = 2 * _FLOATS[bits].itemsize
    if packed.ndim != 2 or packed.shape[1] <= trailer:
        raise ValueError(
            f"{op}: packed must be a matrix whose rows are {bits}-bit codes and then {trailer} "
            f"bytes, got shape {packed.shape}"
        )
    return (packed.shape[1] - trailer) * 8 // bits


def from_torch(op: str, packed: np.ndarray, codec: RowCodec) -> np.ndarray:
    codes, numbers = np.split(packed, [codec.scale_start], 1)
    with np.errstate(over="ignore", invalid="ignore"):
        step, minimum = numbers.copy().view(_FLOATS[codec.bits]).astype(np.float64).T
        scale = step / codec.unit
        ours = np.stack([scale, minimum + scale], 1).astype(codec.scale_dtype.newbyteorder("<"))
    if (bad := np.flatnonzero(~np.isfinite(ours).all(1) | (step < 0))).size:
        raise ValueError(
            f"{op}: row {bad[0]} has a step of {step[bad[0]]} and a minimum of {minimum[bad[0]]}. "
            f"Is this a table of PyTorch's with bits={codec.bits}?"
        )
    return np.hstack([codes ^ _TOP_BITS[codec.bits], ours.view(np.uint8)])


def to_torch(op: str, data: np.ndarray, codec: RowCodec) -> np.ndarray:
    if codec.width * codec.bits % 8:
        raise ValueError(f"{op}: PyTorch's 4-bit rows have an even width, got {codec.width}")
    codes, numbers = np.split(data, [codec.scale_start], 1)
    scale, bias = numbers.copy().view(codec.scale_dtype.newbyteorder("<")).astype(np.float64).T
    exact = np.stack([scale * codec.unit, bias - scale], 1)
    with np.errstate(over="ignore"):
        theirs = exact.astype(_FLOATS[codec.bits])
    if (bad := np.flatnonzero(~np.isfinite(theirs).all(1))).size:
        raise ValueError(
            f"{op}: row {bad[0]} starts at {exact[bad[0], 1]:g} in steps of {exact[bad[0], 0]:g}, "
            f"which the {theirs.dtype} of PyTorch's {codec.bits}-bit rows cannot hold"
        )
    return np.hstack([codes ^ _TOP_BITS[codec.bits], theirs.view(np.uint8)])
