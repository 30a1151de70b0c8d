"""Finding out, once, by which route this JAX can compile and run a kernel."""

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

# Runs some kernels by a route on the default device, and raises if their results are wrong.
Check = Callable[[Route], None]

# What went wrong with each route on each model of GPU, or None.
_failures: dict[tuple[object, ...], str | None] = {}


def choose(gpu: Gpu, check: Check) -> Route | str:
    """The first route that works, or what went wrong with each and how to mend it."""
    failures = []
    for name, route_for in ROUTES.items():
        key = route_for, gpu.name, gpu.device is None
        if key not in _failures:
            _failures[key] = try_route(route_for, gpu, check)
        if _failures[key] is None:
            return route_for(gpu.capability)
        failures.append(f"{name}: {_failures[key]}")
    return (
        f"no route to its Triton kernels works ({'; '.join(failures)}). If one could not compile, "
        'install the triton package, which is the extra "jaxops[triton]", or a JAX no later than '
        "0.12.1. If a result was wrong, please report it"
    )


def try_route(route_for: Callable[[int], Route], gpu: Gpu, check: Check) -> str | None:
    """Compile a tiny kernel and run the check. Gives the error, if any.

    If the GPU is elsewhere, the tiny kernel is only lowered.
    """
    route = route_for(gpu.capability)

    def attempt() -> None:
        with (
            jax.default_device(gpu.device),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            jax.transfer_guard("allow"),
            jax.disable_jit(False),
        ):
            probe = jax.jit(lambda x: launch("probe", _probe, 1, None, [x], route=route))
            traced = probe.trace(jax.ShapeDtypeStruct((32,), jnp.float32))
            if gpu.device is None:
                traced.lower(lowering_platforms=("cuda",))
            else:
                traced.lower().compile()
                check(route)

    # A new thread is outside the caller's trace, mesh and other contexts, but not global settings.
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(attempt).exception()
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
