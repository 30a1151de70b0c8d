"""A small lookup, bag and update against NumPy, which a GPU must pass before it gets kernels."""

import functools

import jax
import numpy as np
from jax import lax

from jaxops._base.row_program import RowOperands, RowProgram, Source, Step
from jaxops._base.summation import Summation, Sums
from jaxops.kernels_gpu.embedding import embedding
from jaxops.kernels_gpu.embedding_bag import embedding_bag
from jaxops.kernels_gpu.find_runs import find_runs
from jaxops.kernels_gpu.runtime.program import Route
from jaxops.kernels_gpu.update_rows import update_rows

# No size fills a tile, and there are enough ids for a run to span several programs.
_HEIGHT, _WIDTH, _BAGS, _LENGTH = 50, 24, 30, 5

# Adds each row's summed gradient to the table, which is the only state.
_ADD_GRADIENT = RowProgram(
    steps=(Step(lax.add_p, (Source("state"), Source("grad"))),),
    constants=(),
    update=None,
    fresh=(Source("step"),),
    update_dtype=np.dtype("float32"),
    elementwise=True,
    rounds=False,
)


def check(route: Route) -> None:
    """Run the kernels on the default device, in one program.

    Raises:
        RuntimeError: If a result differs from NumPy's.
    """
    table, ids = arguments()
    found = jax.device_get(jax.jit(functools.partial(run_kernels, route))(table, ids))
    for name, expected in _expected(table, ids).items():
        if not np.array_equal(found[name], expected):
            raise RuntimeError(f"the kernels gave a wrong result for a small {name}")


def arguments() -> tuple[np.ndarray, np.ndarray]:
    """A table of whole numbers, whose sums are exact, and ids with padding and a frequent row."""
    table = np.arange(_HEIGHT * _WIDTH, dtype=np.float32).reshape(_HEIGHT, _WIDTH)
    slots = np.arange(_BAGS * _LENGTH, dtype=np.int32)
    return table, np.where(slots % 2, 7 * slots % (_HEIGHT - 3) - 1, 3).astype(np.int32)


def run_kernels(route: Route, table: jax.Array, ids: jax.Array) -> dict[str, jax.Array]:
    """The update reads what the launches before it wrote, as in a training step."""
    rows = embedding(ids, table, None, padding_idx=-1, nan_past_end=True, route=route)
    bags = ids.reshape(_BAGS, _LENGTH)
    pooled = embedding_bag(bags, table, None, None, None, mode="sum", padding_idx=-1, route=route)
    distinct, order, run = find_runs(ids, height=_HEIGHT, slots=_HEIGHT, route=route)
    operands = RowOperands(Sums(distinct, rows, Summation(order, run)), state=(table,))
    (updated,) = update_rows(operands, height=_HEIGHT, program=_ADD_GRADIENT, route=route)
    return {"lookup": rows, "bag": pooled, "update": updated}


def _expected(table: np.ndarray, ids: np.ndarray) -> dict[str, np.ndarray]:
    rows, updated = np.where(ids[:, None] < 0, 0, table[ids]), table.copy()
    np.add.at(updated, ids, rows)
    return {"lookup": rows, "bag": rows.reshape(_BAGS, _LENGTH, _WIDTH).sum(1), "update": updated}
