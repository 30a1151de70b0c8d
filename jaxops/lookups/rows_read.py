"""Finding the rows that a function will look up, without running the rest of it.

A survey in which every read counts gives a gradient with a slot for each row that is read. Its
cotangents are zeros, and all but the computation of its rows is then cut away.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxops._base.stacks import StackRows
from jaxops._frontend.argnums import ArgNums, argument_positions
from jaxops._jax import jaxprs
from jaxops._jax.pytrees import PyTree, TreeDef
from jaxops.lookups import driver, rewrite, slots
from jaxops.lookups.hoisting.hoist import hoist_lookups
from jaxops.lookups.stacks.flatten import flatten_stacks
from jaxops.lookups.survey import survey

Arguments = ParamSpec("Arguments")


def rows_read(
    fun: Callable[Arguments, object], argnums: ArgNums = 0
) -> Callable[Arguments, PyTree]:
    """The rows of each table that ``fun`` would look up, for `optim.catch_up`.

    Every lookup counts, even one that has no gradient, or that `grad` follows only with
    ``sparse=True``. Only what the ids depend on is computed.

    Args:
        fun: Any function that ``jax.jit`` could trace, such as a loss. Ids that it draws at random
            must come from a key among its arguments.
        argnums: The position of the argument that holds the tables, or a sequence of them.

    Returns:
        A function with the arguments of ``fun``. It returns a tree like that argument (a tuple of
        them for a sequence). For a table it has an int32 vector, in which rows may repeat and one
        that is out of range names no row. Any other leaf has None, which stands for every row. So
        has a table that is also read whole, or whose ids depend on a table's values or on a side
        effect. For a stack of tables, the vector is the ``numbers`` of a named tuple.

    Raises:
        TypeError: From the returned function, if ``argnums`` names an argument that did not come by
            position.

    Example:
        >>> def loss(params, ids):
        ...     return (params["table"][ids] @ params["weights"]).sum()
        >>> params = {"table": jnp.ones((9, 2)), "weights": jnp.ones(2)}
        >>> jaxops.rows_read(loss)(params, jnp.array([7, 2, 7]))
        {'table': Array([7, 2, 7], dtype=int32), 'weights': None}
    """

    def rows(*args: Arguments.args, **kwargs: Arguments.kwargs) -> PyTree:
        numbers = argument_positions("rows_read", argnums, len(args))

        def of_chosen(chosen: list[PyTree]) -> object:
            by_position = dict(zip(numbers, chosen))
            return fun(*(by_position.get(i, x) for i, x in enumerate(args)), **kwargs)

        found = find_rows(of_chosen, [args[n] for n in numbers]).rows
        return tuple(found) if np.iterable(argnums) else found[0]

    return rows


class RowsFound(NamedTuple):
    """What a function reads of its argument.

    Attributes:
        rows: As from `rows_read`.
        covers_gradient: For each leaf, whether those include every row of its gradient. Where
            lookups were hoisted they need not, because `grad` may leave them as they are.
    """

    rows: PyTree
    covers_gradient: list[bool]


def find_rows(fun: Callable[[PyTree], object], params: PyTree) -> RowsFound:
    """`rows_read` for a function of one argument."""
    tree: TreeDef
    leaves, tree = jax.tree.flatten(params)
    arrays = {i: jnp.asarray(x) for i, x in enumerate(leaves) if _has_rows(x)}

    def read(params: PyTree) -> list[jax.Array]:
        # To return a table is to read all of it.
        results = (x for x in jax.tree.leaves(fun(params)) if isinstance(x, jax.Array))
        return [x.sum() if _has_rows(x) else x for x in results]

    places, every = list(arrays), range(len(arrays))
    closed = driver.trace(read, params, arrays).jaxpr
    closed, inputs, levels = flatten_stacks(
        closed, list(arrays.values()), every, every, every_read=True
    )
    needs_hoisting = survey(closed, every, every_read=True)[1].not_plainly_read
    by_table = _rows_of(hoist_lookups(closed, inputs, needs_hoisting), inputs)
    rows = {places[i]: StackRows(x) if i in levels else x for i, x in by_table.items()}
    hoisted = {places[i] for i in by_table if i in needs_hoisting}
    positions = range(len(leaves))
    return RowsFound(
        tree.unflatten(map(rows.get, positions)), [i not in hoisted for i in positions]
    )


def _has_rows(x: object) -> bool:
    if not isinstance(x, jax.Array | np.ndarray):
        return False
    return x.ndim > 0 and jnp.issubdtype(x.dtype, jnp.inexact)


def _rows_of(closed: ClosedJaxpr, arrays: Sequence[jax.Array]) -> dict[int, jax.Array]:
    """The rows that are read of those inputs for which they can be known ahead, by position."""
    _, uses = survey(closed, range(len(arrays)), every_read=True)
    tables = [i for i in range(len(arrays)) if i not in uses.dense]
    plan, _ = survey(closed, tables, every_read=True)

    def all_rows(*arrays: jax.Array) -> list[jax.Array]:
        inputs = [rewrite.DeferredTable(x) if i in tables else x for i, x in enumerate(arrays)]
        zeros = rewrite.perturbations(plan)
        _, records = rewrite.run(plan, inputs, zeros)
        found = slots.slots_by_table(plan, records, zeros, {i: arrays[i] for i in tables})
        # The very ids that the gradient will have, so that XLA sorts them only once.
        return [found[i][0] for i in tables]

    jaxpr, consts = jaxprs.open_jaxpr(jax.make_jaxpr(all_rows)(*arrays))
    may_lag = {*tables, *uses.looked_up}
    wanted = dict(enumerate(tables))
    if not _is_known_ahead(jaxpr, wanted, may_lag):
        wanted = {n: i for n, i in wanted.items() if _is_known_ahead(jaxpr, [n], may_lag)}
    needed, used = _only_for(jaxpr, wanted)
    results = jax.core.eval_jaxpr(needed, consts, *(x for x, own in zip(arrays, used) if own))
    return dict(zip(wanted.values(), results))


def _is_known_ahead(jaxpr: Jaxpr, outputs: Collection[int], may_lag: Collection[int]) -> bool:
    """Whether some outputs need none of the inputs that may lag, and no side effect."""
    needed, used = _only_for(jaxpr, outputs)
    effects, _ = jaxprs.dce_jaxpr(needed, [False] * len(outputs))
    return not effects.eqns and not any(used[i] for i in may_lag)


def _only_for(jaxpr: Jaxpr, outputs: Collection[int]) -> tuple[Jaxpr, list[bool]]:
    """The jaxpr of some outputs, and which inputs it takes. Unlike JAX, this drops effects too."""
    is_wanted = [n in outputs for n in range(len(jaxpr.outvars))]
    live = {x for x, own in zip(jaxpr.outvars, is_wanted) if own and not isinstance(x, Literal)}
    kept = []
    for eqn in reversed(jaxpr.eqns):
        if not live.isdisjoint(eqn.outvars):
            live.update(x for x in eqn.invars if not isinstance(x, Literal))
            kept.append(eqn)
    return jaxprs.dce_jaxpr(jaxpr.replace(eqns=kept[::-1]), is_wanted)
