"""Reading and building the sharding that a JAX type carries."""

import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, PartitionSpec
from jax.typing import DTypeLike

from jaxops._jax.pytrees import PyTree, SameTree
from jaxops._jax.shapes import Dim

# The mesh axes that split one axis of an array.
MeshAxes = str | tuple[str, ...] | None
Spec = tuple[MeshAxes, ...]


def aval(x: object) -> ShapedArray:
    return x if isinstance(x, ShapedArray) else jax.typeof(x)


def spec(x: object) -> Spec:
    """For each axis of ``x``, the explicit mesh axes that split it, or None."""
    found = tuple(aval(x).sharding.spec.partitions)
    return found + (None,) * (aval(x).ndim - len(found))


def mesh_of(*operands: PyTree) -> AbstractMesh:
    """The mesh that any of the operands lives on, else the one in context, which may be empty."""
    meshes = (aval(x).sharding.mesh for x in jax.tree.leaves(operands))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def on_mesh(x: object) -> jax.NamedSharding | None:
    """How ``x`` lies on its mesh, if it has one. A tracer knows only what its type says."""
    placement = getattr(aval(x) if isinstance(x, jax.core.Tracer) else x, "sharding", None)
    is_named = isinstance(placement, jax.NamedSharding) and not placement.mesh.empty
    return placement if is_named else None


def result_type(
    like: ShapedArray,
    shape: Sequence[Dim],
    dtype: DTypeLike,
    axes: Spec = (),
    *,
    beside: PyTree = (),
) -> ShapedArray:
    """A type that varies as ``like`` does, split by ``axes`` of the mesh that it or ``beside`` has.

    A fresh ``ShapedArray`` would drop both facts.
    """
    sharding = jax.NamedSharding(mesh_of(like, beside), PartitionSpec(*axes))
    return like.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def names(axes: Iterable[MeshAxes]) -> tuple[str, ...]:
    """The mesh axes named in some entries of a spec."""
    return tuple(jax.tree.leaves(tuple(axes)))


def without(axes: Spec, taken: Spec) -> Spec:
    """``axes`` less the entries that use a mesh axis of ``taken``: each can split one axis only."""
    return tuple(None if set(names([entry])) & set(names(taken)) else entry for entry in axes)


def reshard(x: jax.Array, axes: Spec) -> jax.Array:
    """``x`` split by ``axes`` of its explicit mesh. Off such a mesh, ``x`` itself."""
    axes = (*axes, *(None,) * (x.ndim - len(axes)))
    if spec(x) == axes:
        return x
    return jax.sharding.reshard(x, jax.NamedSharding(mesh_of(x), PartitionSpec(*axes)))


def split_like(x: jax.Array, other: jax.Array | ShapedArray, axes: Spec) -> jax.Array:
    """``x`` on the explicit mesh of ``other``, split by ``axes``."""
    return jax.sharding.reshard(x, jax.NamedSharding(mesh_of(other), PartitionSpec(*axes)))


def place_like(x: jax.Array, other: jax.Array) -> jax.Array:
    """``x`` on the explicit mesh of ``other``, and split as it is."""
    sharding = aval(other).sharding
    return jax.sharding.reshard(x, sharding) if sharding.mesh.explicit_axes else x


def for_current_mesh(like: ShapedArray) -> ShapedArray:
    """``like``, but unsplit if it is from a mesh with other axis types, as in ``auto_axes``."""
    current, own = jax.sharding.get_abstract_mesh(), like.sharding.mesh
    if current.empty or own.empty or own == current:
        return like
    return like.update(sharding=jax.NamedSharding(current, PartitionSpec()))


def conform(x: jax.Array, like: ShapedArray) -> jax.Array:
    """``x`` with the mesh and the sharding that the type ``like`` has, if it has any."""
    if like.sharding.mesh.empty or aval(x).sharding == like.sharding:
        return x
    return jax.sharding.reshard(x, like.sharding)


