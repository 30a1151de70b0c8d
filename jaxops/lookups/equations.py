"""The equations that read whole rows of a table: how to run each, and its sparse gradient."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, explicit_axes
from jax.sharding import PartitionSpec as P

from jaxops._base.codecs import Codec
from jaxops._base.dtypes import saturate_to_int32
from jaxops._base.rows import gradient_rows, is_live, names_row, per_row, without_padding
from jaxops._base.summation import Slots, Terms
from jaxops._jax import jaxprs, primitives, sharding
from jaxops._jax.jaxprs import array_type
from jaxops._jax.pytrees import PyTree, SameTree
from jaxops.ops._sharded_bags import pool_bags
from jaxops.primitives.core import backend, batching
from jaxops.primitives.embedding import embedding_p, goes_to_owners, read_rows
from jaxops.primitives.embedding_bag import embedding_bag_p, sparse_gradient

# The dtypes that the loss casts a table to before it reads it, in order.
Casts: TypeAlias = Sequence[np.dtype]


class LookupRule(NamedTuple):
    """How one kind of equation reads a table. Both functions get the table before its casts.

    Attributes:
        table_position: Which operand is the table.
        read: ``(eqn, casts, *operands)`` to the result.
        gradient: ``(eqn, casts, cotangent, *operands)`` to `Slots` of any shape. A slot that gets
            no gradient has any row that is out of range, and any term.
        is_slicing: Ordinary parameters are sliced too, so slicing does not make a leaf a table.
            But neither does it make a table dense.
    """

    table_position: int
    read: Callable[..., jax.Array]
    gradient: Callable[..., Slots]
    is_slicing: bool = False


def rule_for(eqn: JaxprEqn, batch_rank: int) -> LookupRule | None:
    """The rule of a lookup, or None for another equation. The table's batch axes are ignored."""
    primitive, params = eqn.primitive, eqn.params
    if primitive in (embedding_p.primitive, embedding_bag_p.primitive):
        if any(is_mapped[1] for is_mapped in params["call"].levels):  # a stack of tables
            return None
        if primitive is embedding_p.primitive:
            return LookupRule(1, _read_then_cast, _embedding_gradient)
        return LookupRule(1, _read_bags, _bag_gradient)
    slicing = (primitives.gather_p, primitives.dynamic_slice_p, primitives.slice_p)
    if primitive not in slicing or not array_type(eqn.invars[0]).shape:
        return None
    height, *row_shape = array_type(eqn.invars[0]).shape[batch_rank:]
    if primitive is primitives.gather_p:
        numbers = params["dimension_numbers"]
        whole_rows = params["slice_sizes"] == (1, *row_shape) and 0 in numbers.start_index_map
        is_lookup = whole_rows and not numbers.operand_batching_dims
        return LookupRule(0, _read_gather, _gather_gradient) if is_lookup else None
    count, *result_row_shape = array_type(eqn.outvars[0]).shape
    if result_row_shape != row_shape:
        return None
    if primitive is primitives.dynamic_slice_p:
        return LookupRule(0, _read_then_cast, _slice_gradient, is_slicing=count != 1)
    if count == height:
        return None
    return LookupRule(0, _read_then_cast, _slice_gradient, is_slicing=True)


def with_gradient_where_read(eqn: JaxprEqn) -> JaxprEqn:
    """``table[ids]`` reads the nearest row for an id out of range, but gives it no gradient."""
    if eqn.params.get("mode") == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        return eqn.replace(params=eqn.params | {"mode": lax.GatherScatterMode.CLIP})
    return eqn


def cast(x: jax.Array, casts: Casts) -> jax.Array:
    for dtype in casts:
        x = lax.convert_element_type(x, dtype)
    return x


def result_axes(eqn: JaxprEqn, id_axes: Sequence[int]) -> Sequence[int]:
    """Where the result of a lookup has the given axes of its ids."""
    if eqn.primitive is not primitives.gather_p:
        return id_axes
    row_axes = eqn.params["dimension_numbers"].offset_dims
    others = [axis for axis in range(array_type(eqn.outvars[0]).ndim) if axis not in row_axes]
    return [others[axis] for axis in id_axes]


def _read_then_cast(eqn: JaxprEqn, casts: Casts, *operands: jax.Array) -> jax.Array:
    return cast(jaxprs.rebind(eqn, operands)[0], casts)


def _embedding_gradient(
    eqn: JaxprEqn, casts: Casts, ct: jax.Array, ids: jax.Array, table: jax.Array
) -> Slots:
    return without_padding(saturate_to_int32(ids), eqn.params["padding_idx"]), Terms(ct)


