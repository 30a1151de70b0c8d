"""Running row programs on whole arrays, in a loop that runs at most once."""

from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.row_program import Arrays, RowProgram, WholeOperands
from jaxops._base.stacks import unflattened
from jaxops._base.target import Target


def update_all_rows(
    is_needed: jax.Array,
    tables: Sequence[WholeOperands],
    *,
    programs: Sequence[RowProgram],
    target: Target,
    run: Callable[[RowProgram, WholeOperands], Arrays] = RowProgram.on_whole_arrays,
) -> list[Arrays]:
    """This is a ``while_loop``, because XLA may copy the operands of a ``cond``."""

    def as_stored(states: Iterable[Arrays]) -> list[Arrays]:
        return [
            tuple(unflattened(x, program.levels) for x in state)
            for state, program in zip(states, programs)
        ]

    def as_given(states: list[Arrays]) -> list[Arrays]:
        return jax.tree.map(
            lambda x, given: x.reshape(given.shape), states, [x.state for x in tables]
        )

    def body(carry: tuple[jax.Array, list[Arrays]]) -> tuple[jax.Array, list[Arrays]]:
        operands = (table._replace(state=state) for table, state in zip(tables, as_given(carry[1])))
        return jnp.zeros_like(is_needed), as_stored(map(run, programs, operands))

    start = is_needed, as_stored(x.state for x in tables)
    return as_given(lax.while_loop(lambda carry: carry[0], body, start)[1])
