"""The row-sparse container."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, TypeGuard, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops._base.checks import check_height
from jaxops._base.dtypes import saturate_to_int32
from jaxops._frontend import display, exports, x64
from jaxops._frontend.arguments import as_array, as_ids, as_int, as_ints, unwrapped
from jaxops._frontend.input_types import ArrayInput, IntegerInput
from jaxops._jax import keys, tracers
from jaxops._jax.pytrees import PyTree
from jaxops.primitives.embedding import read_rows
from jaxops.sparse import arithmetic, merging, sealing, stored
from jaxops.sparse.parts import Parts
from jaxops.sparse.stored import Static

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO


class _ShowsRemedy(type):
    """A metaclass that puts advice into the repr of the class.

    JAX prints that repr when ``jax.tree.map`` is given a sparse gradient and a dense state, as it
    is by plain ``optax.adam``.
    """

    def __repr__(cls) -> str:
        return (
            f"<class 'jaxops.SelectedRows', a sparse gradient: {sealing.SHORT_REMEDY}; add updates "
            "with jaxops.apply_updates; call a function of labels or masks on the parameters once>"
        )


@jax.tree_util.register_pytree_with_keys_class
class SelectedRows(metaclass=_ShowsRemedy):
    """A row-sparse array, such as the gradient of an embedding table.

    It represents an array of ``height`` rows that starts as zeros, and has ``value[i]`` added to
    row ``rows[i]`` for each ``i``. Each such pair of a row number and a value is called a *slot*.

    Rows may repeat and come in any order. Because shapes in JAX are static, slots are padded: a
    slot whose row is outside ``[0, height)`` is *empty*. It adds nothing and has no derivative,
    whatever its value holds. After ``vmap``, ``rows`` and ``value`` have leading batch axes.

    ``a + b``, ``a - b``, ``-a``, ``a * scalar`` and ``a / scalar`` stay sparse. ``dense + a`` is a
    scatter-add that keeps the dtype of a floating ``dense``. If ``dense`` has a 16-bit dtype and
    ``a`` is an optimizer's update, the sum is rounded stochastically. To compute anything else, use
    `tree.map`.

    This is a pytree with two leaves, for the rows and the values. The leaf for the rows is
    *sealed*: it has a dtype that JAX can move, stack, select and checkpoint, but cannot compute on.
    So arithmetic through ``jax.tree.map`` or ``jax.tree.leaves`` raises an error instead of
    corrupting the row numbers. `with_int_rows` gives an int32 leaf, for formats that cannot store
    the sealed dtype.

    The results of `grad`, `psum`, `pmean` and ``a + b`` are *merged*: the values of duplicate rows
    have been summed, as by `merge`.

    Args:
        rows: The row number of each slot, of shape ``(slots,)``. They are stored as int32.
        height: The number of rows of the dense array, below ``2**31``. For a stack of tables, pass
            ``(levels, rows)``: row ``i`` of level ``k`` then has the number ``k * rows + i``.
        value: The value of each slot, of shape ``(slots, ...)``.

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

    # `_parts` is None after unflattening, because JAX may put any object in place of a leaf.
    __slots__ = ("_parts", "_rows_leaf", "_static", "_value")
    # Makes NumPy defer to `__radd__` for `ndarray + a`.
    __array_ufunc__ = None

    def __init__(
        self, rows: IntegerInput, height: int | tuple[int, int], value: ArrayInput
    ) -> None:
        levels = None
        if isinstance(height, tuple) and len(height) == 2:
            levels, each = as_ints("SelectedRows", "height", height)
            if min(levels, each) < 1:
                raise ValueError(f"SelectedRows: a stack must have levels and rows, got {height}")
            height = levels * each
        height = as_int("SelectedRows", "height", height)
        check_height("SelectedRows", height)
        self._fill(replace(_checked_parts(rows, height, value), levels=levels))

    def _fill(self, parts: Parts) -> None:
        self._parts: Parts | None = parts
        self._rows_leaf: PyTree = sealing.seal(parts)
        self._static: Static = stored.row_axes_of(parts)
        self._value = parts.value

    def _unchecked_parts(self) -> Parts:
        """`Parts` whose leaves are not unsealed or validated. Use it only for shapes and dtypes."""
        height, levels, role = stored.read_static(self._static)
        return Parts(self._rows_leaf, height, self.value, role, levels=levels)

    @property
    def rows(self) -> jax.Array:
        """The row of each slot, as int32."""
        if self._parts is not None:
            return self._parts.rows
        leaf, value = self._rows_leaf, self.value if isinstance(self.value, jax.Array) else None
        return sealing.rows_of(leaf, value) if keys.is_key_array(leaf) else leaf

    @property
    def height(self) -> int:
        """The number of rows of the dense array. For a stack of tables, ``levels * rows``."""
        return stored.read_static(self._static)[0]

    @property
    def value(self) -> jax.Array:
        """The value of each slot."""
        return self._value

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense array."""
        return self._unchecked_parts().shape

    @property
    def ndim(self) -> int:
        """The number of axes of the dense array."""
        return len(self.shape)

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
            A merged `SelectedRows` that holds those rows of ``x``.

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
        check_height("from_dense", x.shape[0])
        rows = merging.merge(_checked_parts(rows, x.shape[0], rows)).rows
        return assemble(Parts(rows, x.shape[0], read_rows(x, rows), merged=True))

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
        """Convert to a dense array. The time and memory are proportional to ``height``.

        Returns:
            An array of zeros, with the value of each slot added to its row.
        """
        return arithmetic.to_dense(parts_of("to_dense", self))

    def to_bcoo(self) -> "BCOO":
        """Convert to JAX's sparse format, whose module needs SciPy.

        Returns:
            A ``jax.experimental.sparse.BCOO`` with one sparse axis, or two for a stack of tables.
        """
        from jax.experimental.sparse import BCOO

        x = arithmetic.map_values(jnp.asarray, parts_of("to_bcoo", self))
        indices = [x.rows] if x.levels is None else jnp.divmod(x.rows, x.row_axes[1])
        return BCOO((x.value, jnp.stack(indices, -1)), shape=x.shape)

    def merge(self) -> "SelectedRows":
        """Sum duplicate rows, in float32 or wider.

        Returns:
            An equal array with the same number of slots. Its rows are distinct and ascending, and
            the empty slots come last. If the slots are sharded over a mesh, they are not sorted:
            the sum of each row is in the first slot that had the row.
        """
        return assemble(merging.merge(parts_of("merge_selected_rows", self)))

    def astype(self, dtype: DTypeLike) -> "SelectedRows":
        """Cast the values. Duplicates are summed first wherever the order could matter.

        Args:
            dtype: The new dtype.

        Returns:
            The sparse form of ``to_dense().astype(dtype)``. Between floating dtypes, the sum of
            each row is rounded only once, to ``dtype``.
        """
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        return assemble(arithmetic.cast(parts_of("astype", self), dtype))

    def with_int_rows(self) -> "SelectedRows":
        """Convert to a pytree whose leaf for the rows is plain int32 instead of sealed.

        Nothing stops ``jax.tree.map`` from changing those row numbers, so use this only where the
        sealed dtype is not supported: for ``np.savez`` or ``jax.tree.map(np.asarray, ...)``, for an
        argument or a result of a serialized ``jax.export``, and as the target for a checkpoint that
        has int32 rows. Any operation on the result returns sealed rows again.

        Returns:
            A `SelectedRows` with the same rows and values.

        Example:
            >>> jax.tree.leaves(jaxops.SelectedRows([2], 4, [1.0]).with_int_rows())
            [Array([2], dtype=int32), Array([1.], dtype=float32)]
        """
        x = stored.with_static_role(parts_of("with_int_rows", self))
        return self.tree_unflatten(stored.static_for_int_rows(x), (x.rows, x.value))

    @overload
    def __add__(self, other: "SelectedRows | Literal[0]") -> "SelectedRows": ...  # type: ignore[overload-overlap]
    @overload
    def __add__(self, other: ArrayInput) -> jax.Array: ...
    def __add__(self, other: "SelectedRows | ArrayInput") -> "SelectedRows | jax.Array":
        if isinstance(other, SelectedRows):
            both = [merging.unmerged(parts_of("add", x)) for x in (self, other)]
            return assemble(merging.merged_when_read(arithmetic.concatenate(both)))
        if type(other) is int and other == 0:  # The built-in `sum` starts from 0.
            return assemble(parts_of("add", self))
        dense = as_array("add", "the other operand", other)
        return arithmetic.add_to_dense(dense, parts_of("add", self))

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
        return assemble(arithmetic.map_values(jnp.negative, changeable_parts("negative", self)))

    def __mul__(self, scalar: ArrayLike) -> "SelectedRows":
        return _scale("multiply", jnp.multiply, self, scalar)

    __rmul__ = __mul__

    def __truediv__(self, scalar: ArrayLike) -> "SelectedRows":
        return _scale("divide", jnp.divide, self, scalar)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        raise TypeError("A SelectedRows does not become dense by itself: call .to_dense()")

    def __repr__(self) -> str:
        return display.selected_rows_text(
            self._rows_to_show(), self._row_axes_to_show(), self.value
        )

    def _repr_html_(self) -> str:
        return display.selected_rows_html(self._rows_to_show(), self.height, self.value)

    def _row_axes_to_show(self) -> object:
        return stored.row_axes_of(self._unchecked_parts())

    def _rows_to_show(self) -> object:
        leaf = self._rows_leaf
        if not jnp.issubdtype(getattr(leaf, "dtype", object), jax.dtypes.prng_key):
            return leaf
        if not tracers.is_readable(leaf):
            return jax.ShapeDtypeStruct(leaf.shape, jnp.int32)
        with jax.ensure_compile_time_eval():
            return self.rows

    def __getstate__(self) -> tuple[None, dict[str, PyTree]]:
        if keys.is_key_array(self._rows_leaf):
            return stored.pickled(parts_of("pickle", self))
        return None, {"_static": self._static, "_rows": self._rows_leaf, "_value": self.value}

    def __setstate__(self, state: tuple[None, dict[str, PyTree]]) -> None:
        fields = state[1]
        if "_static" in fields:
            self._hold(fields["_static"], fields["_rows"], fields["_value"])
        elif isinstance(fields["_rows"], jax.Array | np.ndarray):
            self._fill(stored.unpickled(fields))
        else:
            self._hold(fields["_height"], fields["_rows"], fields["_value"])

    def tree_flatten(self) -> tuple[tuple[object, object], object]:
        keys.name_the_dtype_in_errors(self._rows_leaf)
        return (self._rows_leaf, self.value), self._static

    def tree_flatten_with_keys(self) -> tuple[tuple[object, object], object]:
        (rows, value), static = self.tree_flatten()
        key = jax.tree_util.GetAttrKey
        return ((key("rows"), rows), (key("value"), value)), static

    @classmethod
    def tree_unflatten(cls, static: Static, leaves: Sequence[PyTree]) -> "SelectedRows":
        x = object.__new__(cls)
        x._hold(static, *leaves)
        return x

    def _hold(self, static: Static, rows: PyTree, value: PyTree) -> None:
        self._parts, self._static, self._value = None, static, value
        self._rows_leaf = sealing.in_our_dtype(rows) if keys.is_key_array(rows) else rows


def is_sparse(x: object) -> TypeGuard[SelectedRows]:
    return isinstance(x, SelectedRows)


def assemble(parts: Parts) -> SelectedRows:
    """Wrap ``parts`` in a `SelectedRows`, without validating them."""
    x = object.__new__(SelectedRows)
    x._fill(parts)
    return x


def parts_of(op: str, x: object) -> Parts:
    """Unwrap ``x``. Unflattened leaves are validated, as ``jax.tree.map`` may have changed them."""
    if not isinstance(x, SelectedRows):
        raise TypeError(f"{op}: expected a SelectedRows, got {type(x).__name__}")
    if x._parts is not None:
        return x._parts
    leaf, (height, levels, role) = x._rows_leaf, stored.read_static(x._static)
    if keys.is_key_array(leaf):
        parts = sealing.unseal(op, leaf, height, _checked_value(leaf, x.value))
        return replace(parts, levels=levels, zeroed=tracers.is_known_zero(leaf))
    if not jnp.issubdtype(getattr(leaf, "dtype", object), jnp.signedinteger):
        raise TypeError(
            f"{op}: the rows of a SelectedRows must be integers, got "
            f"{getattr(leaf, 'dtype', type(leaf).__name__)}. jax.tree.map gives its function the "
            "rows as well as the values, so use jaxops.tree.map, or pass is_leaf=lambda x: "
            "isinstance(x, jaxops.SelectedRows). Give optax.partition and optax.masked a tree of "
            "labels, by calling a function of labels on the parameters once."
        )
    return replace(_checked_parts(leaf, height, x.value), role=role, levels=levels)


def changeable_parts(op: str, x: object) -> Parts:
    """`parts_of`, for an operation that changes the values. See `Parts.changeable`."""
    return parts_of(op, x).changeable(op)


def _checked_parts(rows: IntegerInput, height: int, value: ArrayInput) -> Parts:
    rows = saturate_to_int32(jnp.asarray(as_ids("SelectedRows", "rows", rows)))
    return Parts(rows, height, _checked_value(rows, value))


def _checked_value(rows: jax.Array, value: ArrayInput) -> jax.Array:
    value = as_array("SelectedRows", "value", value)
    if rows.ndim == 0 or value.shape[: rows.ndim] != rows.shape:
        raise ValueError(
            "SelectedRows: rows must have shape (slots,) and value (slots, ...), "
            f"got {rows.shape} and {value.shape}"
        )
    return value


def _negated(x: SelectedRows | ArrayInput, beside: SelectedRows | ArrayInput) -> PyTree:
    """``-x``, to be added to ``beside``. Integers are promoted first, so that they do not wrap."""
    if type(x) is int:
        return -x
    own, other = (
        y.value if is_sparse(y) else as_array("subtract", "an operand", y) for y in (x, beside)
    )
    dtype = own.dtype if jnp.issubdtype(own.dtype, jnp.inexact) else jnp.result_type(own, other)
    if is_sparse(x):
        return assemble(
            arithmetic.map_values(
                lambda value: -value.astype(dtype), changeable_parts("subtract", x)
            )
        )
    return -own.astype(dtype)


def _scale(
    op: str, fun: Callable[..., jax.Array], x: SelectedRows, scalar: ArrayLike
) -> SelectedRows:
    if isinstance(scalar, SelectedRows) or np.ndim(scalar) != 0:
        raise TypeError(
            f"{op}: a SelectedRows can only be scaled by a scalar, got shape {np.shape(scalar)}"
        )
    if hasattr(scalar := unwrapped(scalar), "dtype"):
        x64.check_survives_narrowing(op, "the scalar", scalar)
    return assemble(arithmetic.scale(fun, changeable_parts(op, x), scalar))


exports.serialize_structure(SelectedRows, stored.exported_fields, stored.static_from_fields)
