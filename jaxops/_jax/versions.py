"""What one supported version of JAX has or does, and another does not."""

import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import jax

# Before 0.12, XLA:CPU scatters into a bfloat16 array by converting all of it to float32.
CPU_WIDENS_BFLOAT16_SCATTER = jax.__version_info__ < (0, 12)

# Not every version exports this class.
DynamicSlice: Any = type(jax.ds(0, 1))


def pallas_triton() -> ModuleType | None:
    """The Triton back end of Pallas. JAX 0.12.2 removed it, and kept the interpreter."""
    try:
        return importlib.import_module("jax.experimental.pallas.triton")
    except ImportError:
        return None


@contextmanager
def without_triton_deprecation() -> Iterator[None]:
    """JAX warns at each lowering of a Triton kernel, which users can do nothing about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
        yield
