"""The equations that can compute some rows of their result from some rows of their operands."""

import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from jaxops._base.dtypes import saturate_to_int32
from jaxops._base.locality import row_sources
from jaxops._base.rows import per_row
from jaxops._jax import activations, jaxprs, kinds, primitives, sharding
from jaxops._jax.jaxprs import array_type
from jaxops._jax.shapes import Dim
from jaxops.primitives.embedding import embedding_p
from jaxops.primitives.share_data import share_data_p


class Lineage(enum.IntEnum):
    OTHER = 0
    TABLE = 1  # A table, perhaps copied or cast: `survey` sees through those by itself.
    DERIVED = 2  # Computed from a table, row by row.


@dataclass(frozen=True, eq=False)
class Node:
    """The value of a variable, and a way to get some of its rows without the others.

    Attributes:
        whole: The value.
        lineage: What it has to do with the tables.
        compute: Its rows from those of other nodes. Without this they are looked up in ``whole``.
        depth: A measure of the longest chain of such computations behind it.
    """

    whole: jax.Array
    lineage: Lineage = Lineage.OTHER
    compute: Callable[["RowChoice"], jax.Array] | None = None
    depth: int = 0


@dataclass
class RowChoice:
    """A choice of rows. Each node is read once, so that a table gets one slot for each.

    Attributes:
        numbers: A vector of rows that exist. Even one that is not used is a real row, since a
            made-up one could put NaN in the gradient of a weight that all rows share.
        has_gradient: Which of them get a slot in a table's gradient, or None for all.
    """

    numbers: jax.Array
    has_gradient: jax.Array | None = None
    _found: dict[Node, jax.Array] = field(default_factory=dict)

    @property
    def count(self) -> Dim:
        return self.numbers.shape[0]

    def of(self, node: Node) -> jax.Array:
        """These rows of a node."""
        if node not in self._found:
            found = node.compute(self) if node.compute else self._look_up(jnp.asarray(node.whole))
            self._found[node] = sharding.vary_over(found, sharding.varying(node.whole))
        return self._found[node]

    def only(self, wanted: jax.Array, numbers: jax.Array) -> "RowChoice":
        """Other ``numbers``, of which only those that are ``wanted`` keep their gradient."""
        return RowChoice(
            numbers, wanted if self.has_gradient is None else wanted & self.has_gradient
        )

    def within(self, start: ArrayLike, count: Dim) -> tuple[jax.Array, "RowChoice"]:
        """Which of them lie in a window, and the rows of that window."""
        numbers = self.numbers - jnp.asarray(start, jnp.int32)
        inside = (numbers >= 0) & (numbers < count)
        return inside, self.only(inside, jnp.clip(numbers, 0, jnp.int32(count - 1)))

    def _look_up(self, array: jax.Array) -> jax.Array:
        read = functools.partial(embedding_p, padding_idx=-1, nan_past_end=True)
        if self.has_gradient is None or not jnp.issubdtype(array.dtype, jnp.inexact):
            return read(self.numbers, array, None)
        live = read(jnp.where(self.has_gradient, self.numbers, -1), array, None)
        return _choose(self.has_gradient, live, read(self.numbers, lax.stop_gradient(array), None))


Compute: TypeAlias = Callable[[JaxprEqn, Sequence[Node], RowChoice], Sequence[jax.Array]]


class RowRule(NamedTuple):
    """How an equation gives some rows of its results.

    Attributes:
        sources: The positions of the operands of which it needs only some rows.
        compute: From the equation, its operands and a choice of rows, to those of each result.
        moves_rows: Whether a row of the result may come from one with another number.
    """

    sources: Sequence[int]
    compute: Compute
    moves_rows: bool = False


