"""Which dtypes the kernels can compute in."""

import functools
from typing import Any

from numba.core.registry import cpu_target

_FLOATS = ("bfloat16", "float16", "float32", "float64")


def float_refusal(*dtypes: Any) -> str | None:
    """Why a kernel cannot compute in one of these dtypes, if so."""
    for dtype in dtypes:
        if dtype.name not in _FLOATS:
            return f"the kernel does not compute in {dtype}"
        if dtype.name == "float16" and not _converts_float16():
            return "this processor cannot convert float16"
    return None


@functools.cache
def _converts_float16() -> bool:
    """On x86 without F16C, LLVM would call a library that the process may lack."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return not triple.startswith("x86") or "+f16c" in features
