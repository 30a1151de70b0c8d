"""``jax.tree`` for trees that hold `SelectedRows`, whose row numbers must not be computed on."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxops._base.rows import is_live, masked
from jaxops._frontend.arguments import as_array
from jaxops._jax.pytrees import PyTree
from jaxops.sparse.arithmetic import concatenate
from jaxops.sparse.merging import merge
from jaxops.sparse.parts import Parts
from jaxops.sparse.selected_rows import (
    SelectedRows,
    assemble,
    changeable_parts,
    is_sparse,
    parts_of,
)

__all__ = ["leaves", "map"]


def map(
    f: Callable[..., PyTree],
    tree: PyTree,
    *rest: PyTree,
    is_leaf: Callable[[PyTree], bool] | None = None,
) -> PyTree:
    """``jax.tree.map``, in which ``f`` gets the values of a `SelectedRows` and never its rows.

    Duplicate rows are summed first, several trees are lined up on the union of their rows, and
    empty slots stay empty. So an elementwise ``f`` with ``f(0) == 0`` gives the dense result, at
    the cost of the batch. Any other ``f`` is applied to the touched rows alone.

    Args:
        f: A function of one leaf from each tree. For `SelectedRows` it gets arrays of shape
            ``(slots, ...)``, and must return one with as many slots.
        tree: The tree to map over.
        *rest: More trees of the same structure, which are sparse in the same places.
        is_leaf: Says which other nodes to treat as leaves, as in ``jax.tree.map``.

    Returns:
        A tree of the results, with a merged `SelectedRows` wherever the trees have one.

    Raises:
        TypeError: If one tree has a `SelectedRows` where another has an array.
        ValueError: If `SelectedRows` in the same place differ in shape, or ``f`` does not return a
            value for each slot.

    Example:
        >>> g = jaxops.SelectedRows([3, 1, 3], 4, [0.75, -5.0, 0.75])
        >>> jaxops.tree.map(lambda x: jnp.clip(x, -1, 1), {"table": g})["table"].to_dense()
        Array([ 0., -1.,  0.,  1.], dtype=float32)
    """

    def apply(*xs: PyTree) -> PyTree:
        return _map_slots(f, xs) if any(is_sparse(x) for x in xs) else f(*xs)

    def stops(x: PyTree) -> bool:
        return is_sparse(x) or (is_leaf is not None and is_leaf(x))

    return jax.tree.map(apply, tree, *rest, is_leaf=stops)


def leaves(tree: PyTree) -> list[jax.Array]:
    """Arrays that hold the elements of a tree's touched rows: for norms and finite checks.

    Args:
        tree: A tree of arrays and `SelectedRows`.

    Returns:
        Each dense leaf as it is, and for each `SelectedRows` its values, with duplicate rows summed
        and zeros in the empty slots.

    Example:
        >>> jaxops.tree.leaves(jaxops.SelectedRows([1, 1], 4, [3.0, 4.0]))
        [Array([7., 0.], dtype=float32)]
    """
    return [
        merge(parts_of("tree.leaves", x)).value if is_sparse(x) else x
        for x in jax.tree.leaves(tree, is_sparse)
    ]


def _map_slots(f: Callable[..., jax.Array], xs: Sequence[PyTree]) -> SelectedRows:
    if not all(is_sparse(x) for x in xs):
        raise TypeError(
            "tree.map: the trees must be sparse in the same places, got "
            f"{' and '.join(type(x).__name__ for x in xs)}. To add a SelectedRows to an array, use "
            "+ or optax.apply_updates; for anything else, call .to_dense() first."
        )
    aligned = _on_the_same_rows([changeable_parts("tree.map", x) for x in xs])
    rows, height = aligned[0].rows, aligned[0].height
    live = is_live(rows, height)
    # The mask keeps a derivative of `f` that is infinite at zero out of the empty slots.
    value = f(*(masked(live, x.value) for x in aligned))
    if getattr(value, "shape", ())[: rows.ndim] != rows.shape:
        raise ValueError(
            f"tree.map: f must return an array with a value for each slot, {rows.shape}, got "
            f"{getattr(value, 'shape', type(value).__name__)}. To reduce, use jaxops.tree.leaves."
        )
    value = as_array("tree.map", "the result of f", value)
    return assemble(aligned[0].with_slots(rows, masked(live, value), merged=True))


def _on_the_same_rows(xs: list[Parts]) -> list[Parts]:
    """Each of ``xs``, merged, with zeros in the rows that only the others have."""
    if len({x.shape for x in xs}) > 1:
        raise ValueError(
            f"tree.map: SelectedRows in one place must have one shape, got {[x.shape for x in xs]}"
        )

    def widened(place: int) -> Parts:
        zeros = [x.with_slots(x.rows, jnp.zeros_like(x.value, xs[place].dtype)) for x in xs]
        return concatenate([*zeros[:place], xs[place], *zeros[place + 1 :]])

    return [merge(widened(place)) for place in range(len(xs))]
