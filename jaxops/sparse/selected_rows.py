"""The row-sparse container."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal, TypeGuard, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops._base.checks import check_height
from jaxops._base.dtypes import accumulator_dtype, is_narrow_float, saturate_to_int32
from jaxops._base.rows import is_live, masked
from jaxops._base.summation import Scattered, Slots, Sums, Terms
from jaxops._frontend import display, exports, x64
from jaxops._frontend.arguments import as_array, as_ids, as_int, unwrapped
from jaxops._frontend.input_types import ArrayInput, IntegerInput
from jaxops._jax import sharding
from jaxops._jax.pytrees import PyTree
from jaxops.primitives.add_rows import add_rows_p
from jaxops.primitives.embedding import read_rows
from jaxops.primitives.merge_selected_rows import sum_duplicates
from jaxops.primitives.update_table import add_stochastically
from jaxops.sparse import map_guard
from jaxops.sparse.roles import Role, Structure, refuse_change_of_final_update
from jaxops.sparse.sums import is_scattered, merged_leaves, planned, unmerged_leaves

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO


@jax.tree_util.register_pytree_with_keys_class
class SelectedRows:
    """An array of ``height`` rows that is zero but for ``value[i]`` added to row ``rows[i]``.

    Rows may repeat and come in any order. A row outside ``[0, height)`` is an empty slot: it adds
    nothing and has no derivative, whatever its value holds. This is a pytree whose leaves are
    ``rows`` and ``value``. After ``vmap`` both have leading batch axes.

    It supports ``a + b``, ``a - b``, ``-a``, ``a * scalar`` and ``a / scalar``, which stay sparse,
    and ``dense + a``, a scatter-add that keeps the dtype of a floating ``dense``. If that has 16
    bits and ``a`` is an optimizer's update, the sum is rounded stochastically. To compute anything
    else, use `tree.map`: ``jax.tree.map`` may move, stack and select the two leaves, but raises if
    it computes on the rows.

    What `grad`, `psum`, `pmean` and ``a + b`` return is merged, as by `merge`.

    Args:
        rows: Integers of shape ``(slots,)``, kept as int32.
        height: The number of rows, below ``2**31``.
        value: An array of shape ``(slots, ...)``.

    Raises:
        TypeError: If ``rows`` or ``height`` are not integers.
        ValueError: If the shapes disagree, or ``height`` is out of range.

    Example:
        >>> a = jaxops.SelectedRows([2, 0, 2], 4, [1.0, 2.0, 3.0])
        >>> a.to_dense()
        Array([2., 0., 4., 0.], dtype=float32)
        >>> jnp.ones(4) - 0.5 * a
        Array([ 0.,  1., -1.,  1.], dtype=float32)
    """

    __slots__ = ("_added", "_merged", "_rows", "_structure", "_sums", "_value")
    # Makes NumPy leave `ndarray + a` to us.
    __array_ufunc__ = None

    def __init__(self, rows: IntegerInput, height: int, value: ArrayInput) -> None:
        height = as_int("SelectedRows", "height", height)
        check_height("SelectedRows", height)
        rows = saturate_to_int32(jnp.asarray(as_ids("SelectedRows", "rows", rows)))
        value = as_array("SelectedRows", "value", value)
        if rows.ndim == 0 or value.shape[: rows.ndim] != rows.shape:
            raise ValueError(
                "SelectedRows: rows must have shape (slots,) and value (slots, ...), "
                f"got {rows.shape} and {value.shape}"
            )
        self._rows: jax.Array = rows
        self._value: jax.Array = value
        self._structure: int | Structure = height
        # Three hints, which only save time, and which flattening forgets. `_merged` saves a sort.
        # `_sums` is what both leaves were made from: under `jit`, if only an optimizer follows, it
        # sums the terms as it goes, and the leaves are never made. `_added` is a table and its sum
        # with this update, which the optimizer's own kernel can write.
        self._merged = False
        self._sums: Sums | None = None
        self._added: tuple[jax.Array, jax.Array] | None = None

    @property
    def rows(self) -> jax.Array:
        """The row of each slot."""
        return self._rows

    @property
    def height(self) -> int:
        """The number of rows of the array that this stands for."""
        return self._structure if isinstance(self._structure, int) else self._structure.height

    @property
    def _role(self) -> Role:
        return Role.PLAIN if isinstance(self._structure, int) else self._structure.decided_role()

    @property
    def value(self) -> jax.Array:
        """The value of each slot."""
        return self._value

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that this stands for."""
        rank = self.rows.ndim
        return (*self.rows.shape[:-1], self.height, *self.value.shape[rank:])

    @property
    def ndim(self) -> int:
        """The number of axes of the array that this stands for."""
        return self.value.ndim

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        return self.value.dtype

    @classmethod
    def from_dense(cls, x: ArrayInput, rows: IntegerInput) -> "SelectedRows":
        """Take some rows of an array.

        Args:
            x: An array of at least one axis.
            rows: A vector of integers. A row that is listed twice is taken once.

        Returns:
            Those rows, merged.

        Raises:
            ValueError: If ``x`` is a scalar, or ``rows`` is not a vector.
            IndexError: If a row in a list or a NumPy array is past the end.
        """
        x = as_array("from_dense", "x", x)
        if x.ndim == 0:
            raise ValueError("from_dense: x must have a row axis, got a scalar")
        rows = as_ids("from_dense", "rows", rows, x.shape[0])
        if rows.ndim != 1:
            raise ValueError(f"from_dense: rows must be a vector, got shape {rows.shape}")
        rows = cls(rows, x.shape[0], rows).merge().rows
        return assemble(rows, x.shape[0], read_rows(x, rows), merged=True)

    @classmethod
    def from_bcoo(cls, m: "BCOO") -> "SelectedRows":
        """Convert from JAX's sparse format.

        Args:
            m: A ``jax.experimental.sparse.BCOO``.

        Returns:
            The same array, with one slot for each stored element.

        Raises:
            TypeError: If ``m`` is not a ``BCOO``.
            ValueError: If it has no sparse axis.
        """
        from jax.experimental.sparse import BCOO

        if not isinstance(m, BCOO):
            raise TypeError(f"from_bcoo: m must be a BCOO, got {type(m).__name__}")
        if m.n_sparse == 0:
            raise ValueError("from_bcoo: m must have a sparse axis, got none")
        m = m.update_layout(n_dense=m.n_dense + m.n_sparse - 1, on_inefficient=None)  # type: ignore[arg-type]
        batch, height = m.shape[: m.n_batch], m.shape[m.n_batch]
        rows = jnp.broadcast_to(m.indices[..., 0], (*batch, m.nse))
        value = jnp.broadcast_to(m.data, (*batch, *m.data.shape[m.n_batch :]))
        return cls(jnp.where(rows < 0, rows + height, rows), height, value)  # BCOO wraps

    def to_dense(self) -> jax.Array:
        """Sum the slots into zeros, at the cost of the whole height.

        Returns:
            The array that this stands for.
        """
        x = unsummed(check_sparse("to_dense", self))

        def scatter(rows: jax.Array, value: jax.Array) -> jax.Array:
            zeros = jnp.zeros_like(sharding.unsplit(value), shape=(x.height, *value.shape[1:]))
            return add_rows_p(zeros, rows, value, merged=x._merged, onto_zeros=True)

        return over_batch(scatter, x)(x.rows, x.value)

    def to_bcoo(self) -> "BCOO":
        """Convert to JAX's sparse format, whose module needs SciPy.

        Returns:
            A ``jax.experimental.sparse.BCOO`` with one sparse axis.
        """
        from jax.experimental.sparse import BCOO

        x = map_values(jnp.asarray, check_sparse("to_bcoo", self))
        return BCOO((x.value, x.rows[..., None]), shape=x.shape)

    def merge(self) -> "SelectedRows":
        """Sum duplicate rows, in float32 or wider.

        Returns:
            The same array in as many slots: rows ascending and distinct, then empty slots. Slots
            that are split over a mesh stay in place instead, with each row in the first of its own.
        """
        x = check_sparse("merge_selected_rows", self)
        if not x._merged and is_scattered(x.rows, x.height):
            rows, value = merged_leaves(sums_of(x), x.height, x.rows.size)
            return assemble(rows, x.height, value, merged=True, role=x._role)

        def merge(rows: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
            return sum_duplicates(rows, value, x.height)[:2]

        rows, value = (x.rows, x.value) if x._merged else over_batch(merge, x)(x.rows, x.value)
        return assemble(rows, x.height, value, merged=True, role=x._role)

    def astype(self, dtype: DTypeLike) -> "SelectedRows":
        """Cast the values. Duplicates are summed first wherever the order could matter.

        Args:
            dtype: The new dtype.

        Returns:
            What ``to_dense().astype(dtype)`` stands for. Between floating dtypes, the sum is
            rounded only once, to ``dtype``.
        """
        x, dtype = check_sparse("astype", self), jax.dtypes.canonicalize_dtype(dtype)
        if dtype == x.dtype:
            return x
        if not all(jnp.issubdtype(each, jnp.inexact) for each in (x.dtype, dtype)):
            x = x.merge()
        elif is_narrow_float(dtype) or jnp.finfo(dtype).bits < jnp.finfo(x.dtype).bits:
            x = wide_sums(x)
        return map_values(lambda value: value.astype(dtype), x)

    @overload
    def __add__(self, other: "SelectedRows | Literal[0]") -> "SelectedRows": ...  # type: ignore[overload-overlap]
    @overload
    def __add__(self, other: ArrayInput) -> jax.Array: ...
    def __add__(self, other: "SelectedRows | ArrayInput") -> "SelectedRows | jax.Array":
        x = check_sparse("add", self)
        if isinstance(other, SelectedRows):
            return merged_when_read(
                concatenate([unsummed(x), unsummed(check_sparse("add", other))])
            )
        if type(other) is int and other == 0:  # where the built-in sum starts
            return x
        return _add_to_dense(as_array("add", "the other operand", other), x)

    __radd__ = __add__

    @overload
    def __sub__(self, other: "SelectedRows") -> "SelectedRows": ...
    @overload
    def __sub__(self, other: ArrayInput) -> jax.Array: ...
    def __sub__(self, other: "SelectedRows | ArrayInput") -> "SelectedRows | jax.Array":
        return self + _negated(other, self)

    def __rsub__(self, other: ArrayInput) -> jax.Array:
        return _negated(self, other) + other

    def __neg__(self) -> "SelectedRows":
        return map_values(jnp.negative, check_changeable("negative", self))

    def __mul__(self, scalar: ArrayLike) -> "SelectedRows":
        return _scale("multiply", jnp.multiply, self, scalar)

    __rmul__ = __mul__

    def __truediv__(self, scalar: ArrayLike) -> "SelectedRows":
        return _scale("divide", jnp.divide, self, scalar)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        raise TypeError("A SelectedRows does not become dense by itself: call .to_dense()")

    def __repr__(self) -> str:
        return display.selected_rows_text(self.rows, self.height, self.value)

    def _repr_html_(self) -> str:
        return display.selected_rows_html(self.rows, self.height, self.value)

    def __getstate__(self) -> tuple[None, dict[str, PyTree]]:
        leaves = {"_rows": self.rows, "_value": self.value}
        return None, leaves | {
            "_height": self.height,
            "_merged": self._merged,
            "_role": +self._role,
        }

    def __setstate__(self, state: tuple[None, dict[str, PyTree]]) -> None:
        # Format 1 also has `_unmasked`, a second copy of the values. Neither 1 nor 2 has a role.
        fields = state[1]
        self._rows, self._value, self._merged = fields["_rows"], fields["_value"], fields["_merged"]
        self._structure = _structure(fields["_height"], Role(fields.get("_role", Role.PLAIN)))
        self._sums = self._added = None

    # The leaves are arrays but for JAX's transformations, which put any object in their place.

    def tree_flatten(self) -> tuple[tuple[object, object], object]:
        return (self.rows, self.value), map_guard.structure_or_watch(self, sys._getframe().f_back)

    def tree_flatten_with_keys(self) -> tuple[tuple[object, object], object]:
        key = jax.tree_util.GetAttrKey
        leaves = (key("rows"), self.rows), (key("value"), self.value)
        return leaves, map_guard.structure_or_watch(self, sys._getframe().f_back)

    @classmethod
    def tree_unflatten(
        cls, structure: int | Structure | map_guard.Watch, leaves: Sequence[PyTree]
    ) -> "SelectedRows":
        rows, value = leaves
        if isinstance(structure, map_guard.Watch):
            (rows, value), role = structure.review(rows, value)
            return assemble(rows, structure.height, value, role=role)
        x = assemble(rows, 0, value)
        x._structure = structure
        return x


def _structure(height: int, role: Role | None) -> int | Structure:
    return height if role is Role.PLAIN else Structure(height, role)


def assemble(
    rows: jax.Array,
    height: int,
    value: jax.Array,
    *,
    merged: bool = False,
    role: Role | None = Role.PLAIN,
    sums: Sums | None = None,
) -> SelectedRows:
    """A `SelectedRows` of these leaves, unchecked."""
    x = object.__new__(SelectedRows)
    x._rows, x._value, x._structure = rows, value, _structure(height, role)
    x._merged, x._sums, x._added = merged, sums, None
    return x


def with_role(x: SelectedRows, role: Role) -> SelectedRows:
    y = assemble(x.rows, x.height, x.value, merged=x._merged, role=role, sums=x._sums)
    y._added = x._added
    return y


def check_changeable(op: str, x: object) -> SelectedRows:
    """`check_sparse`, for an operation that computes other values in place of those of ``x``."""
    if isinstance(x, SelectedRows) and x._role is Role.FINAL:
        refuse_change_of_final_update(op)
    return check_sparse(op, x)


def is_sparse(x: object) -> TypeGuard[SelectedRows]:
    return isinstance(x, SelectedRows)


def check_sparse(op: str, x: object) -> SelectedRows:
    """``x`` with arrays for leaves and int32 rows, whatever ``jax.tree.map`` may have left."""
    if not isinstance(x, SelectedRows):
        raise TypeError(f"{op}: expected a SelectedRows, got {type(x).__name__}")
    dtype = jnp.result_type(x.rows)
    if not jnp.issubdtype(dtype, jnp.integer):
        raise TypeError(
            f"{op}: the rows of a SelectedRows must be integers, got {dtype}. Like jax.tree.map, "
            f"code that flattens it computes on its rows as well as its values. {map_guard.REMEDY}"
        )
    is_ours = x._merged or x._added is not None
    return x if is_ours else with_role(SelectedRows(x.rows, x.height, x.value), x._role)


def over_batch(fun: Callable[..., PyTree], x: SelectedRows) -> Callable[..., PyTree]:
    """``fun``, mapped over the batch axes of ``x``."""
    for _ in x.rows.shape[:-1]:
        fun = jax.vmap(fun)
    return fun


def from_slots(slots: Slots, height: int, dtype: DTypeLike) -> SelectedRows:
    """The merged form of ``slots``, in as many slots, with each sum rounded once to ``dtype``."""
    rows, terms = slots
    return from_sums(planned(rows, terms, height), height, rows.size, dtype)


def from_sums(sums: Sums, height: int, slots: int, dtype: DTypeLike) -> SelectedRows:
    """A merged `SelectedRows` of so many slots, which remembers what it was made from."""
    rows, value = merged_leaves(sums, height, slots)
    # Outside a trace the leaves exist by now, and the terms would only hold on to more memory.
    hint = sums if isinstance(value, jax.core.Tracer) else None
    return assemble(rows, height, value.astype(dtype), merged=True, sums=hint)


def merged_when_read(x: SelectedRows) -> SelectedRows:
    """``x.merge()``, which under ``jit`` costs nothing if only an optimizer follows."""
    if x._merged or x.rows.ndim > 1:
        return x.merge()
    return with_role(from_slots((x.rows, Terms(x.value)), x.height, x.dtype), x._role)


def sums_of(x: SelectedRows) -> Sums:
    """The cheapest form of the distinct rows and their sums. ``x`` has no batch axes."""
    if x._sums is not None:
        return x._sums
    if x._merged and not is_scattered(x.rows, x.height):
        return Sums(x.rows, x.value, None)
    return planned(x.rows, Terms(x.value), x.height)


def unsummed(x: SelectedRows) -> SelectedRows:
    """``x`` as it was before it was merged, if that is known, for what needs no sort."""
    if x._sums is None or x._sums.values.dtype != x.dtype:
        return x
    leaves = unmerged_leaves(x._sums, x.height)
    return x if leaves is None else assemble(leaves[0], x.height, leaves[1], role=x._role)


def map_values(fun: Callable[[jax.Array], jax.Array], x: SelectedRows) -> SelectedRows:
    """Apply an elementwise function to the live slots."""
    live = is_live(x.rows, x.height)
    # The inner mask keeps a NaN in an empty slot out of the derivatives of `fun`.
    value = masked(live, fun(masked(live, x.value)))
    rows = jnp.where(live, x.rows, x.height)
    return assemble(rows, x.height, value, merged=x._merged, role=x._role)


def wide_sums(x: SelectedRows) -> SelectedRows:
    """``x`` merged, with the sums of 16-bit values left in float32."""
    wide = accumulator_dtype(x.dtype)
    if wide == x.dtype:
        return x.merge()
    if x._sums is None:
        value = x.value.astype(wide)
        return assemble(x.rows, x.height, value, merged=x._merged, role=x._role).merge()
    sums = x._sums._replace(values=x._sums.values.astype(wide))
    return with_role(from_sums(sums, x.height, x.rows.size, wide), x._role).merge()


def concatenate(parts: list[SelectedRows]) -> SelectedRows:
    """The sum of ``parts``, with all their slots."""
    first = parts[0]
    if len(parts) == 1:
        return first
    for part in parts:
        if part.shape != first.shape or part.rows.ndim != first.rows.ndim:
            raise ValueError(
                f"add: both SelectedRows must have one shape, got {first.shape} and {part.shape}"
            )
    role = max(x._role for x in parts)
    splits = {(sharding.spec(x.rows), sharding.spec(x.value)[:1]) for x in parts}
    if splits == {(sharding.spec(first.rows),) * 2} and all(
        is_scattered(x.rows, x.height) for x in parts
    ):
        rows = sharding.join_within_shards([x.rows for x in parts])
        value = sharding.join_within_shards([x.value for x in parts])
        return assemble(rows, first.height, value, role=role)
    axis = first.rows.ndim - 1
    axes = (*sharding.spec(first.value)[:axis], None, *sharding.spec(first.value)[axis + 1 :])
    rows = jnp.concatenate([sharding.reshard(x.rows, axes[: axis + 1]) for x in parts], axis)
    value = jnp.concatenate([sharding.reshard(x.value, axes) for x in parts], axis)
    return assemble(rows, first.height, value, role=role)


def _negated(x: SelectedRows | ArrayInput, beside: SelectedRows | ArrayInput) -> PyTree:
    """``-x`` for adding to ``beside``. An integer is promoted first, so that it does not wrap."""
    if type(x) is int:
        return -x
    own, other = (
        y.value if is_sparse(y) else as_array("subtract", "an operand", y) for y in (x, beside)
    )
    dtype = own.dtype if jnp.issubdtype(own.dtype, jnp.inexact) else jnp.result_type(own, other)
    if is_sparse(x):
        return map_values(lambda value: -value.astype(dtype), check_changeable("subtract", x))
    return -own.astype(dtype)


def _add_to_dense(dense: jax.Array, x: SelectedRows) -> jax.Array:
    if x._added is not None and x._added[0] is dense:
        return x._added[1]
    if dense.shape != x.shape:
        raise ValueError(
            f"add: an array added to a SelectedRows must have its shape {x.shape}, "
            f"got {dense.shape}. To broadcast, call .to_dense() first."
        )
    # Promoting a 16-bit table to take a float32 update would cost the whole table.
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in (dense.dtype, x.dtype)):
        dense = dense.astype(jnp.result_type(dense, x.value))
    if x._role is not Role.PLAIN and is_narrow_float(dense.dtype):
        return over_batch(lambda table, x: add_stochastically(table, sums_of(x)), x)(dense, x)
    rows, value, summation = x._sums or (x.rows, x.value, None)
    if summation is not None or isinstance(x._sums, Scattered):
        x = unsummed(x)
        rows, value = x.rows, x.value
    return over_batch(partial(add_rows_p, merged=x._merged, onto_zeros=False), x)(
        dense, rows, value
    )


