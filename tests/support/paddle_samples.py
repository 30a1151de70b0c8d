"""The files that Paddle saved, and bytes laid out as it does; see `data/paddle/FORMAT.md`."""

import struct
from pathlib import Path

import jax.numpy as jnp
import numpy as np

SMALL = Path(__file__).parents[1] / "data" / "paddle" / "cases" / "files"
SAVED = Path(__file__).parents[1] / "data" / "paddle" / "saved"
EXPORTS, RUNS = SAVED.with_name("exports"), SAVED.with_name("runs")
STREAMS = [*sorted(SMALL.glob("*.pdtensor")), SAVED / "inference.pdiparams"]

DTYPES = ["bool", "int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32"]
DTYPES += ["float64", "complex64", "complex128"]
FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]


def counting(dtype):
    return np.arange(6).reshape(2, 3).astype(jnp.dtype(dtype))


def assert_same(found, expected):
    """Equal in dtype, shape and bits."""
    found = np.asarray(found)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def words(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


def stream(header, descriptor, elements=b""):
    """A stream with these 64-bit words between its two versions."""
    size = struct.pack("<i", len(descriptor))
    return bytes(4) + words(*header) + bytes(4) + size + descriptor + elements
