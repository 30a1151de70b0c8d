"""The route that needs no GPU: Pallas's interpreter."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops.kernels_gpu.runtime.program import Index, Launch, Program


class _InterpretedProgram(Program):
    def _load(self, ref: Any, index: Index, mask: jax.Array, fill: jax.Array) -> jax.Array:
        return jnp.where(mask, ref[index], fill)

    def _store(self, ref: Any, index: Index, mask: jax.Array, tile: jax.Array) -> None:
        # The interpreter drops a lane that is out of bounds.
        ref[tuple(jnp.where(mask, i, length) for i, length in zip(index, ref.shape))] = tile


def interpreted(launch: Launch, *operands: jax.Array) -> list[jax.Array]:
    """Run the kernel as ordinary JAX on any platform, one program after another."""
    from jax.experimental import pallas as pl  # A program for a GPU should not wait for it.

    unvarying = jax.sharding.ManualAxisType()
    return pl.pallas_call(
        lambda *refs: launch.body(_InterpretedProgram(pl.program_id(0)), *refs),
        name=launch.name,
        out_shape=[
            jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=unvarying)
            for x in launch.results
        ],
        grid=(launch.programs,),
        input_output_aliases=launch.aliases,
        interpret=True,
    )(*operands)
