"""Giving rows of a table to new ids, in the parameters and in the optimizer's state alike."""

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from jaxops._jax.pytrees import KeyPath, PyTree, SameTree
from jaxops.optim._claimed_rows import reset_claimed_rows
from jaxops.optim._param_ema import with_last_seen
from jaxops.optim._row_writer import write_new_rows
from jaxops.optim._trees import entries_by_path
from jaxops.sparse.merging import first_of_each_row
from jaxops.sparse.parts import Parts
from jaxops.sparse.selected_rows import changeable_parts, is_sparse
from jaxops.tables.ids.claims import Claims


def reset_rows(
    opt: optax.GradientTransformation, params: SameTree, state: PyTree, new: PyTree
) -> tuple[SameTree, PyTree]:
    """Overwrite some rows of a table, and reset the optimizer's state for those rows.

    The rows get the state of rows that are first seen at this step: they keep no moment, missed
    step, weight decay, moving average or accumulated gradient from before. State that all rows
    share, such as a step count, does not change. Under ``jit``, with ``params`` and ``state``
    donated, the cost depends on the number of rows that are written and not on the size of the
    table.

    Args:
        opt: The optimizer, with all its chains and wrappers.
        params: The parameters, or an Equinox model.
        state: The state of ``opt``.
        new: A tree like ``params``, with an entry for each table to change. Other leaves are
            None or left out, and a dictionary may replace any node. An entry is one of these:

            - The `Claims` of a batch, if ``opt`` is wrapped in `with_owners`. Each row that was not
              trained for the id that claims it gets a vector from the table's initializer.
            - A `SelectedRows`. Each value overwrites its row, and a row number that is out of range
              is ignored. If a row repeats, its first value is used. Under `with_owners`, the rows
              then belong to no id.

    Returns:
        The parameters and the state, sharded as they were.

    Raises:
        TypeError: If an entry of ``new`` is neither `Claims` nor a `SelectedRows`.
        ValueError: If ``new`` or ``state`` does not match ``params``, or if the state of ``opt``
            cannot be divided into rows. For claims, if the table has fewer rows than the
            vocabulary's ``height``, or `with_owners` has no initializer for the table.

    Example:
        >>> opt, table = jaxops.optim.sgd(1.0, momentum=0.5), jnp.zeros(3)
        >>> _, state = opt.update(jnp.ones(3), opt.init(table))
        >>> new = jaxops.SelectedRows([2, -1], 3, [5.0, 5.0])
        >>> table, state = jaxops.optim.reset_rows(opt, table, state, new)
        >>> print(table, state[0].trace)
        [0. 0. 5.] [1. 1. 0.]
    """
    leaves = dict(jax.tree.leaves_with_path(params))
    entries = entries_by_path("reset_rows", "new", new, params)
    claims = {path: x for path, x in entries.items() if isinstance(x, Claims)}
    changes = {
        path: _check_change(path, x, leaves[path])
        for path, x in entries.items()
        if path not in claims
    }
    state = with_last_seen(params, state)
    if claims:
        params, state = reset_claimed_rows(opt, params, state, claims)
    if changes:
        params, state = write_new_rows("reset_rows", opt, params, state, changes)
    return params, state


def _check_change(path: KeyPath, change: object, table: jax.Array) -> Parts:
    name = keystr(path)
    if not is_sparse(change):
        raise TypeError(
            f"reset_rows: new{name} must be a SelectedRows(rows, height, values) or None, or the "
            f"claims from Vocabulary.claim, got {type(change).__name__}"
        )
    if change.shape != jnp.shape(table) or change.rows.ndim != 1:
        raise ValueError(
            f"reset_rows: new{name} must have the shape of params{name}, {jnp.shape(table)}, and "
            f"no batch axes; got {change.shape}"
        )
    return first_of_each_row(changeable_parts("reset_rows", change))
