"""Values that are some levels of a stack, and the equations that choose levels or rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxops._base.dtypes import saturate_to_int32
from jaxops._base.rows import masked, names_row, per_row
from jaxops._jax import jaxprs, primitives
from jaxops._jax.jaxprs import array_type
from jaxops._jax.pytrees import PyTree
from jaxops.lookups import equations
from jaxops.primitives.embedding import embedding_p
from jaxops.primitives.embedding_bag import embedding_bag_p

_Mode = lax.GatherScatterMode
# The choice of a level that is out of range, and so reads NaN.
_NO_LEVEL = -2
# For each primitive that can rearrange leading axes, its parameter that has a length for each axis.
_LENGTHS = {
    primitives.broadcast_in_dim_p: "shape",
    primitives.dynamic_slice_p: "slice_sizes",
    primitives.reshape_p: "new_sizes",
    primitives.slice_p: "limit_indices",
}
# For the others, the parameter that names the axes they work on.
_AXES = {
    primitives.rev_p: "dimensions",
    primitives.split_p: "axis",
    primitives.squeeze_p: "dimensions",
    primitives.unstack_p: "axis",
}


@dataclass(frozen=True, eq=False)
class Levels:
    """Stands for an array of shape ``(*choices.shape, rows, ...)``, which is never made.

    Attributes:
        table: The stack as one table.
        rows: The height of a level.
        choices: For each level of the array, twice its number in the stack, plus one if it has a
            gradient. ``stack[ids]`` reads the nearest level for an id out of range, with none.
        is_whole: Whether this is the stack itself.
    """

    table: jax.Array
    rows: int
    choices: jax.Array
    is_whole: bool = False

    @classmethod
    def of_stack(cls, table: jax.Array, count: int) -> "Levels":
        return cls(table, len(table) // count, 2 * lax.iota(jnp.int32, count) + 1, is_whole=True)

    @property
    def level_shape(self) -> tuple[int, ...]:
        return (self.rows, *self.table.shape[1:])

    def choosing(self, choices: jax.Array) -> "Levels":
        return replace(self, choices=choices, is_whole=False)

    def whole(self) -> jax.Array:
        """The array itself, which is a dense use of the stack."""
        stack = self.table.reshape(-1, *self.level_shape)
        return stack if self.is_whole else _read(stack, self.choices >> 1, self.choices)

    def look_up(self, choices: jax.Array, rows: jax.Array) -> jax.Array:
        """For each choice of a level, one of its rows, which must be in range."""
        return _read(
            self.table, jnp.where(choices < 0, -1, (choices >> 1) * self.rows + rows), choices
        )

    def _as_unit_levels(self) -> jax.Array:
        """The choices, with the rank of the array, so that its equations apply to them."""
        return per_row(self.choices, self.choices.ndim + self.table.ndim)


def _read(table: jax.Array, rows: jax.Array, choices: jax.Array) -> jax.Array:
    found = table.at[rows].get(mode="fill", wrap_negative_indices=False)
    return jnp.where(per_row(choices & 1 == 1, found.ndim), found, lax.stop_gradient(found))


def apply(eqn: JaxprEqn, operands: Sequence[PyTree]) -> list[Levels | jax.Array] | None:
    """The results of an equation that chooses levels or rows, or None for another equation."""
    if sum(isinstance(x, Levels) for x in operands) != 1:
        return None
    if eqn.primitive in (embedding_p.primitive, embedding_bag_p.primitive):
        return _embedding(eqn, *operands) if isinstance(operands[1], Levels) else None
    x, *others = operands
    if not isinstance(x, Levels):
        return None
    if eqn.primitive is primitives.gather_p:
        return _gather(eqn, x, *others)
    if (
        eqn.primitive is primitives.reshape_p
        and x.is_whole
        and array_type(eqn.outvars[0]).shape == x.table.shape
    ):
        return [x.table] if eqn.params["dimensions"] is None else None
    if eqn.primitive is primitives.dynamic_slice_p and eqn.params["slice_sizes"][
        x.choices.ndim :
    ] == (1, *x.level_shape[1:]):
        (choices,) = _rearranged(eqn, x, others)
        row = jnp.clip(saturate_to_int32(jnp.asarray(others[x.choices.ndim])), 0, x.rows - 1)
        return [x.look_up(choices, row).reshape(array_type(eqn.outvars[0]).shape)]
    return [x.choosing(y) for y in _rearranged(eqn, x, others)] if _keeps_levels(eqn, x) else None


def _keeps_levels(eqn: JaxprEqn, x: Levels) -> bool:
    """Whether an equation works only on the axes before those of a level."""
    primitive, params, leading, rank = eqn.primitive, eqn.params, x.choices.ndim, x.table.ndim
    if primitive in _AXES:
        return max(jax.tree.leaves(params[_AXES[primitive]]), default=-1) < leading
    if primitive is primitives.transpose_p:
        return tuple(params["permutation"][leading:]) == tuple(range(leading, leading + rank))
    if primitive not in _LENGTHS or params.get("dimensions") is not None:
        return False
    result = array_type(eqn.outvars[0])
    last = tuple(range(result.ndim - rank, result.ndim))
    stay_last = tuple(params.get("broadcast_dimensions", last))[-rank:] == last
    return stay_last and result.shape[-rank:] == x.level_shape


def _rearranged(eqn: JaxprEqn, x: Levels, others: Sequence[jax.Array]) -> list[jax.Array]:
    """The choices of each result."""
    rank = x.table.ndim
    if name := _LENGTHS.get(eqn.primitive):
        eqn = eqn.replace(params=eqn.params | {name: (*eqn.params[name][:-rank], *(1,) * rank)})
    return [y.reshape(y.shape[:-rank]) for y in jaxprs.rebind(eqn, [x._as_unit_levels(), *others])]


def _gather(eqn: JaxprEqn, x: Levels, indices: jax.Array) -> list[Levels | jax.Array] | None:
    numbers, sizes = eqn.params["dimension_numbers"], tuple(eqn.params["slice_sizes"])
    row_axis, result, indices = x.choices.ndim, array_type(eqn.outvars[0]), jnp.asarray(indices)
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    # For each axis of the operand that the result keeps, where the result has it.
    kept = dict(
        zip((axis for axis in range(len(sizes)) if axis not in dropped), numbers.offset_dims)
    )
    if sizes[row_axis + 1 :] != x.level_shape[1:] or not indices.size:
        return None
    if sizes[row_axis] == x.rows:
        last = list(range(result.ndim - x.table.ndim, result.ndim))
        if [
            kept.get(axis) for axis in range(row_axis, len(sizes))
        ] != last or equations.has_own_fill(eqn):
            return None
        choices = _gathered_choices(eqn, x, indices)
        return [x.choosing(choices.reshape(choices.shape[: last[0]]))]
    if sizes[row_axis] != 1 or row_axis not in numbers.start_index_map:
        return None
    column = numbers.start_index_map.index(row_axis)
    rows = saturate_to_int32(indices[..., column])
    is_inside = (rows >= 0) & (rows < x.rows)
    # A level of one row stands for each, so row 0 is in range, and row 1 is not.
    unit_rows = jnp.where(is_inside, 0, 1).astype(indices.dtype)[..., None]
    parts = indices[..., :column], unit_rows, indices[..., column + 1 :]
    choices = _gathered_choices(eqn, x, jnp.concatenate(parts, -1))
    rows = lax.broadcast_in_dim(
        jnp.clip(rows, 0, x.rows - 1), choices.shape, equations.result_axes(eqn, range(rows.ndim))
    )
    within_row = tuple(place for axis, place in kept.items() if axis > row_axis)
    choices, rows = choices.squeeze(within_row), rows.squeeze(within_row)
    found = x.look_up(choices, rows)
    if equations.has_own_fill(eqn):
        found = masked(choices >= 0, found, eqn.params["fill_value"])
    found = found.reshape(*rows.shape, *(result.shape[place] for place in within_row))
    return [jnp.moveaxis(found, tuple(range(rows.ndim, found.ndim)), within_row)]


def _gathered_choices(eqn: JaxprEqn, x: Levels, indices: jax.Array) -> jax.Array:
    """The choices that a gather takes, with what its mode does about an index out of range."""
    sizes = (*eqn.params["slice_sizes"][: x.choices.ndim], *(1,) * x.table.ndim)

    def gather(mode: _Mode) -> jax.Array:
        changes = dict(
            slice_sizes=sizes,
            mode=mode,
            fill_value=_NO_LEVEL,
            unique_indices=False,
            indices_are_sorted=False,
        )
        return jaxprs.rebind(
            eqn.replace(params=eqn.params | changes), [x._as_unit_levels(), indices]
        )[0]

    if eqn.params["mode"] in (_Mode.CLIP, _Mode.FILL_OR_DROP):
        return gather(eqn.params["mode"])
    nearest = gather(_Mode.CLIP)
    return jnp.where(gather(_Mode.FILL_OR_DROP) < 0, nearest & ~1, nearest)


def _embedding(
    eqn: JaxprEqn, ids: jax.Array, x: Levels, *others: jax.Array
) -> list[Levels | jax.Array] | None:
    """`embedding` or `embedding_bag` in one level, or mapped over levels."""
    if sum(level[1] for level in eqn.params["call"].levels) != x.choices.ndim:
        return None
    params = {name: value for name, value in eqn.params.items() if name != "call"}
    operator = embedding_p if eqn.primitive is embedding_p.primitive else embedding_bag_p

    def in_one_level(ids: jax.Array, choice: jax.Array, *rest: PyTree) -> jax.Array:
        ids = saturate_to_int32(ids)
        rows = jnp.where((ids < x.rows) & (choice >= 0), (choice >> 1) * x.rows + ids, len(x.table))
        rows = jnp.where(names_row(ids, params["padding_idx"]), rows, -1)
        found = operator(rows, x.table, *rest, **params | {"padding_idx": -1})
        return jnp.where(choice & 1 == 1, found, lax.stop_gradient(found))

    return [equations.for_each_example(eqn, in_one_level, ids, x.choices, *others)]
