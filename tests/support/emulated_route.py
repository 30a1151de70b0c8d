"""A route that compiles a kernel for an H100 by a real route, and executes the PTX on the CPU."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest import mock

import jax
import numpy as np
from jax import lax

import jaxops
import ptx_machine
from compile_for_gpu import GPUS, compile_for_gpu
from jaxops.kernels_gpu import strided  # noqa: F401 (it must see the real interpreter, not ours)
from jaxops.kernels_gpu.runtime import interpreter, routes
from jaxops.primitives.core.backend import ALLOWED


@contextmanager
def emulating(name="xla-triton"):
    """Make every kernel execute as PTX of the named route. A call that none takes raises."""
    executed = []
    route = emulated(name, lambda ptx: executed.append(ptx) or ptx)
    with (
        mock.patch.object(interpreter, "interpreted", route),
        mock.patch.dict(ALLOWED, interpret={"pallas"}),
        jax.default_device(jax.devices("cpu")[0]),
        jaxops.backend("interpret"),
    ):
        yield
    assert executed


def emulated(name="xla-triton", edit=lambda ptx: ptx):
    """A route that runs what the named one compiles, after ``edit`` has changed the text."""
    route = routes.ROUTES[name](GPUS["H100"][1])

    def batchable(launch, real_call, examples):
        @jax.custom_batching.custom_vmap
        def call(*operands):
            ptx, grid, results = _compile(launch, real_call, operands, examples)
            return _execute(edit(ptx), grid, launch, results, operands)

        @call.def_vmap
        def batched_call(size, mapped, *operands):
            # Broadcast what is updated in place here, so that the real call is one kernel alone.
            axes = [0 if m or n in launch.aliases else None for n, m in enumerate(mapped)]
            operands = [
                lax.broadcast(x, (size,)) if axis == 0 and not m else x
                for x, axis, m in zip(operands, axes, mapped)
            ]
            results = batchable(launch, jax.vmap(real_call, axes), examples * size)(*operands)
            return results, [True] * len(results)

        return call

    return lambda launch, *operands: batchable(launch, partial(route, launch), 1)(*operands)


def _compile(launch, real_call, operands, examples):
    types, x64 = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands], jax.enable_x64.value

    def build():
        with jax.enable_x64(x64):
            return compile_for_gpu(real_call, *types), jax.eval_shape(real_call, *types)

    # A new thread is outside the trace and the mesh that are in effect.
    with ThreadPoolExecutor(1) as pool:
        built, results = pool.submit(build).result()
    # The plugin's launcher keeps its grid, which has one axis, in a compressed message.
    sizes = dict(re.findall(r"grid_([xyz]) = (\d+)", built.hlo))
    grid = [int(sizes[axis]) for axis in "xyz"] if sizes else [launch.programs * examples, 1, 1]
    return built.kernels[launch.name].ptx, grid, results


def _execute(ptx, grid, launch, results, operands):
    # Bytes go through the callback, whose thread would narrow float64 under a local enable_x64.
    result_bytes = [jax.eval_shape(_to_bytes, x) for x in results]
    operand_of = {result: operand for operand, result in launch.aliases.items()}

    def run(*arrays):
        arrays = [np.array(x, order="C") for x in arrays]
        outputs = [
            arrays[operand_of[n]] if n in operand_of else np.full(x.shape, ptx_machine.POISON, "u1")
            for n, x in enumerate(result_bytes)
        ]
        ptx_machine.launch(ptx, grid, ptx_machine.WARP * launch.warps, arrays + outputs)
        return outputs

    outputs = jax.pure_callback(run, result_bytes, *map(_to_bytes, operands))
    return [_from_bytes(x, like.dtype) for x, like in zip(outputs, results)]


def _to_bytes(x):
    return x.astype(np.uint8) if x.dtype == bool else lax.bitcast_convert_type(x, np.uint8)


def _from_bytes(x, dtype):
    return x != 0 if np.dtype(dtype).kind == "b" else lax.bitcast_convert_type(x, dtype)
