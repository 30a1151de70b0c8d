"""What the processor that Numba compiles for can do."""

import functools

import numpy as np
from numba.core.registry import cpu_target

_FLOATS = ("bfloat16", "float16", "float32", "float64")


@functools.cache
def _x86_features() -> list[str] | None:
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return features.split(",") if triple.startswith("x86") else None


def has_x86_feature(name: str) -> bool:
    return f"+{name}" in (_x86_features() or ())


def float_refusal(*dtypes: np.dtype) -> str | None:
    """Why a kernel cannot compute in one of these dtypes, if so."""
    for dtype in dtypes:
        if dtype.name not in _FLOATS:
            return f"the kernel does not compute in {dtype}"
        # LLVM would call a library that the process may lack.
        if dtype.name == "float16" and _x86_features() is not None and not has_x86_feature("f16c"):
            return "this processor cannot convert float16"
    return None
