"""When a GPU kernel applies. Each kernel's module adds its ``DTYPES``, and any ``refusal``."""

import importlib
import warnings
from collections.abc import Callable

import jax

from jaxops._base.target import Answer, Request, Target
from jaxops._jax.pytrees import PyTree
from jaxops.kernels_gpu.runtime.program import Route
from jaxops.lowering import rules as xla_rules

# What this process has warned about.
_warned: set[str] = set()


def find(request: Request) -> Answer:
    """The kernel that is named after the primitive, or the reason why it cannot be used."""
    if reason := _target_refusal(request.target):
        return reason
    module = importlib.import_module(f"jaxops.kernels_gpu.{request.name}")
    if reason := _array_refusal(request, module.DTYPES):
        return reason
    if hasattr(module, "refusal") and (
        reason := module.refusal(*request.operands, **request.params)
    ):
        return reason
    route = _route(request.target)
    if isinstance(route, str):
        return route
    return _kernel_or_xla(getattr(module, request.name), route, request)


def _route(target: Target) -> Route | str:
    """How kernels get to the target's GPU, or the reason why they cannot."""
    # A program for a CPU should not wait for these.
    from jaxops.kernels_gpu import self_check
    from jaxops.kernels_gpu.runtime import gpu, interpreter, routes

    if target.backend == "interpret":
        return interpreter.interpreted
    oldest, *others = gpu.candidates(target.device_kind)
    if oldest.has_triton:
        found = routes.choose(oldest, self_check.check)
    elif any(other.has_triton for other in others):
        found = (
            f"the program may run on the {oldest.name}, which is older than the "
            f"sm_{gpu.LEAST_CAPABILITY} that Triton needs. Hide that card with "
            "CUDA_VISIBLE_DEVICES, or name the others with jax.set_mesh"
        )
    else:
        return f"the GPU is older than sm_{gpu.LEAST_CAPABILITY}, which Triton needs"
    if isinstance(found, str) and target.backend == "auto":
        _warn_once("route", f"jaxops is using its slower XLA lowerings, because {found}.")
    return found


def _kernel_or_xla(kernel: Callable[..., PyTree], route: Route, request: Request) -> Answer:
    """The kernel, which under ``"auto"`` gives way to the XLA lowering if it fails to lower."""
    from jaxops.kernels_gpu.runtime.routes import summary

    def implementation(*operands: PyTree, target: Target, **params: object) -> PyTree:
        try:
            return kernel(*operands, route=route, **params)
        except Exception as error:
            if target.backend != "auto":
                raise
            _warn_once(
                request.name,
                f"jaxops is using the slower XLA lowering of {request.name}, because its kernel "
                f'could not be lowered ({summary(error)}). backend("pallas") raises that error.',
            )
        return xla_rules.find(request)(*operands, target=target, **params)

    return implementation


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
    for x in jax.tree.leaves((request.operands, request.results)):
        if x.size == 0 or request.target.examples == 0:
            return "an array is empty"
        if x.dtype.name not in dtypes:
            return f"the kernel does not handle {x.dtype}"
    return None


def _warn_once(subject: str, message: str) -> None:
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