def for_each_example(
    eqn: JaxprEqn, fun: Callable[..., SameTree], *operands: jax.Array, extra: int = 0
) -> SameTree:
    """``fun`` mapped as a bag's equation is. ``extra`` leading operands have all its batch axes."""
    call = eqn.params["call"]

    def on_one_example(*leaves: jax.Array) -> SameTree:
        with backend.choice(call.backend):
            return fun(*leaves[:extra], *call.operands.unflatten(leaves[extra:]))

    levels = tuple((True,) * extra + level for level in call.levels)
    return batching.vmapped(on_one_example, levels)(*operands)


def cast_own_rows(
    ids: jax.Array, table: jax.Array, casts: Casts, padding_idx: int, codec: Codec | None = None
) -> tuple[jax.Array, jax.Array]:
    """Ids into a table that has a cast row for each id, and that table."""
    ids = saturate_to_int32(sharding.unsplit(ids, ids.ndim))
    rows = embedding_p(ids.ravel(), table, codec, padding_idx=-1, nan_past_end=True)
    positions = lax.iota(jnp.int32, ids.size).reshape(ids.shape)
    return jnp.where(names_row(ids, padding_idx), positions, -1), cast(rows, casts)


def _read_bags(eqn: JaxprEqn, casts: Casts, *operands: jax.Array) -> jax.Array:
    """A cast must come before the pooling, so the rows are read, cast and then pooled."""
    if not casts:
        return jaxprs.rebind(eqn, operands)[0]
    mode, padding_idx = eqn.params["mode"], eqn.params["padding_idx"]

    def pool(ids: jax.Array, table: jax.Array, *rest: jax.Array | None) -> jax.Array:
        own = cast_own_rows(ids, table, casts, padding_idx)
        return embedding_bag_p(*own, *rest, mode=mode, padding_idx=-1)

    return sharding.conform(for_each_example(eqn, pool, *operands), array_type(eqn.outvars[0]))


def _bag_gradient(eqn: JaxprEqn, casts: Casts, ct: jax.Array, *operands: jax.Array) -> Slots:
    mode, padding_idx = eqn.params["mode"], eqn.params["padding_idx"]

    def gradient(ct: jax.Array, ids: jax.Array, table: jax.Array, *rest: PyTree) -> Slots:
        if not casts:
            return sparse_gradient(ct, ids, table, *rest, mode=mode, padding_idx=padding_idx)
        own = cast_own_rows(ids, table, casts, padding_idx)
        positions, terms = sparse_gradient(ct, *own, *rest, mode=mode, padding_idx=-1)
        height = table.shape[0]
        rows = gradient_rows(sharding.unsplit(ids, ids.ndim).ravel(), height, padding_idx)
        return jnp.where(is_live(positions, ids.size), rows, height), terms

    return for_each_example(eqn, gradient, ct, *operands, extra=1)


def _read_gather(eqn: JaxprEqn, casts: Casts, table: jax.Array, indices: jax.Array) -> jax.Array:
    """A gather that equals `embedding` becomes one, to get its kernels."""
    height, fill = table.shape[0], eqn.params["fill_value"]
    fills = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if has_own_fill(eqn) and fills and casts:  # The table's own dtype may not hold the fill value.
        plain = eqn.replace(params=eqn.params | {"fill_value": 0})
        found = _read_then_cast(plain, casts, table, indices)
        inside = gathered_rows(eqn, height, indices, clip=False) < height
        inside = lax.broadcast_in_dim(inside, found.shape, result_axes(eqn, range(inside.ndim)))
        return jnp.where(sharding.reshard(inside, sharding.spec(found)), found, fill)
    on_mesh = not all(array_type(x).sharding.mesh.empty for x in eqn.invars)
    if not _is_plain_gather(eqn) or (on_mesh and not goes_to_owners(indices, table)):
        return _read_then_cast(eqn, casts, table, indices)
    if isinstance(indices, jax.core.Tracer) and not on_mesh:
        # For `checkify`, which checks the indices of gathers. Nothing uses it, so it never runs.
        jaxprs.rebind(eqn, [table, indices])
    rows = gathered_rows(eqn, height, indices, clip=not fills)
    found = embedding_p(rows, table, None, padding_idx=-1, nan_past_end=True)
    result = array_type(eqn.outvars[0])
    return cast(sharding.reshard(found.reshape(result.shape), sharding.spec(result)), casts)


