"""The two passes over all the rows of a parameter, which most steps skip.

A parameter with dense gradients never lags, and all its marks are `CURRENT`. A step reads one mark
to check this, and otherwise does only what optax does. `make_current` sets those marks when the
gradients become dense. `revise` replaces them when the gradients become sparse, and also corrects
the marks after a step that departed from the forecast.
"""

import functools
import weakref
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base import stacks
from jaxops._base.row_program import Arrays
from jaxops._jax import sharding
from jaxops._jax.pytrees import KeyPath, PyTree
from jaxops.optim._catch_up import by_parameter
from jaxops.optim._catch_up.missed_steps import Revision, Rows, resumed, revised
from jaxops.optim._lagging import CURRENT, JUST_STEPPED, CatchUpState, Mark
from jaxops.optim._row_functions import Arguments, RowFunction, on_all_rows
from jaxops.primitives.embedding import read_rows

# The traced `Mark.step` vectors that `make_current` has returned, keyed by `id`. This is only an
# optimization: it saves an update that follows `catch_up` from compiling the same pass again.
_KNOWN_CURRENT: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def may_lag(rows: Rows) -> bool:
    """False if the parameter is a scalar or empty, or has just been made current."""
    step = rows.mark.step
    has_rows = step.ndim > 0 and all(x.size for x in jax.tree.leaves(rows))
    return has_rows and _KNOWN_CURRENT.get(id(step)) is not step


def make_current(state: CatchUpState, tables: Mapping[KeyPath, Rows]) -> dict[KeyPath, Rows]:
    """Catch up every row of these parameters, and mark them as `CURRENT`."""
    clocks = by_parameter.clocks_by_path(state, list(tables))
    arguments = {
        path: Arguments(x, (clocks[path], jnp.int32(CURRENT))) for path, x in tables.items()
    }
    counts = by_parameter.rounding_counts(state)
    found = _in_one_pass(resumed, arguments, lambda step: step != CURRENT, counts)
    steps = (x.mark.step for x in found.values())
    _KNOWN_CURRENT.update({id(x): x for x in steps if isinstance(x, jax.core.Tracer)})
    return found


def revise(
    before: CatchUpState,
    latest: Mark,
    revision: Revision,
    is_needed: jax.Array,
    marks: Mapping[KeyPath, Mark],
) -> dict[KeyPath, Mark]:
    """Revise the marks of tables that took a sparse step, if it differed from the forecast.

    That happens at the first step, when a hyperparameter is changed from outside, and for the large
    learning rates and weight decays that `forecasts` leaves out.
    """
    scalars = by_parameter.of_each((before.latest, latest, revision), before, list(marks))
    arguments = {
        path: Arguments(x, (*scalars[path], before.constants)) for path, x in marks.items()
    }
    is_needed |= latest.step - before.latest.step != 1

    def needs_pass(step: jax.Array) -> jax.Array:
        return is_needed | (step == CURRENT) | (step == JUST_STEPPED)

    return _in_one_pass(revised, arguments, needs_pass, ())


def _in_one_pass(
    fun: RowFunction,
    tables: Mapping[KeyPath, Arguments],
    needs_pass: Callable[[jax.Array], jax.Array],
    counts: Arrays,
) -> dict[KeyPath, PyTree]:
    """Apply ``fun`` to all rows, if ``needs_pass`` holds for some table's first `Mark.step`."""
    # Inside `shard_map`, group the tables by their varying mesh axes, so that a replicated
    # parameter does not become varying because of a sharded table.
    groups: dict[frozenset[str], list[KeyPath]] = {}
    for path, arguments in tables.items():
        groups.setdefault(sharding.varying(arguments.with_rows, arguments.scalars), []).append(path)
    found: dict[KeyPath, PyTree] = {}
    for paths in groups.values():
        steps = [_mark(tables[path].with_rows).step for path in paths]
        is_needed = functools.reduce(lax.bitwise_or, (needs_pass(_first(x)) for x in steps))
        own = [tables[path]._replace(levels=_levels(x)) for path, x in zip(paths, steps)]
        found.update(zip(paths, on_all_rows(fun, own, is_needed, counts)))
    return found


def _mark(x: Rows | Mark) -> Mark:
    return x.mark if isinstance(x, Rows) else x


def _levels(step: jax.Array) -> int | None:
    return len(step) if step.ndim == 2 and stacks.can_flatten(step) else None


def _first(x: jax.Array) -> jax.Array:
    if any(sharding.spec(x)):
        x = sharding.reshard(read_rows(x, jnp.zeros(1, jnp.int32)), ())
    return lax.reshape(lax.slice(x, (0,) * x.ndim, (1,) * x.ndim), ())
