"""Getting vector code for narrow rows from XLA:CPU.

LLVM unrolls a loop over up to about 80 columns into scalar moves. These fill the store queue, so
a gather waits for each row before it asks memory for the next, and takes four times as long. A
loop over pairs of columns is vectorised instead. This suits a plain gather; one fused with
arithmetic, as in a pooled lookup, gets slower.
"""

from collections.abc import Callable

import jax

from jaxops.lowering.rows import fence, take
from jaxops.lowering.target import Target

_WIDTHS = range(8, 81, 2)
# Below this, the fence costs more than the vector code saves.
_MIN_ELEMENTS = 2**12


def pay(count: int, row: tuple[int, ...]) -> bool:
    """Whether ``count`` rows of this shape are moved faster as pairs."""
    if len(row) != 1 or not all(isinstance(n, int) for n in (count, *row)):
        return False
    return row[0] in _WIDTHS and count * row[0] >= _MIN_ELEMENTS


def take_rows(table: jax.Array, rows: jax.Array, target: Target) -> jax.Array:
    """`take`, as pairs where that pays."""
    return compute(lambda x: take(x, rows), table, rows.size, target)


def compute(
    fun: Callable[[jax.Array], jax.Array], table: jax.Array, count: int, target: Target
) -> jax.Array:
    """``fun(table)``, which makes ``count`` rows and treats every column alike."""
    if not (target.tuned_cpu and pay(count, table.shape[1:])):
        return fun(table)
    height, width = table.shape
    # Without the first fence, XLA fuses the last reshape in and loops over whole rows again.
    # Without the second, it merges that reshape with a following scatter's own, into a copy.
    (rows,) = fence([fun(table.reshape(height, width // 2, 2))], target)
    return fence([rows.reshape(*rows.shape[:-2], width)], target)[0]
