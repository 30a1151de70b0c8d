"""All that is specific to Pallas's Triton backend. Kernels reach memory only through `Program`."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

# JAX 0.12.2 removed the backend. The kernels can be interpreted without it, but not compiled.
try:
    from jax.experimental.pallas import triton as plt
except ImportError:
    AVAILABLE = False
else:
    AVAILABLE = True

FLOATS = frozenset({"float16", "bfloat16", "float32", "float64"})
INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))

Ref = Any
Index = tuple[Any, ...]


@dataclass(frozen=True)
class Program:
    """One program of a launch.

    Every access is masked, because the GPU neither clamps nor wraps an index. Data that is
    updated in place must be read through its output ref.
    """

    number: jax.Array
    interpreted: bool

    def load(self, ref: Ref, index: Index, mask: Any, other: Any = 0) -> jax.Array:
        shape = jnp.broadcast_shapes(*map(jnp.shape, index))
        mask, fill = jnp.broadcast_to(mask, shape), jnp.full(shape, other, ref.dtype)
        if self.interpreted:
            return jnp.where(mask, ref[index], fill)
        return plt.load(ref.at[index], mask=mask, other=fill)

    def store(self, ref: Ref, index: Index, value: jax.Array, mask: Any) -> None:
        shape = jnp.broadcast_shapes(*map(jnp.shape, index))
        mask = jnp.broadcast_to(mask, shape)
        value = jnp.broadcast_to(value, shape).astype(ref.dtype)
        if self.interpreted:  # which drops the lanes that are out of bounds
            ref[tuple(jnp.where(mask, i, n) for i, n in zip(index, ref.shape))] = value
        else:
            plt.store(ref.at[index], value, mask=mask)


def position_dtype(size: int) -> Any:
    """The integers that hold any flat position in an array, a tile's overhang included."""
    return jnp.int64 if size >= 2**30 else jnp.int32


def launch(
    name: str,
    kernel: Callable[..., None],
    programs: int,
    inputs: Any,
    outputs: Sequence[Any],
    *,
    interpret: bool,
    warps: int = 4,
) -> list[jax.Array]:
    """Run ``kernel(program, input refs, *output refs)`` for each program.

    Args:
        inputs: A pytree of arrays, which may hold None.
        outputs: For each, a ``ShapeDtypeStruct``, or an array to be updated in place.
    """
    leaves, tree = jax.tree.flatten(inputs)
    in_place = [i for i, x in enumerate(outputs) if not isinstance(x, jax.ShapeDtypeStruct)]
    # Flat positions need 64 bits here, which a cast gives only with x64 on.
    wide = any(position_dtype(x.size) == jnp.int64 for x in (*leaves, *outputs))

    def body(*refs: Ref) -> None:
        program = Program(pl.program_id(0), interpret)
        kernel(program, jax.tree.unflatten(tree, refs[: len(leaves)]), *refs[-len(outputs) :])

    local = jax.sharding.ManualAxisType()
    call = pl.pallas_call(
        body,
        name=f"jaxops_{name}",
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=local) for x in outputs],
        grid=(programs,),
        input_output_aliases={len(leaves) + n: i for n, i in enumerate(in_place)},
        compiler_params=None if interpret else plt.CompilerParams(num_warps=warps, num_stages=1),
        interpret=interpret,
    )
    with jax.enable_x64(True) if wide else nullcontext():
        return call(*leaves, *(outputs[i] for i in in_place))
