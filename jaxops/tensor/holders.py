"""The storage of a holder: the flat array in which a `DenseTensor` keeps its elements."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._frontend import x64

Placement: TypeAlias = "jax.Device | jax.sharding.Sharding"  # type: ignore[name-defined]


class StorageProperties(NamedTuple):
    """Where a holder lives. Under a trace only its type is known, so ``devices`` is None."""

    sharding: jax.sharding.Sharding
    devices: frozenset[jax.Device] | None  # type: ignore[name-defined]
    memory_kind: str | None
    nbytes: int


def storage_of(holder: jax.Array) -> StorageProperties:
    holder = jnp.asarray(holder)  # `jax.device_get` leaves a NumPy array here
    if isinstance(holder, jax.core.Tracer):
        return StorageProperties(jax.typeof(holder).sharding, None, None, holder.nbytes)
    sharding = holder.sharding
    return StorageProperties(
        sharding, frozenset(holder.devices()), sharding.memory_kind, holder.nbytes
    )


def replicated(placement: Placement) -> Placement:
    """The same devices, each with the whole of an array."""
    return placement.update(spec=jax.P()) if isinstance(placement, jax.NamedSharding) else placement


def reinterpreted(op: str, holder: jax.Array, dtype: np.dtype) -> jax.Array:
    """The holder's bytes as ``dtype``, less those at the end that do not fill an element."""
    narrow = jax.dtypes.canonicalize_dtype(dtype)
    if narrow == holder.dtype:
        return holder
    if narrow != dtype or jax.dtypes.canonicalize_dtype(holder.dtype) != holder.dtype:
        raise TypeError(f"{op}: cannot read a holder of {holder.dtype} as {dtype}. {x64.REMEDY}")
    group = max(jax.dtypes.itemsize_bits(dtype) // jax.dtypes.itemsize_bits(holder.dtype), 1)
    return jnp.asarray(holder)[: holder.size - holder.size % group].view(dtype)


def can_be_read_together(*holders: object) -> bool:
    """Not if one is donated or a transformation's placeholder, or they are on different devices."""
    if not all(isinstance(x, np.ndarray | jax.Array) for x in holders):
        return False
    placed = [x for x in holders if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)]
    if any(x.is_deleted() for x in placed):
        return False
    return len({frozenset(x.devices()) for x in placed if x.committed}) <= 1


def is_same_storage(first: jax.Array, second: jax.Array) -> bool:
    """Whether two holders are one object, or two objects over the same device buffers."""
    if first is second:
        return True
    addresses = _buffer_addresses(first)
    return bool(addresses) and addresses == _buffer_addresses(second)


def check_unbatched(op: str, holder: jax.Array) -> None:
    """Refuse a tensor that ``vmap`` returned, whose holder has batch axes that its meta lacks."""
    if holder.ndim != 1:
        raise ValueError(
            f"{op}: the tensor has batch axes {holder.shape[:-1]} from vmap. Call it inside vmap."
        )


def _buffer_addresses(holder: jax.Array) -> list[int]:
    """Empty if the holder has no device memory of its own: it is traced, on the host or empty."""
    if isinstance(holder, jax.core.Tracer) or not isinstance(holder, jax.Array) or not holder.size:
        return []
    return [shard.data.unsafe_buffer_pointer() for shard in holder.addressable_shards]
