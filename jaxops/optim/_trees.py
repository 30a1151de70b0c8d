"""Pairing gradients and states with their parameters."""

import functools
import textwrap
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxops._base import stacks
from jaxops._jax import sharding, tracers
from jaxops._jax.pytrees import KeyPath, PyTree
from jaxops.sparse.selected_rows import is_sparse
from jaxops.tables.ids.claims import Claims

State = TypeVar("State")


def params_of(grads: PyTree, params: PyTree) -> list[jax.Array | None]:
    """The parameter of each leaf of ``grads``, or None if there are no parameters.

    They are matched by path, because the parameters may have leaves where the gradient has None,
    as an Equinox model does.
    """
    paths = [path for path, _ in jax.tree.leaves_with_path(grads, is_sparse)]
    if params is None:
        return [None] * len(paths)
    found = dict(jax.tree.leaves_with_path(params))
    for path in paths:
        if path not in found:
            raise ValueError(f"There is a gradient but no params{jax.tree_util.keystr(path)}")
    return [found[path] for path in paths]


def entries_by_path(op: str, name: str, tree: PyTree, params: PyTree) -> dict[KeyPath, PyTree]:
    """Map the key path of each parameter to its entry in ``tree``. An entry may itself be a list.

    Keys are matched by name, so a dictionary can replace a model, whose keys are attributes.
    ``tree`` may leave out the ``value`` key of a wrapper around one array, such as Flax's
    ``Partitioned``.
    """

    def names(path: KeyPath) -> tuple[str, ...]:
        return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)

    def is_entry(path: KeyPath, node: PyTree) -> bool:
        return (
            is_sparse(node)
            or isinstance(node, Claims)
            or (node is not None and names(path) in paths)
        )

    paths = {names(path): path for path, _ in jax.tree.leaves_with_path(params)}
    found = {}
    for path, entry in jax.tree.leaves_with_path(tree, is_entry, True):
        key = names(path)
        below = [key] if key in paths else [x for x in paths if x[: len(key)] == key]
        if below not in ([key], [(*key, "value")]):
            known = textwrap.shorten(", ".join(map(".".join, below or paths)), 300)
            raise ValueError(
                f"{op}: {name} must be a tree like params, but params{jax.tree_util.keystr(path)} "
                f"is not one of their arrays, such as {known or 'params itself'}"
            )
        found[paths[below[0]]] = entry
    return found


def states_within(state: PyTree, kind: type[State]) -> list[State]:
    """All the states of class ``kind`` in ``state``, at any depth of chains and wrappers."""
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def refuse_untyped(op: str, state: PyTree, kind: type, field: str, for_nnx: str) -> None:
    """Raise if a state of class ``kind`` was restored as a plain mapping with the key ``field``."""
    for path, _ in jax.tree.leaves_with_path(state, lambda node: isinstance(node, kind)):
        if (key := jax.tree_util.DictKey(field)) in path:
            raise ValueError(
                f"{op}: state{jax.tree_util.keystr(path[: path.index(key)])} must be a "
                f"{kind.__name__}, got a mapping of its fields. Restore a checkpoint with "
                f"opt.init(params) as the target. {for_nnx}"
            )


def tracked_params(op: str, vectors: PyTree, params: PyTree) -> dict[KeyPath, jax.Array]:
    """The parameter at the path of each leaf of ``vectors``, which has an entry for each row."""
    given, found = dict(jax.tree.leaves_with_path(params)), {}
    for path, vector in jax.tree.leaves_with_path(vectors):
        name = f"params{jax.tree_util.keystr(path)}"
        if path not in given:
            raise ValueError(f"{op}: the state is for other parameters: there is no {name}")
        found[path] = jnp.asarray(given[path])
        if found[path].shape[: max(vector.ndim, 1)] != vector.shape:
            raise ValueError(
                f"{op}: the state is for {vector.shape} rows, but {name} has shape "
                f"{found[path].shape}. If both have batch axes, call it inside the vmap."
            )
    return found


def scalar_dtype(params: PyTree) -> np.dtype:
    """The dtype of per-row bookkeeping: float32, or float64 if a parameter has that precision."""
    dtypes = {jnp.result_type(x).name for x in jax.tree.leaves(params)}
    return np.dtype("float64" if dtypes & {"float64", "complex128"} else "float32")


def replace_leaves(params: PyTree, new: dict[KeyPath, jax.Array]) -> PyTree:
    """Replace the leaves of ``params`` whose key paths are in ``new``."""
    return jax.tree.map_with_path(lambda path, x: new.get(path, x), params)


def one_per_row(p: jax.Array, fill: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """An array with an entry for each row of ``p``, and sharded as those rows are."""
    return filled_like_rows(p, len(stacks.row_axes(jnp.shape(p))), (), fill, dtype)


def filled_like_rows(
    p: jax.Array, axes: int, entry: tuple[int, ...], fill: ArrayLike, dtype: DTypeLike
) -> jax.Array:
    """A filled array of shape ``(*p.shape[:axes], *entry)``, sharded like those axes of ``p``."""
    p = jnp.asarray(p)
    shape = (*p.shape[:axes], *entry)
    if (placement := sharding.on_mesh(p)) is not None:
        rows = placement.update(spec=jax.P(*placement.spec[:axes]))
        return sharding.vary_over(jnp.full(shape, fill, dtype, device=rows), sharding.varying(p))
    if isinstance(p, jax.core.Tracer) or isinstance(fill, jax.Array) or not tracers.is_eager():
        return jnp.full_like(p, fill, dtype, shape)
    # `jnp.full` would compile a program for each height.
    return jax.device_put(np.full(shape, fill, dtype), p.sharding if p.committed else None)


def is_placeholder(params: PyTree) -> bool:
    """Whether ``params`` is the placeholder that ``optax.tree.map_params`` passes to ``init``."""
    return isinstance(params, _placeholder_class())


@functools.cache
def _placeholder_class() -> type:
    """Find the class of the placeholder by running ``map_params``, since optax keeps it private."""
    given: list[PyTree] = []
    optax.tree.map_params(given.append, id, None)  # type: ignore[arg-type]
    return type(given[0])


def for_each_row(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Broadcast a stack's state to each row, if an earlier release stored it for each level."""
    return x if x.ndim > 1 else jnp.broadcast_to(x[:, None], shape)
