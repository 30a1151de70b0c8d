"""When a GPU kernel applies. Each kernel's module adds its ``DTYPES``, and any ``refusal``."""

import functools
import importlib
import warnings

import jax

from jaxops._base.target import Answer, Request, Target


def find(request: Request) -> Answer:
    """The kernel that is named after the primitive, or the reason why it cannot be used."""
    target = request.target
    if reason := _target_refusal(target):
        return reason
    # These import Pallas, which a program for a CPU should not wait for.
    from jaxops.kernels_gpu.runtime import gpu, pallas, routes

    module = importlib.import_module(f"jaxops.kernels_gpu.{request.name}")
    if reason := _array_refusal(request, module.DTYPES):
        return reason
    if hasattr(module, "refusal") and (
        reason := module.refusal(*request.operands, **request.params)
    ):
        return reason
    if target.backend == "interpret":
        route = pallas.interpreted
    else:
        model = gpu.target_gpu()
        if model.capability < gpu.LEAST_CAPABILITY:
            return f"the GPU is older than sm_{gpu.LEAST_CAPABILITY}, which Triton needs"
        found = routes.choose(model)
        if isinstance(found, str):
            if target.backend == "auto":
                _warn_once(f"jaxops is using its slower XLA lowerings, because {found}.")
            return found
        route = found
    kernel = getattr(module, request.name)
    return lambda *operands, target, **params: kernel(*operands, route=route, **params)


def _target_refusal(target: Target) -> str | None:
    if target.backend != "interpret" and target.platform != "cuda":
        return "the program is not being compiled for CUDA"
    if target.symbolic:
        return "a shape is symbolic"
    if target.exporting and target.backend == "auto":
        return "jax.export rejects Triton calls"
    if target.mesh is not None:
        return "the operands are spread over mesh axes that the kernel cannot follow"
    return None


def _array_refusal(request: Request, dtypes: frozenset[str]) -> str | None:
    examples = 1 if request.target.examples is None else request.target.examples
    for x in jax.tree.leaves((request.operands, request.results)):
        if x.size * examples == 0:
            return "an array is empty"
        if x.dtype.name not in dtypes:
            return f"the kernel does not handle {x.dtype}"
        # Pallas turns to 64-bit offsets above 4 GiB, but its 32-bit ones are signed. An operand
        # may have any of the batch axes, so its whole size is only known to lie in a range.
        if x.dtype.itemsize == 1 and x.size <= 2**32 and x.size * examples >= 2**31:
            return "Triton's offsets wrap in a one-byte array of 2 to 4 GiB, with any vmap's batch"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
