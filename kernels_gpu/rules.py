"""When a GPU kernel applies. Each kernel's module adds its ``DTYPES`` and its own ``refusal``."""

import importlib
from types import ModuleType

import jax

from jaxops._base.target import Answer, Request, Target

# Triton addresses an array of this many bytes with offsets that are 32-bit, signed, and too small.
_WRAPPING_SIZES = range(2**31, 2**32 + 1)


def find(request: Request) -> Answer:
    """The kernel that is named after the primitive, or the reason why it cannot be used."""
    if reason := _target_refusal(request.target):
        return reason
    module = _import(request.name)
    for x in jax.tree.leaves((request.operands, request.results)):
        if x.size == 0:
            return "an array is empty"
        if x.dtype.name not in module.DTYPES:
            return f"the kernel does not handle {x.dtype}"
        if x.dtype.itemsize == 1 and x.size in _WRAPPING_SIZES:
            return "Triton's offsets wrap in a one-byte array of 2 to 4 GiB"
    if reason := module.refusal(*request.operands, **request.params):
        return reason
    kernel = getattr(module, request.name)
    return lambda *operands, target, **params: kernel(
        *operands, interpret=target.backend == "interpret", **params
    )


def _target_refusal(target: Target) -> str | None:
    compiled = target.backend != "interpret"
    if compiled and target.platform != "cuda":
        return "the program is not being compiled for CUDA"
    if target.symbolic:
        return "a shape is symbolic"
    if target.exporting and target.backend == "auto":
        return "jax.export rejects Triton calls"
    if target.mesh is not None:
        return "the operands are spread over mesh axes that the kernel cannot follow"
    if compiled and not _import("runtime.pallas").AVAILABLE:
        return "this JAX has no Pallas Triton backend (0.12.1 is the last release with one)"
    return None


def _import(name: str) -> ModuleType:
    return importlib.import_module(f"jaxops.kernels_gpu.{name}")
