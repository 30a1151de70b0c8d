"""The two routes to a GPU. Each hands our own Triton IR to XLA as a custom call."""

import functools
import math
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from jaxops._jax.custom_calls import Batch, mappable
from jaxops.kernels_gpu.runtime import triton_ir
from jaxops.kernels_gpu.runtime.gpu import LEAST_CAPABILITY
from jaxops.kernels_gpu.runtime.program import Launch, Route

# From a launch, its IR and its number of buffers, to a custom call's target and attributes.
_Describe = Callable[[Launch, str, int], tuple[str, dict[str, object]]]


def through_xla(capability: int) -> Route:
    """Compile kernels with the Triton inside XLA, which a later XLA may stop offering."""
    return functools.partial(_call, _describe_for_xla)


def through_triton_package(capability: int) -> Route:
    """Compile kernels with the ``triton`` package, for the CUDA plugin to launch."""
    return functools.partial(_call, functools.partial(_describe_for_plugin, capability))


def _describe_for_xla(launch: Launch, ir: str, buffers: int) -> tuple[str, dict[str, object]]:
    sizes = dict(num_warps=launch.warps, num_stages=1, grid_x=launch.programs, grid_y=1, grid_z=1)
    attributes = {name: np.int32(size) for name, size in sizes.items()}
    return "__gpu$xla.gpu.triton", dict(attributes, name=launch.name, ir=ir, debug=False)


def _describe_for_plugin(
    capability: int, launch: Launch, ir: str, buffers: int
) -> tuple[str, dict[str, object]]:
    from jaxlib import gpu_triton

    ptx, shared_bytes = compile_with_triton_package(ir, launch.warps)
    kernel = gpu_triton.TritonKernel(
        launch.name, launch.warps, 1, shared_bytes, ptx, "", capability
    )
    # No buffer needs zeroing, and each is aligned to 16 bytes.
    parameters = [gpu_triton.create_array_parameter(0, 16)] * buffers
    call = gpu_triton.TritonKernelCall(kernel, launch.programs, 1, 1, parameters)
    return "triton_kernel_call_ffi", dict(opaque=zlib.compress(call.to_proto(launch.name, b"")))


@functools.lru_cache(maxsize=256)
def compile_with_triton_package(ir: str, warps: int) -> tuple[str, int]:
    """The PTX, and how many bytes of shared memory it needs.

    It is PTX 8.0 for the oldest GPU that has kernels, which every later one takes. The plugin
    compiles it for the card that runs it, which may be any in the machine, with a ptxas that may be
    older than Triton's. What Triton writes for sm_90 or later suits that one generation alone.
    """
    import triton  # type: ignore[import-not-found, import-untyped, unused-ignore]

    options = dict(num_warps=warps, num_stages=1, ptx_version=80, enable_fp_fusion=False)
    target = triton.backends.compiler.GPUTarget("cuda", LEAST_CAPABILITY, 32)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ttir")
        source.write_text(ir)
        compiled = triton.compile(str(source), target, options)
    return compiled.asm["ptx"], compiled.metadata.shared


def _call(describe: _Describe, launch: Launch, *operands: jax.Array) -> list[jax.Array]:
    kernel = triton_ir.trace(launch, operands)
    # The batching rule outlives this trace, so it must not keep the tracers that the body holds.
    launch = launch._replace(body=lambda *refs: None)

    def call(batches: tuple[Batch, ...], *operands: jax.Array) -> list[jax.Array]:
        """Under ``vmap`` it stays one launch, with more programs."""
        sizes = [batch.size for batch in reversed(batches)]
        ir = triton_ir.to_text(launch.name, kernel, launch.programs, batches)
        whole = launch._replace(programs=launch.programs * math.prod(sizes))
        target, attributes = describe(whole, ir, len(kernel.buffers))
        results = [jax.ShapeDtypeStruct((*sizes, *x.shape), x.dtype) for x in launch.results]
        custom_call = jax.ffi.ffi_call(target, results, input_output_aliases=launch.aliases)
        return list(custom_call(*operands, **attributes))

    return list(mappable(call, in_place=launch.aliases)(*operands))
