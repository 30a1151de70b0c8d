"""Choosing, while a primitive is lowered, between its XLA lowering and its kernel."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import jax
from jax.export import is_symbolic_dim
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jaxops import _compat, _sharding
from jaxops.lowering.target import Target

# Triton addresses an array of this many bytes with offsets that are 32-bit, signed, and too small.
_WRAPPING_SIZES = range(2**31, 2**32 + 1)


@dataclass(frozen=True)
class Site:
    """One use of a primitive in a program that is being lowered."""

    name: str
    backend: str
    platform: str | None
    mapped: bool
    exporting: bool
    symbolic: bool
    # The devices that the operands are spread over, if XLA is to partition the lowering.
    mesh: AbstractMesh | None

    @classmethod
    def of(
        cls,
        ctx: mlir.LoweringRuleContext,
        name: str,
        backend: str,
        platform: str | None,
        mapped: bool,
    ) -> "Site":
        avals: Any = [*ctx.avals_in, *ctx.avals_out]
        mesh: AbstractMesh | None = _sharding.mesh_of(avals)
        assert mesh is not None
        if not mesh.explicit_axes and all(mesh.shape[axis] == 1 for axis in mesh.auto_axes):
            count = _compat.device_count(ctx)
            mesh = AbstractMesh((count,), ("devices",)) if count > 1 else None
        symbolic = any(is_symbolic_dim(size) for x in avals for size in x.shape)
        return cls(name, backend, platform, mapped, _compat.is_exporting(ctx), symbolic, mesh)


def run(
    site: Site, xla: Callable[..., Any], kernel: str | None, *operands: Any, **params: Any
) -> Any:
    """Trace the implementation that suits ``site``. ``kernel`` is ``"module.function"``."""
    target = Target(site.platform == "cpu", site.mesh, site.mapped, site.symbolic, site.exporting)
    lowering = partial(xla, *operands, target=target, **params)
    if kernel is None or site.backend == "xla":
        return lowering()
    if site.backend == "auto" and site.platform != "cuda":
        return lowering()
    found = _find_kernel(site, kernel, operands, params, lowering)
    if not isinstance(found, str):
        return found(*operands, interpret=site.backend == "interpret", **params)
    if site.backend == "pallas":
        raise NotImplementedError(
            f"{site.name}: no Pallas kernel applies, because {found}. "
            'backend("auto") uses the XLA lowering in such cases.'
        )
    return lowering()


def _find_kernel(
    site: Site, kernel: str, operands: Any, params: dict[str, Any], lowering: Callable[[], Any]
) -> Callable[..., Any] | str:
    """The kernel, or the reason why it cannot be used."""
    if site.backend != "interpret" and site.platform != "cuda":
        return "the program is not being compiled for CUDA"
    if site.symbolic:
        return "a shape is symbolic"
    if site.exporting and site.backend == "auto":
        return "jax.export rejects Triton calls"
    if site.mesh is not None:
        return "the operands are spread over mesh axes that the kernel cannot follow"
    module_name, function = kernel.split(".")
    if site.backend != "interpret" and not _import_kernels("triton").AVAILABLE:
        return "this JAX has no Pallas Triton backend (0.12.1 is the last release with one)"
    module = _import_kernels(module_name)
    for x in jax.tree.leaves((operands, jax.eval_shape(lowering))):
        if x.size == 0:
            return "an array is empty"
        if x.dtype.name not in module.DTYPES:
            return f"the kernel does not handle {x.dtype}"
        if x.dtype.itemsize == 1 and x.size in _WRAPPING_SIZES:
            return "Triton's offsets wrap in a one-byte array of 2 to 4 GiB"
    return module.refusal(*operands, **params) or getattr(module, function)


def _import_kernels(name: str) -> ModuleType:
    return importlib.import_module(f"jaxops.kernels_gpu.{name}")