def rule_for(eqn: JaxprEqn) -> RowRule | None:
    """The rule of a row-local equation, or None for another."""
    shapes: list[tuple[Dim, ...]] = [getattr(x.aval, "shape", ()) for x in eqn.outvars]
    if not shapes or not all(shape and 0 not in shape for shape in shapes):
        return None
    primitive, params = eqn.primitive, eqn.params
    height = shapes[0][0]
    if primitive in kinds.PLACEMENTS or primitive is primitives.pvary_p:
        return RowRule([0], _of_placement)
    sources = [0] if primitive is share_data_p else row_sources(eqn)
    if sources is not None:
        return RowRule(sources, functools.partial(_on_the_same_rows, sources))
    if primitive is primitives.iota_p:
        return RowRule([], _of_iota)
    if primitive in (primitives.slice_p, primitives.dynamic_slice_p):
        return RowRule([0], _of_window, array_type(eqn.invars[0]).shape[0] != height)
    if primitive is primitives.concatenate_p:
        return RowRule(range(len(eqn.invars)), _of_concatenation, True)
    if primitive is primitives.pad_p and params["padding_config"][0][2] == 0:
        is_empty = 0 in array_type(eqn.invars[0]).shape
        return None if is_empty else RowRule([0], _of_padding, any(params["padding_config"][0]))
    return RowRule([0], _of_overwritten, True) if _overwritten_count(eqn) else None


def bind(eqn: JaxprEqn, operands: Sequence[jax.Array], **changes: object) -> list[jax.Array]:
    """Run an equation on chosen rows, which may vary over more ``shard_map`` axes than it did."""
    axes = sharding.varying(*operands)
    changed = eqn.replace(params=eqn.params | changes)
    return jaxprs.rebind(changed, [sharding.vary_over(x, axes) for x in operands])


def _on_the_same_rows(
    sources: Sequence[int], eqn: JaxprEqn, operands: Sequence[Node], rows: RowChoice
) -> list[jax.Array]:
    arrays = [rows.of(x) if i in sources else x.whole for i, x in enumerate(operands)]
    if function := activations.elementwise_function(eqn):
        return [function(*arrays)]
    return bind(eqn, arrays, **_for_count(eqn, rows.count))


def _for_count(eqn: JaxprEqn, count: Dim) -> dict[str, object]:
    """The parameters that describe a result, for one of ``count`` rows that are not sharded."""
    changes: dict[str, object] = {}
    for name, value in eqn.params.items():
        if name in ("shape", "new_sizes", "slice_sizes", "limit_indices"):
            changes[name] = (count, *value[1:])
        elif isinstance(value, jax.NamedSharding):
            changes[name] = value.update(spec=jax.P(None, *value.spec[1:]))
    return changes


def _of_placement(eqn: JaxprEqn, operands: Sequence[Node], rows: RowChoice) -> list[jax.Array]:
    """The rows stay where they are, but may cross to a mesh with other axis types."""
    before, after = (array_type(x).sharding.mesh for x in (eqn.invars[0], eqn.outvars[0]))
    if before.empty or before == after:
        return [rows.of(operands[0])]
    with jax.sharding.use_abstract_mesh(before):
        moved = RowChoice(
            *jax.tree.map(sharding.to_current_mesh, (rows.numbers, rows.has_gradient))
        )
        found = moved.of(operands[0])
    with jax.sharding.use_abstract_mesh(after):
        return [sharding.to_current_mesh(found)]


def _of_iota(eqn: JaxprEqn, operands: Sequence[Node], rows: RowChoice) -> list[jax.Array]:
    if eqn.params["dimension"]:
        return bind(eqn, [], **_for_count(eqn, rows.count))
    shape = (rows.count, *eqn.params["shape"][1:])
    return [lax.broadcast_in_dim(rows.numbers.astype(eqn.params["dtype"]), shape, (0,))]


