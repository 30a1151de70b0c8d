"""Stopping ``jax.tree.map`` from computing on the rows of a `SelectedRows`.

The rows are a leaf, so a mapped function gets them too, and one that keeps their dtype would send
the gradient to other rows. When a map flattens a `SelectedRows`, the flattened structure holds a
`Watch` in place of the height. Unflattening hands the watch the results, and `row_origins` tells
it whether they are the old slots moved about. Nothing else that flattens, such as ``jit``, meets a
watch, and nothing is added to a compiled program to check.
"""

import inspect
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax, tree_util

from jaxops._jax.pytrees import TreeDef
from jaxops.primitives.ordering import order_after
from jaxops.sparse import row_origins
from jaxops.sparse.roles import Role, Structure, refuse_change_of_final_update
from jaxops.sparse.row_origins import Leaves, Origin

REMEDY = (
    "Use jaxops.tree.map, which maps the values alone, and jaxops.tree.leaves for norms and finite "
    "checks. In place of a plain optax transformation, use a jaxops.optim optimizer, wrap it in "
    "jaxops.optim.lazy, or put jaxops.optim.densify() before it; there are also "
    "jaxops.optim.clip_by_global_norm, jaxops.optim.accumulate, jaxops.apply_updates and "
    "jaxops.psum. To treat a SelectedRows as one leaf, pass "
    "is_leaf=lambda x: isinstance(x, jaxops.SelectedRows)."
)

_FLATTENERS = (tree_util.tree_flatten.__code__, tree_util.tree_flatten_with_path.__code__)
_MAPS = (tree_util.tree_map.__code__, tree_util.tree_map_with_path.__code__)
# `lax.psum` and its like map over a tree without calling `jax.tree.map`.
_COLLECTIVES_MODULE = inspect.unwrap(lax.psum).__globals__
_LABELLERS = (
    optax.masked(optax.identity(), True).update.__code__,  # type: ignore[attr-defined]
    optax.partition({}, None).update.__code__,  # type: ignore[attr-defined]
)


@dataclass(frozen=True, eq=False, repr=False)
class Watch:
    """The height of a `SelectedRows` while a function is mapped over it. It equals that height.

    Attributes:
        height: The height.
        given: The leaves that the function gets, of this tree and then of each other one.
        tree: The whole of this tree.
        role: The greatest role among them.
    """

    height: int
    given: list[Leaves]
    tree: object
    role: Role

    def __eq__(self, other: object) -> bool:
        return self.height == (other.height if isinstance(other, Watch | Structure) else other)

    def __hash__(self) -> int:
        return hash(self.height)

    def __repr__(self) -> str:
        return repr(self.height)

    def review(self, rows: Any, value: Any) -> tuple[Leaves, Role | None]:
        """The result's leaves and role, given what the function returned. Raises if it is wrong."""
        is_final = self.role is Role.FINAL
        if not (_is_numeric(rows) and _is_numeric(value)):  # shapes, shardings, flags, labels
            self._refuse_optax_labels()
            return Leaves(rows, value), self.role
        if any(rows is leaves.rows for leaves in self.given):
            if is_final and not any(value is leaves.value for leaves in self.given):
                refuse_change_of_final_update("jax.tree.map")
            return Leaves(rows, value), self.role
        sources = [x for x in self.given if _is_numeric(x.rows) and _is_numeric(x.value)]
        origin = row_origins.origin(Leaves(rows, value), sources, self.height)
        if is_final and (Origin.COMPUTED in origin or origin == Origin.ZEROED):
            refuse_change_of_final_update("jax.tree.map, or an optax transformation")
        if Origin.COMPUTED in origin and sources:
            _refuse("computed on its row numbers as well as its values")
        if origin == Origin.ZEROED:
            return self._emptied(rows, value), None
        if origin == Origin.MOVED | Origin.ZEROED:
            is_blank = (rows == 0) & (value == 0).all(tuple(range(rows.ndim, value.ndim)))
            rows = jnp.where(is_blank, self.height, rows)
        return Leaves(rows, value), self.role

    def _emptied(self, rows: jax.Array, value: jax.Array) -> Leaves:
        """Zeros mean empty slots, and not a visit to row 0, which would decay it."""
        old = self.given[0].value
        if isinstance(old, jax.core.Tracer) and jax.typeof(old) == jax.typeof(value):
            value = order_after(value, self.given[0].rows, old)
        return Leaves(rows + self.height, value)

    def _refuse_optax_labels(self) -> None:
        """optax is about to fail on labels for the rows and values, with no word of the cause."""
        frame = inspect.currentframe()
        while frame and frame.f_code not in _LABELLERS:
            frame = frame.f_back
        arguments = frame.f_locals if frame else {}
        if arguments.get("updates") is self.tree and arguments.get("params") is not None:
            raise TypeError(
                "optax.partition or optax.masked called a function to label the gradients, and it "
                "labelled the rows and the values of a SelectedRows in place of its table. Call "
                "the function on the parameters once and pass the tree that it returns, or wrap "
                "the whole transformation in jaxops.optim.lazy."
            )


def structure_or_watch(x: Any) -> "int | Structure | Watch":
    """What the flattened structure of the `SelectedRows` ``x`` holds. Its methods call this."""
    frame = _mapping_frame()
    if frame is None:
        return x._structure
    given, tree = [x], None
    if frame.f_code in _MAPS:
        tree, rest = frame.f_locals["tree"], frame.f_locals["rest"]
        given += _counterparts(x, tree, rest) if rest else []
    leaves = [Leaves(y.rows, y.value) for y in given]
    return Watch(x.height, leaves, tree, max(y._role for y in given))


def _mapping_frame() -> FrameType | None:
    """The map that is flattening its first tree, if that is why we were called."""
    frame = inspect.currentframe()
    for _ in range(3):  # this function, `structure_or_watch`, and the container's method
        frame = frame and frame.f_back
    caller = frame.f_back if frame and frame.f_code in _FLATTENERS else None
    is_map = caller and (caller.f_code in _MAPS or caller.f_globals is _COLLECTIVES_MODULE)
    return caller if is_map else None


def _counterparts(x: Any, tree: object, rest: tuple[object, ...]) -> list[Any]:
    """What the other trees of a map have in the place where ``tree`` has ``x``."""
    found = []
    structure: TreeDef
    # The map may take None for a leaf, as Equinox's do.
    leaves, structure = jax.tree.flatten(tree, lambda y: y is None or isinstance(y, type(x)))
    places = [i for i, leaf in enumerate(leaves) if leaf is x]
    for other in rest:
        try:
            nodes = structure.flatten_up_to(other)
        except ValueError:  # The map has a better message for it, or an `is_leaf` that avoids it.
            continue
        for node in (nodes[i] for i in places):
            if not isinstance(node, type(x)):
                _refuse(f"paired its rows and values with a {type(node).__name__}")
            if isinstance(node.rows, jax.Array) and jnp.issubdtype(
                node.rows.dtype, jax.dtypes.prng_key
            ):
                _refuse("would draw random row numbers")
            found.append(node)
    return found


def _is_numeric(x: object) -> bool:
    is_array = isinstance(x, jax.Array | np.ndarray | np.generic)
    return is_array and jnp.issubdtype(x.dtype, jnp.number)  # type: ignore[attr-defined]


def _refuse(what: str) -> NoReturn:
    raise TypeError(
        f"A function mapped over a SelectedRows, by jax.tree.map or by a library such as optax, "
        f"{what}. {REMEDY}"
    )
