"""Finding the arrays of an optimizer's state that have an entry for each row of a table."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax
from jax.tree_util import keystr

from jaxops._base.stacks import has_stack_shape
from jaxops._jax.pytrees import KeyPath, PyTree
from jaxops.sparse.parts import Parts

# Lengths that no real axis has. Tracing `init` with them shows which axes depend on a table's
# height.
_PROBE_HEIGHT = 2**31 + 11
_PROBE_LEVEL_HEIGHT = 2**32 + 15

_Shape: TypeAlias = tuple[int, ...]


def find_row_states(
    op: str,
    init: Callable[[list[jax.Array]], PyTree],
    tables: Mapping[KeyPath, jax.Array | Parts],
    state: PyTree,
    remedy: str = "",
) -> list[list[int]]:
    """For each table, the indices of the leaves of ``state`` that have an entry for each row.

    ``init`` maps the tables to a state like ``state``. It is traced with a unique probe height for
    each table, and a leaf whose first axis has that height belongs to that table. ``remedy`` is
    appended to the error for a state array that depends on the height in any other way.
    """
    paths = dict(enumerate(tables, _PROBE_HEIGHT))
    probes = [
        jax.ShapeDtypeStruct(_probe_shape(x.shape, height), x.dtype)
        for height, x in zip(paths, tables.values())
    ]
    probed = jax.tree.leaves(jax.eval_shape(init, probes))
    given = jax.tree.leaves_with_path(state)
    if len(probed) != len(given):
        raise ValueError(
            f"{op}: the state must come from init of the same parameters, which gives "
            f"{len(probed)} arrays; got {len(given)}"
        )
    found: dict[KeyPath, list[int]] = {path: [] for path in tables}
    for number, (probe, (path, x)) in enumerate(zip(probed, given)):
        name, shape, expected = f"state{keystr(path)}", jax.typeof(x).shape, probe.shape
        if probe.shape and (owner := paths.get(probe.shape[0])) is not None:
            found[owner].append(number)
            expected = (tables[owner].shape[0], *probe.shape[1:])
            if probe.shape[1:2] == (_PROBE_LEVEL_HEIGHT,):
                was_per_level = len(shape) == 1 and len(probe.shape) == 2
                expected = (*tables[owner].shape[: 1 if was_per_level else 2], *probe.shape[2:])
            if shape != expected and _is_for_another_size(shape, expected, tables[owner].shape):
                raise ValueError(
                    f"{op}: {name} has shape {shape}, but params{keystr(owner)} has shape "
                    f"{tables[owner].shape}. The state must come from init of a table of that "
                    "shape. To add rows to a table and its state, use jaxops.optim.grow."
                )
        if shape != expected:
            raise ValueError(
                f"{op}: cannot map {name}, of shape {shape}, to rows. Each state array must have "
                f"its table's height as its first axis, or not depend on it. {remedy}".rstrip()
            )
    return list(found.values())


def _probe_shape(shape: _Shape, height: int) -> _Shape:
    """The shape to trace with. A stack must still look like a stack, to get the same state."""
    return (
        (height, _PROBE_LEVEL_HEIGHT, *shape[2:])
        if has_stack_shape(shape)
        else (height, *shape[1:])
    )


def _is_for_another_size(shape: _Shape, expected: _Shape, table: _Shape) -> bool:
    # A factored state, such as Adafactor's, orders its axes by size, and the probe can swap them.
    is_factored = len(shape) < len(table) and set(shape[:1]) <= set(table[1:])
    return len(shape) == len(expected) and not is_factored