def to_current_mesh(x: jax.Array) -> jax.Array:
    """``x`` in a form that operations accept under the mesh in context."""
    return conform(x, for_current_mesh(aval(x)))


def unsplit(x: jax.Array, leading: int = 1) -> jax.Array:
    """``x`` with its leading axes whole on every device of its explicit mesh."""
    return reshard(x, (None,) * leading + spec(x)[leading:])


def device_count(x: jax.Array, axes: MeshAxes) -> int:
    """How many devices lie along these axes of the mesh of ``x``."""
    return math.prod(mesh_of(x).shape[name] for name in names([axes]))


def divides(x: jax.Array, axes: MeshAxes, length: Dim) -> bool:
    """Whether there are such axes in the mesh of ``x``, and they can split ``length`` evenly."""
    if axes is None or not isinstance(length, int) or length == 0:
        return False
    return length % device_count(x, axes) == 0


def flatten_split(x: jax.Array, rank: int, axes: MeshAxes) -> jax.Array:
    """``x`` with one axis for its first ``rank``, one of which ``axes`` split. Nothing moves."""
    x = jnp.moveaxis(x, spec(x).index(axes), 0)
    x = reshard(x, (axes, *(None,) * (rank - 1), *spec(x)[rank:]))
    return x.reshape(math.prod(x.shape[:rank]), *x.shape[rank:])


def join_within_shards(arrays: Sequence[jax.Array]) -> jax.Array:
    """Concatenate what each device has of arrays that are split alike, so that nothing moves."""
    axes = spec(arrays[0])
    devices = device_count(arrays[0], axes[0])
    by_device = [reshard(x, axes).reshape(devices, len(x) // devices, *x.shape[1:]) for x in arrays]
    return jnp.concatenate(by_device, 1).reshape(sum(map(len, arrays)), *arrays[0].shape[1:])


def varying(*operands: PyTree) -> frozenset[str]:
    """The ``shard_map`` axes over which any operand varies."""
    leaves = jax.tree.leaves(operands)
    return frozenset().union(*(aval(x).manual_axis_type.varying for x in leaves))


def vary_over(x: jax.Array, axes: frozenset[str]) -> jax.Array:
    missing = axes - varying(x)
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def automatic(
    fun: Callable[..., SameTree], mesh: AbstractMesh, results: PyTree
) -> Callable[..., SameTree]:
    """``fun`` with XLA choosing the shardings inside, and results sharded like ``results``."""
    if not mesh.explicit_axes:
        return fun

    def call(*args: PyTree) -> SameTree:
        out = jax.tree.map(lambda x: PartitionSpec(*spec(x)), results)
        with jax.sharding.use_abstract_mesh(mesh):
            plain = jax.tree.map(without_reduced, args)
            return jax.sharding.auto_axes(fun, axes=mesh.explicit_axes, out_sharding=out)(*plain)

    return call


def without_reduced(x: jax.Array) -> jax.Array:
    """``x`` with a sharding that is neither reduced nor unreduced.

    Through ``auto_axes``, the cotangent of a reduced array would count once on every device.
    """
    own = aval(x).sharding.spec
    return jax.sharding.reshard(x, PartitionSpec(*spec(x))) if own.reduced or own.unreduced else x


def per_shard(
    fun: Callable[..., SameTree], mesh: AbstractMesh, in_specs: PyTree, out_specs: PyTree
) -> Callable[..., SameTree]:
    """``fun`` run on each shard of an explicit mesh, after resharding operands to ``in_specs``."""

    def place(operand: PyTree, to: PyTree) -> PyTree:
        return jax.sharding.reshard(operand, to) if jax.tree.leaves(operand) else operand

    def call(*args: PyTree) -> SameTree:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.shard_map(
                fun,
                in_specs=in_specs,
                out_specs=out_specs,
                axis_names=set(mesh.explicit_axes),
                check_vma=False,
            )(*map(place, args, in_specs))

    return call