def _scale(
    op: str, fun: Callable[..., jax.Array], x: SelectedRows, scalar: ArrayLike
) -> SelectedRows:
    if isinstance(scalar, SelectedRows) or np.ndim(scalar) != 0:
        raise TypeError(
            f"{op}: a SelectedRows can only be scaled by a scalar, got shape {np.shape(scalar)}"
        )
    x, scalar = check_changeable(op, x), unwrapped(scalar)
    if hasattr(scalar, "dtype"):
        x64.check_survives_narrowing(op, "the scalar", scalar)
    if not (is_narrow_float(x.dtype) and jnp.result_type(x.value, scalar) == x.dtype):
        return map_values(lambda value: fun(value, scalar), x)
    # Scaled one at a time, 16-bit duplicates could each round to zero.
    factor = jnp.asarray(scalar, accumulator_dtype(x.dtype))
    return map_values(lambda value: fun(value, factor).astype(x.dtype), wide_sums(x))


def _exported_fields(structure: int | Structure) -> dict[str, object]:
    if isinstance(structure, Structure):
        return dict(height=structure.height, role=structure.decided_role().name)
    return dict(height=structure, role=Role.PLAIN.name)


exports.serialize_structure(
    SelectedRows, _exported_fields, lambda height, role: _structure(height, Role[role])
)
