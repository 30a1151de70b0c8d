"""The two routes through Pallas: its Triton backend, and its interpreter."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxops._jax import versions
from jaxops.kernels_gpu.runtime.program import Index, Launch, Program

pallas_triton: Any = versions.pallas_triton()
AVAILABLE = pallas_triton is not None


class _CompiledProgram(Program):
    def _load(self, ref: Any, index: Index, mask: jax.Array, fill: jax.Array) -> jax.Array:
        return pallas_triton.load(ref.at[index], mask=mask, other=fill)

    def _store(self, ref: Any, index: Index, mask: jax.Array, tile: jax.Array) -> None:
        pallas_triton.store(ref.at[index], tile, mask=mask)


class _InterpretedProgram(Program):
    def _load(self, ref: Any, index: Index, mask: jax.Array, fill: jax.Array) -> jax.Array:
        return jnp.where(mask, ref[index], fill)

    def _store(self, ref: Any, index: Index, mask: jax.Array, tile: jax.Array) -> None:
        # The interpreter drops a lane that is out of bounds.
        ref[tuple(jnp.where(mask, i, length) for i, length in zip(index, ref.shape))] = tile


def through_pallas(launch: Launch, *operands: jax.Array) -> list[jax.Array]:
    """Compile the kernel with Pallas's Triton backend."""
    options = pallas_triton.CompilerParams(num_warps=launch.warps, num_stages=1)
    return _pallas_call(launch, _CompiledProgram, compiler_params=options)(*operands)


def interpreted(launch: Launch, *operands: jax.Array) -> list[jax.Array]:
    """Run the kernel as ordinary JAX on any platform, one program after another."""
    return _pallas_call(launch, _InterpretedProgram, interpret=True)(*operands)


def _pallas_call(
    launch: Launch, program_type: type[Program], **options: Any
) -> Callable[..., list[jax.Array]]:
    unvarying = jax.sharding.ManualAxisType()
    return pl.pallas_call(
        lambda *refs: launch.body(program_type(pl.program_id(0)), *refs),
        name=launch.name,
        out_shape=[
            jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=unvarying)
            for x in launch.results
        ],
        grid=(launch.programs,),
        input_output_aliases=launch.aliases,
        **options,
    )
