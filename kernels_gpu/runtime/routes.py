"""Finding out, once, by which route this JAX can compile a kernel."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.kernels_gpu.runtime import custom_calls
from jaxops.kernels_gpu.runtime.gpu import Gpu
from jaxops.kernels_gpu.runtime.launch import launch
from jaxops.kernels_gpu.runtime.program import Program, Ref, Route

# The routes to a GPU, the preferred one first. Each is made for a compute capability.
ROUTES: dict[str, Callable[[int], Route]] = {
    "xla-triton": custom_calls.through_xla,
    "triton-package": custom_calls.through_triton_package,
}


def choose(gpu: Gpu) -> Route | str:
    """The first route that works, or what went wrong with each and how to mend it."""
    failures = []
    for name, route_for in ROUTES.items():
        failure = try_route(route_for, gpu)
        if failure is None:
            return route_for(gpu.capability)
        failures.append(f"{name}: {failure}")
    return (
        f"this JAX could not compile a Triton kernel ({'; '.join(failures)}). Install the triton "
        'package, which is the extra "jaxops[triton]", or a JAX no later than 0.12.1'
    )


@functools.cache
def try_route(route_for: Callable[[int], Route], gpu: Gpu) -> str | None:
    """Compile a tiny kernel, or only lower it if the GPU is elsewhere. Gives the error, if any."""

    def call(x: jax.Array) -> list[jax.Array]:
        return launch("probe", _probe, 1, None, [x], route=route_for(gpu.capability))

    def build() -> None:
        with jax.default_device(gpu.device):
            traced = jax.jit(call).trace(jax.ShapeDtypeStruct((32,), jnp.float32))
            lowered = traced.lower(lowering_platforms=("cuda",))
            if gpu.device is not None:
                lowered.compile()

    # A new thread is outside the caller's trace, mesh and other contexts.
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(build).exception()
    return None if error is None else summary(error)


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _probe(program: Program, _: None, vector: Ref) -> None:
    """Has a loop, a reduction, a scan and a library call, in case a later Triton changes one.

    XLA compiles a real kernel with the rest of the program, when it is too late to fall back.
    """
    index = (lax.iota(jnp.int32, 32),)
    x = program.load(vector, index, True)
    x = lax.while_loop(lambda x: x.sum() < 1, lambda x: lax.cumsum(lax.sqrt(x)), x)
    program.store(vector, index, x, True)