def read_from_owners(
    split: NamedSharding, rule: LookupRule, eqn: JaxprEqn, casts: Casts, *operands: jax.Array
) -> jax.Array:
    """``rule.read`` amid automatic axes, for a table that was ``split`` over explicit ones.

    The lookup goes back to those axes, with its ids split as the rows are, if it can.
    """
    table, params, read = operands[rule.table_position], eqn.params, None
    if eqn.primitive is primitives.gather_p and _is_plain_gather(eqn):
        clip = params["mode"] == lax.GatherScatterMode.CLIP
        ids = gathered_rows(eqn, table.shape[0], operands[1], clip=clip).ravel()
        read = partial(embedding_p, padding_idx=-1, nan_past_end=True)
        arguments: PyTree = (ids, table, None)
    elif "call" in params and not params["call"].levels:
        arguments = params["call"].operands.unflatten(operands)
        own = {name: x for name, x in params.items() if name != "call"}
        read = partial(embedding_p if eqn.primitive is embedding_p.primitive else pool_bags, **own)
    axis, mesh = split.spec[0], split.mesh
    devices = math.prod(mesh.shape[name] for name in sharding.names([axis]))
    is_cast_then_pooled = casts and eqn.primitive is embedding_bag_p.primitive
    if read is None or is_cast_then_pooled or not arguments[0].ndim or len(arguments[0]) % devices:
        return rule.read(eqn, casts, *operands)
    specs = [P(axis), split.spec, *(None if x is None else P() for x in arguments[2:])]
    found = explicit_axes(read, axes=mesh.explicit_axes, in_sharding=tuple(specs))(*arguments)
    if params.get("mode") == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        # An id out of range reads the nearest row, but gives it no gradient.
        height = table.shape[0]
        first, last = read_rows(lax.stop_gradient(table), jnp.array([0, height - 1]))
        is_low = gathered_rows(eqn, height, operands[1], clip=True).ravel() == 0
        nearest = jnp.where(per_row(is_low, found.ndim), first[None], last[None])
        found = jnp.where(per_row(arguments[0] < height, found.ndim), found, nearest)
    return cast(found.reshape(array_type(eqn.outvars[0]).shape), casts)


def _is_plain_gather(eqn: JaxprEqn) -> bool:
    """Whether it fills with NaN, and has the axes of its ids first, as `embedding` does."""
    row_axes = eqn.params["dimension_numbers"].offset_dims
    rows_come_last = row_axes[:1] in ((), (array_type(eqn.invars[1]).ndim - 1,))
    return rows_come_last and not has_own_fill(eqn)


def has_own_fill(eqn: JaxprEqn) -> bool:
    fill = eqn.params["fill_value"]
    return fill is not None and not math.isnan(abs(fill))


def gathered_rows(eqn: JaxprEqn, height: int, indices: jax.Array, *, clip: bool) -> jax.Array:
    """The row of each slice. Without ``clip``, the height for one out of range on any axis."""
    indices = saturate_to_int32(indices)
    axes = eqn.params["dimension_numbers"].start_index_map
    starts = {axis: indices[..., i] for i, axis in enumerate(axes)}
    rows = starts.pop(0)
    if clip:
        return jnp.clip(rows, 0, height - 1)
    live = (rows >= 0) & (rows < height)
    for start in starts.values():
        live &= start == 0
    return jnp.where(live, rows, height)


def _gather_gradient(
    eqn: JaxprEqn, casts: Casts, ct: jax.Array, table: jax.Array, indices: jax.Array
) -> Slots:
    # The transpose is a scatter, which drops what is out of range unless it is told to clip.
    clip = eqn.params["mode"] == lax.GatherScatterMode.CLIP
    rows = gathered_rows(eqn, table.shape[0], indices, clip=clip)
    order = (*result_axes(eqn, range(rows.ndim)), *eqn.params["dimension_numbers"].offset_dims)
    value = ct.transpose(order)
    if not goes_to_owners(rows, table):
        rows, value = sharding.unsplit(rows, rows.ndim), sharding.unsplit(value, rows.ndim)
    return rows, Terms(value.reshape(rows.shape + table.shape[1:]))


def sliced_rows(eqn: JaxprEqn, height: int, *starts: jax.Array) -> jax.Array:
    """The rows that a ``slice`` reads, or a ``dynamic_slice`` with these starts."""
    count = array_type(eqn.outvars[0]).shape[0]
    if starts:
        first = jnp.clip(saturate_to_int32(jnp.asarray(starts[0])), 0, height - count)
        return first + lax.iota(jnp.int32, count)
    step = (eqn.params["strides"] or (1,))[0]
    return eqn.params["start_indices"][0] + step * lax.iota(jnp.int32, count)


def _slice_gradient(
    eqn: JaxprEqn, casts: Casts, ct: jax.Array, table: jax.Array, *starts: jax.Array
) -> Slots:
    return sliced_rows(eqn, table.shape[0], *starts), Terms(ct)
