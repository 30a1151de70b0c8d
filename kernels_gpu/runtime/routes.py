"""Finding out, once, by which route this JAX can compile a kernel."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractDevice, AbstractMesh

from jaxops._jax import versions
from jaxops.kernels_gpu.runtime import custom_calls, pallas
from jaxops.kernels_gpu.runtime.gpu import Gpu
from jaxops.kernels_gpu.runtime.launch import launch
from jaxops.kernels_gpu.runtime.program import Program, Ref, Route

# The routes to a GPU, the preferred one first.
ROUTES: dict[str, Route] = {
    **({"pallas": pallas.through_pallas} if pallas.AVAILABLE else {}),
    "xla-triton": custom_calls.through_xla,
    "triton-package": custom_calls.through_triton_package,
}


def choose(gpu: Gpu) -> Route | str:
    """The first route that works, or what went wrong with each and how to mend it."""
    named = jax.sharding.get_abstract_mesh().abstract_device
    failures = []
    for name, route in ROUTES.items():
        failure = try_route(route, gpu, named)
        if failure is None:
            return route
        failures.append(f"{name}: {failure}")
    return (
        f"this JAX could not compile a Triton kernel ({'; '.join(failures)}). Install the triton "
        'package, which is the extra "jaxops[triton]", or a JAX no later than 0.12.1'
    )


@functools.cache
def try_route(route: Route, gpu: Gpu, named: AbstractDevice | None) -> str | None:
    """Compile a tiny kernel, or only lower it if the GPU is elsewhere. Gives the error, if any."""

    def kernel(program: Program, source: Ref, out: Ref) -> None:
        index = (lax.iota(jnp.int32, 32),)
        program.store(out, index, program.load(source, index, True), True)

    def copy(x: jax.Array) -> list[jax.Array]:
        return launch("probe", kernel, 1, x, [jax.ShapeDtypeStruct(x.shape, x.dtype)], route=route)

    def build() -> None:
        vector = jax.ShapeDtypeStruct((32,), jnp.float32)
        if gpu.device is None:
            with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=named)):
                jax.jit(copy).trace(vector).lower(lowering_platforms=("cuda",))
        else:
            with jax.default_device(gpu.device):
                jax.jit(copy).lower(vector).compile()

    # A new thread is outside the caller's trace, mesh and other contexts.
    with versions.without_triton_deprecation(), ThreadPoolExecutor(1) as pool:
        error = pool.submit(build).exception()
    if error is None:
        return None
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
