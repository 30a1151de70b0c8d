"""Lookups in a stack of tables, whose gradient a `SelectedRows` cannot hold."""

import math

from jax.extend.core import JaxprEqn

from jaxops._jax import primitives
from jaxops._jax.jaxprs import array_type

REMEDY = (
    "Store the stack as one table: reshape it to (tables * rows, width) once, outside the loss, "
    "and look up table_number * rows + ids."
)
# With fewer entries on the other axes that ids index, they choose columns of a row.
_LEAST_ROWS_IN_A_TABLE = 256


def is_stacked_lookup(eqn: JaxprEqn) -> bool:
    """Whether this is ``stack[level, ids]``, for which a row for each id is the stack or more."""
    if eqn.primitive is not primitives.gather_p:
        return False
    shape = array_type(eqn.invars[0]).shape
    numbers = eqn.params["dimension_numbers"]
    inner = math.prod(shape[axis] for axis in numbers.collapsed_slice_dims if axis != 0)
    count = math.prod(array_type(eqn.invars[1]).shape[:-1])
    if not isinstance(inner, int) or inner < _LEAST_ROWS_IN_A_TABLE:
        return False
    if 0 not in numbers.start_index_map:
        return True
    return isinstance(shape[0], int) and (not isinstance(count, int) or count >= shape[0])
