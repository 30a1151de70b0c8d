"""Converting any leaf of a tree to an array of rows, and back."""

import enum
import functools
import math
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.checks import MAX_HEIGHT
from jaxops._jax.keys import is_key_array
from jaxops._jax.primitives import with_weak_type
from jaxops._jax.pytrees import KeyPath, PyTree
from jaxops.sparse.selected_rows import SelectedRows, assemble, is_sparse, parts_of
from jaxops.tables.deltas.shards import Array
from jaxops.tables.row_quantized import RowQuantized
from jaxops.tensor.dense_tensor import DenseTensor

# The kinds of leaf. The kind of a typed PRNG key is the name of its implementation.
JAX, NUMPY, NUMPY_SCALAR, PYTHON = "jax", "numpy", "numpy scalar", "python"
WEAK_JAX = "weakly typed jax"


class ArrayType(NamedTuple):
    """A dtype and a shape, in a form that JSON can hold."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def height(self) -> int:
        """A scalar is one row."""
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize

    def has_rows_like(self, other: "ArrayType") -> bool:
        """Whether at most the heights differ."""
        ours, theirs = ((x.dtype, len(x.shape), x.shape[1:]) for x in (self, other))
        return ours == theirs

    def shared_rows(self, other: "ArrayType") -> int:
        """How many rows can be compared with those of ``other``."""
        return min(self.height, other.height) if self.has_rows_like(other) else 0

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Leaf(NamedTuple):
    """A leaf that holds numbers.

    Attributes:
        position: The index of the leaf among all the leaves of the tree.
        kind: Its Python type, such as `JAX` or `NUMPY`. Different kinds can have equal contents.
        type: The dtype and shape of the contents. The contents of PRNG keys are their key data.
        array: The contents.
    """

    position: int
    kind: str
    type: ArrayType
    array: Array


class Contents(NamedTuple):
    """The parts of a tree that are compared, by names that do not depend on container types.

    Attributes:
        leaves: The numeric leaves, which a delta can change.
        constants: Strings and static fields, as text. A delta cannot change these.
    """

    leaves: dict[str, Leaf]
    constants: dict[str, str]


def with_int_rows(tree: PyTree) -> PyTree:
    """Convert the rows of each `SelectedRows` to int32, which is how deltas store them."""
    return jax.tree.map(
        lambda x: x.with_int_rows() if _is_sealed(x) else x, tree, is_leaf=is_sparse
    )


def sealed_like(old: PyTree, new: PyTree) -> PyTree:
    """The inverse of `with_int_rows`."""

    def reseal(before: object, x: PyTree) -> PyTree:
        return assemble(parts_of("apply_delta", x)) if _is_sealed(before) else x

    return jax.tree.map(reseal, old, new, is_leaf=is_sparse)


def _is_sealed(x: object) -> TypeGuard[SelectedRows]:
    return is_sparse(x) and any(map(is_key_array, jax.tree.leaves(x)))


def contents_of(op: str, tree: PyTree) -> Contents:
    contents = Contents({}, {})
    for position, (path, x) in enumerate(jax.tree.leaves_with_path(with_int_rows(tree))):
        name = _name(path)
        if name in contents.leaves or name in contents.constants:
            raise ValueError(
                f"{op}: two leaves are named {name}, so rename a key in the path of one of them"
            )
        if isinstance(x, str | bytes | enum.Enum | np.dtype) and not isinstance(x, np.generic):
            contents.constants[name] = repr(x)
        elif isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex):
            contents.leaves[name] = _leaf(op, name, position, x)
        elif not _is_function(x):
            raise TypeError(
                f"{op}: {name} must be an array, a number, a string or a function, got "
                f"{type(x).__name__}. Put its arrays in the tree in its place."
            )
    for path, x in jax.tree.leaves_with_path(tree, lambda x: bool(_static_fields(x))):
        for field, value in _static_fields(x).items():
            contents.constants[f"the {field} of {_name(path)}"] = str(value)
    return contents


def check_placeable(op: str, name: str, old: Leaf, new: ArrayType) -> None:
    """An array of the ``new`` type must be able to take the sharding of the ``old`` leaf."""
    if not isinstance(old.array, jax.Array) or old.array.is_fully_replicated:
        return
    try:
        old.array.sharding.shard_shape(new.shape)
    except (ValueError, IndexError) as error:
        raise ValueError(
            f"{op}: {name} becomes {new}, which its sharding cannot split. Give it one that can, "
            f"with jax.device_put. It has {old.array.sharding}"
        ) from error


def rebuilt(rows: Array, kind: str, shape: tuple[int, ...], old: Leaf) -> object:
    """A leaf of this kind that holds ``rows``, on the devices of the ``old`` one."""
    x = rows.reshape(shape) if isinstance(rows, np.ndarray) else rows
    if kind == NUMPY:
        return x
    if kind == NUMPY_SCALAR:
        return x[()]
    if kind == PYTHON:
        return x.item()
    if isinstance(x, np.ndarray):
        x = jax.device_put(x, _sharding_after(old, shape))
    return x if kind in (JAX, WEAK_JAX) else jax.random.wrap_key_data(x, impl=kind)


def as_weak_as(kind: str, x: object) -> object:
    """Make ``x`` weakly typed if and only if ``kind`` is, since that affects dtype promotion."""
    if kind not in (JAX, WEAK_JAX) or not isinstance(x, jax.Array) or is_key_array(x):
        return x
    return with_weak_type(x, kind == WEAK_JAX)


def _sharding_after(old: Leaf, shape: tuple[int, ...]) -> jax.sharding.Sharding | None:
    if not isinstance(old.array, jax.Array) or not old.array.committed:
        return None
    sharding = old.array.sharding
    if isinstance(sharding, jax.NamedSharding) and len(sharding.spec) > len(shape):
        return sharding.update(spec=jax.P())
    return sharding


def _static_fields(x: object) -> dict[str, object]:
    """The static fields of a jaxops container, which are needed to interpret its arrays."""
    if isinstance(x, SelectedRows):
        return {"height": x.height}
    if isinstance(x, DenseTensor):
        return {"dims, strides and offset": (x.meta.dims, x.meta.strides, x.meta.offset)}
    if isinstance(x, RowQuantized):
        return {"bits": x.bits, "row shape": x.shape[1:], "dtype": x.dtype}
    return {}


def _is_function(x: object) -> bool:
    """Whether ``x`` is a function, and not a callable model, which could hide arrays from us."""
    return isinstance(x, functools.partial) or (callable(x) and hasattr(x, "__name__"))


def _name(path: KeyPath) -> str:
    return repr(jax.tree_util.keystr(path, simple=True, separator="/")) if path else "the array"


def _leaf(op: str, name: str, position: int, x: object) -> Leaf:
    array: Array
    if isinstance(x, jax.Array):
        _check_readable(op, name, x)
        kind, array = WEAK_JAX if jax.typeof(x).weak_type else JAX, x
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            kind, array = str(jax.random.key_impl(x)), jax.random.key_data(x)
    else:
        is_scalar = isinstance(x, np.generic)
        kind = NUMPY if isinstance(x, np.ndarray) else NUMPY_SCALAR if is_scalar else PYTHON
        if isinstance(x, np.ma.MaskedArray):
            raise TypeError(
                f"{op}: {name} is a masked array, whose mask a delta would lose. Put its .data and "
                "np.ma.getmaskarray of it in the tree in its place."
            )
        array = np.asarray(x)
        if array.dtype.hasobject or array.dtype.names:
            raise TypeError(
                f"{op}: {name} must hold numbers of up to 64 bits or strings of one length, got "
                f"dtype {array.dtype}"
            )
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
    array_type = ArrayType(str(array.dtype), array.shape)
    if array_type.height > MAX_HEIGHT:
        raise ValueError(f"{op}: {name} must have fewer than 2**31 rows, got {array_type}")
    return Leaf(position, kind, array_type, array)


def _check_readable(op: str, name: str, x: jax.Array) -> None:
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{op}: {name} is traced. Call {op} outside jit and other transformations.")
    if x.is_deleted():
        raise ValueError(f"{op}: {name} has been deleted, as an array is once it is donated")
    if not x.is_fully_addressable:
        raise ValueError(
            f"{op}: {name} is spread over several hosts. Let each keep a chain for what it holds: "
            "jax.tree.map(lambda x: [shard.data for shard in x.addressable_shards], tree)."
        )
