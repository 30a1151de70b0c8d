"""Stopping ``jax.tree.map`` from computing on the rows of a `SelectedRows`.

The rows are a leaf, so a mapped function gets them too, and one that keeps their dtype would send
the gradient to other rows. When a map flattens a `SelectedRows`, the flattened structure holds a
`Watch` in place of the height. Unflattening hands the watch the results, and `row_origins` tells
it whether they are the old slots moved about. Nothing else that flattens, such as ``jit``, meets a
watch, and nothing is added to a compiled program to check.

JAX does not say that a map is running, so this looks at its frames, and `row_origins` looks into
its tracers. Neither is public. So the guard is tried on first use, and warns if it does not work.
"""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, tree_util

from jaxops._jax.pytrees import PyTree, TreeDef
from jaxops.primitives.ordering import order_after
from jaxops.sparse import row_origins
from jaxops.sparse.roles import Role, Structure, refuse_change_of_final_update
from jaxops.sparse.row_origins import Leaves, Origin

if TYPE_CHECKING:
    from jaxops.sparse.selected_rows import SelectedRows

REMEDY = (
    "Use jaxops.tree.map, which maps the values alone, and jaxops.tree.leaves for norms and finite "
    "checks. In place of a plain optax transformation, use a jaxops.optim optimizer, wrap it in "
    "jaxops.optim.lazy, or put jaxops.optim.densify() before it; there are also "
    "jaxops.optim.clip_by_global_norm, jaxops.optim.accumulate, jaxops.apply_updates and "
    "jaxops.psum. Give optax.partition and optax.masked a tree of labels, by calling a function of "
    "labels on the parameters once. To treat a SelectedRows as one leaf, pass "
    "is_leaf=lambda x: isinstance(x, jaxops.SelectedRows)."
)

# Whether the guard works on this JAX. None until it has been tried.
_is_working: bool | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Watch:
    """The height of a `SelectedRows` while a function is mapped over it. It equals that height.

    Attributes:
        height: The height.
        given: The leaves that the function gets, of this tree and then of each other one.
        role: The greatest role among them.
    """

    height: int
    given: list[Leaves]
    role: Role

    def __eq__(self, other: object) -> bool:
        return self.height == (other.height if isinstance(other, Watch | Structure) else other)

    def __hash__(self) -> int:
        return hash(self.height)

    def __repr__(self) -> str:
        return repr(self.height)

    def review(self, rows: PyTree, value: PyTree) -> tuple[Leaves, Role | None]:
        """The result's leaves and role, given what the function returned. Raises if it is wrong."""
        is_final = self.role is Role.FINAL
        if not (_is_numeric(rows) and _is_numeric(value)):  # shapes, shardings, flags, labels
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


def structure_or_watch(x: "SelectedRows", caller: FrameType | None) -> int | Structure | Watch:
    """What the flattened structure of ``x`` holds, given the frame that is flattening it."""
    if _is_working is None:
        _try_out(type(x))
    frame = _mapping_frame(caller) if _is_working else None
    if frame is None:
        return x._structure
    given = [x]
    if rest := frame.f_locals["rest"]:
        given += _counterparts(x, frame.f_locals["tree"], rest)
    leaves = [Leaves(y.rows, y.value) for y in given]
    return Watch(x.height, leaves, max(y._role for y in given))


def _mapping_frame(caller: FrameType | None) -> FrameType | None:
    """The map that is flattening its first tree, if that is what ``caller`` is doing."""
    flatteners = tree_util.tree_flatten.__code__, tree_util.tree_flatten_with_path.__code__
    if caller is None or caller.f_code not in flatteners or (frame := caller.f_back) is None:
        return None
    maps = tree_util.tree_map.__code__, tree_util.tree_map_with_path.__code__
    return frame if frame.f_code in maps else None


def _try_out(cls: "type[SelectedRows]") -> None:
    """Turn the guard on if it works, or else warn."""
    global _is_working
    _is_working = True
    # The first use may come inside `shard_map` or any other context. A new thread is in none.
    with ThreadPoolExecutor(1) as thread:
        trial = thread.submit(_tells_wrong_maps_from_right, cls)
        _is_working = trial.exception() is None and trial.result()  # JAX may change in any way.
    if not _is_working:
        warnings.warn(
            f"On JAX {jax.__version__}, jaxops cannot stop jax.tree.map or a plain optax "
            "transformation from computing on the rows of a SelectedRows, which would send a "
            f"gradient to other rows. Upgrade jaxops. {REMEDY}",
            RuntimeWarning,
            stacklevel=2,
        )


def _tells_wrong_maps_from_right(cls: "type[SelectedRows]") -> bool:
    a, b = (cls.tree_unflatten(9, (np.full(1, row, "i4"), np.full(1, row, "f4"))) for row in (1, 2))

    def traced(fun: Callable[..., object]) -> Callable[[], object]:
        return lambda: jax.make_jaxpr(fun, axis_env=[("devices", 2)])(a, b)

    def raises(call: Callable[[], object]) -> bool:
        try:
            call()
        except TypeError as error:
            return REMEDY in str(error)
        return False

    wrong = [
        lambda: jax.tree.map(np.add, a, b),
        lambda: jax.tree.map_with_path(lambda _, x: x + 1, a),
        traced(lambda a, b: jax.tree.map(lax.add, a, b)),
        traced(lambda a, b: lax.psum(a, "devices")),
    ]
    jax.tree.map(lambda x, y: y.copy(), a, b)
    traced(lambda a, b: jax.tree.map(lambda x, y: lax.concatenate([x, y], 0), a, b))()
    return all(map(raises, wrong))


def _counterparts(
    x: "SelectedRows", tree: object, rest: tuple[object, ...]
) -> "list[SelectedRows]":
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