def _of_window(eqn: JaxprEqn, operands: Sequence[Node], rows: RowChoice) -> list[jax.Array]:
    source, *starts = operands
    height = array_type(eqn.invars[0]).shape[0]
    count = array_type(eqn.outvars[0]).shape[0]
    changes = _for_count(eqn, rows.count)
    others = [x.whole for x in starts]
    if starts:
        first = jnp.clip(_as_row(others[0]), 0, height - count)
        step = 1
        others[0] = jnp.zeros_like(others[0])
    else:
        first, *columns = eqn.params["start_indices"]
        step, *column_steps = eqn.params["strides"] or (1,) * (1 + len(columns))
        changes |= {"start_indices": (0, *columns), "strides": (1, *column_steps)}
    if count != height:
        rows = RowChoice(first + step * rows.numbers, rows.has_gradient)
    return bind(eqn, [rows.of(source), *others], **changes)


def _of_concatenation(eqn: JaxprEqn, operands: Sequence[Node], rows: RowChoice) -> list[jax.Array]:
    heights = [array_type(x).shape[0] for x in eqn.invars]
    found = None
    for part, start, count in zip(operands, itertools.accumulate(heights, initial=0), heights):
        if count != 0:
            inside, own = rows.within(start, count)
            found = own.of(part) if found is None else _choose(inside, own.of(part), found)
    return [jnp.asarray(found)]


def _of_padding(eqn: JaxprEqn, operands: Sequence[Node], rows: RowChoice) -> list[jax.Array]:
    (before, after, _), *columns = eqn.params["padding_config"]
    source, fill = operands[0], operands[1].whole

    def padded(rows: RowChoice) -> jax.Array:
        return bind(eqn, [rows.of(source), fill], padding_config=((0, 0, 0), *columns))[0]

    if before == after == 0:
        return [padded(rows)]
    inside, own = rows.within(before, array_type(eqn.invars[0]).shape[0])
    return [_choose(inside, padded(own), fill)]


def _overwritten_count(eqn: JaxprEqn) -> Dim:
    """How many rows an equation replaces, if it replaces one run of whole rows. Otherwise 0."""
    if eqn.primitive is primitives.dynamic_update_slice_p:
        window = array_type(eqn.invars[1]).shape
    elif eqn.primitive is primitives.scatter_p and eqn.params["update_jaxpr"] is None:
        numbers = eqn.params["dimension_numbers"]
        is_one_run = array_type(eqn.invars[1]).size == 1 and not numbers.operand_batching_dims
        if not is_one_run or tuple(numbers.scatter_dims_to_operand_dims) != (0,):
            return 0
        sizes = iter(array_type(eqn.invars[2]).shape[axis] for axis in numbers.update_window_dims)
        axes = range(array_type(eqn.invars[0]).ndim)
        window = tuple(1 if axis in numbers.inserted_window_dims else next(sizes) for axis in axes)
    else:
        return 0
    return window[0] if window[1:] == array_type(eqn.invars[0]).shape[1:] else 0


def _of_overwritten(eqn: JaxprEqn, operands: Sequence[Node], rows: RowChoice) -> list[jax.Array]:
    height, *row_shape = array_type(eqn.invars[0]).shape
    count = _overwritten_count(eqn)
    is_scatter = eqn.primitive is primitives.scatter_p
    start = _as_row(operands[1 if is_scatter else 2].whole)
    new = operands[2 if is_scatter else 1].whole
    fitting = jnp.clip(start, 0, height - count)
    if is_scatter and eqn.params["mode"] != lax.GatherScatterMode.CLIP:
        fitting = jnp.where(fitting == start, start, height)  # What does not fit is dropped.
    inside, own = rows.within(fitting, count)
    old = rows.only(~inside, rows.numbers).of(operands[0])
    return [_choose(inside, own.of(Node(jnp.reshape(new, (count, *row_shape)))), old)]


def _as_row(start: ArrayLike) -> jax.Array:
    return saturate_to_int32(jnp.reshape(start, ()))


def _choose(first: jax.Array, a: jax.Array, b: ArrayLike) -> jax.Array:
    """The rows of ``a`` where ``first`` holds, and elsewhere those of ``b``."""
    return jnp.where(per_row(first, a.ndim), a, b)
