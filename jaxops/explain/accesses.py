"""How much of each operand an equation touches."""

import enum
import math
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jaxops._jax import kinds, primitives
from jaxops._jax.jaxprs import array_type
from jaxops.primitives.add_rows import add_rows_p
from jaxops.primitives.embedding import embedding_p
from jaxops.primitives.embedding_bag import embedding_bag_p
from jaxops.primitives.fence import fence_p
from jaxops.primitives.get_slice import get_slice_p
from jaxops.primitives.read_view import read_view_p
from jaxops.primitives.rounding_seed import rounding_seed_p
from jaxops.primitives.set_value import set_value_p
from jaxops.primitives.share_data import share_data_p
from jaxops.primitives.update_all_rows import update_all_rows_p
from jaxops.primitives.update_owners import update_owners_p
from jaxops.primitives.update_rows import update_rows_p
from jaxops.primitives.write_view import write_view_p

# Each result is the buffer of the operand in the same position.
HANDED_ON = (kinds.COPIES | kinds.PLACEMENTS) | {
    fence_p,
    primitives.optimization_barrier_p,
    primitives.device_put_p,
    primitives.reshape_p,
    primitives.squeeze_p,
    primitives.stop_gradient_p,
    share_data_p,
}
_WINDOW_READS = frozenset(
    {primitives.slice_p, primitives.dynamic_slice_p, get_slice_p.primitive, read_view_p.primitive}
)
_WINDOW_WRITES = frozenset(
    {primitives.dynamic_update_slice_p, set_value_p.primitive, write_view_p.primitive}
)
# An array with fewer rows, of which one is taken at a time, is more likely a stack of layers.
_LEAST_ROWS_INDEXED_SINGLY = 1000


class Touch(enum.Enum):
    NOTHING = enum.auto()  # The buffer is handed on.
    READ = enum.auto()  # A part is read.
    WRITE = enum.auto()  # A part is changed, in place if XLA can arrange it.
    WHOLE = enum.auto()


class Access(NamedTuple):
    """What an equation does with one operand.

    Attributes:
        touch: How much of it the equation touches.
        result: The position of the result that takes over its buffer, if one does.
        rows: If ids choose the part, their number over the operand's height.
        elements: If ids choose the part, its size over the operand's.
    """

    touch: Touch
    result: int | None = None
    rows: float | None = None
    elements: float | None = None


def accesses(eqn: JaxprEqn) -> list[Access]:
    """An access for each operand of an equation that calls no jaxpr."""
    if eqn.primitive in HANDED_ON or _adds_unit_axes(eqn):
        return [Access(Touch.NOTHING, i) for i in range(len(eqn.invars))]
    partial = _partial_accesses(eqn)
    return [partial.get(i, Access(Touch.WHOLE)) for i in range(len(eqn.invars))]


def _adds_unit_axes(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not primitives.broadcast_in_dim_p:
        return False
    return array_type(eqn.invars[0]).size == array_type(eqn.outvars[0]).size


def _partial_accesses(eqn: JaxprEqn) -> dict[int, Access]:
    primitive = eqn.primitive
    if primitive in (embedding_p.primitive, embedding_bag_p.primitive):
        return {1: _by_ids(eqn, Touch.READ, table=1, ids=0)}
    if primitive is add_rows_p.primitive:
        return {0: _by_ids(eqn, Touch.WRITE, table=0, ids=1, result=0)}
    if primitive in (update_rows_p.primitive, update_owners_p.primitive):
        (positions,) = eqn.params["call"].operands.unflatten(range(len(eqn.invars)))
        written = enumerate(positions.state, start=len(eqn.outvars) - len(positions.state))
        found = {i: _by_ids(eqn, Touch.WRITE, table=i, ids=0, result=n) for n, i in written}
        return found | {i: _by_ids(eqn, Touch.READ, table=i, ids=0) for i in positions.read}
    if primitive is update_all_rows_p.primitive:
        _, tables = eqn.params["call"].operands.unflatten(range(len(eqn.invars)))
        states = (i for table in tables for i in table.state)
        return {i: Access(Touch.WHOLE, n) for n, i in enumerate(states)}
    if primitive is rounding_seed_p.primitive:
        return dict.fromkeys(range(len(eqn.invars)), Access(Touch.READ))
    if primitive is primitives.gather_p:
        axes = eqn.params["dimension_numbers"].start_index_map
        return {0: _by_indices(eqn, Touch.READ, axes, array_type(eqn.outvars[0]).size)}
    if primitive in kinds.SCATTERS:
        axes = eqn.params["dimension_numbers"].scatter_dims_to_operand_dims
        return {0: _by_indices(eqn, Touch.WRITE, axes, array_type(eqn.invars[2]).size, result=0)}
    if primitive in _WINDOW_WRITES:
        return {0: Access(Touch.WRITE, 0)}
    if primitive in _WINDOW_READS:
        return {0: _window_read(eqn)}
    return {}


def _by_ids(
    eqn: JaxprEqn, touch: Touch, *, table: int, ids: int, result: int | None = None
) -> Access:
    """One of our operators, whose table has a leading axis for each ``vmap`` that maps it."""
    mapped_axes = sum(level[table] for level in eqn.params["call"].levels)
    height = math.prod(array_type(eqn.invars[table]).shape[: mapped_axes + 1])
    share = array_type(eqn.invars[ids]).size / max(height, 1)
    return Access(touch, result, share, share)


def _by_indices(
    eqn: JaxprEqn, touch: Touch, axes: tuple[int, ...], size: int, result: int | None = None
) -> Access:
    """A gather or a scatter of ``size`` elements, whose indices run over ``axes``."""
    operand, indices = map(array_type, eqn.invars[:2])
    if not operand.size or not indices.size:
        return Access(touch, result)
    count = math.prod(indices.shape[:-1])
    elements = size / operand.size
    if 0 not in axes:
        return Access(touch, result, None, elements)
    return Access(touch, result, max(count / operand.shape[0], elements), elements)


def _window_read(eqn: JaxprEqn) -> Access:
    operand, window = array_type(eqn.invars[0]), array_type(eqn.outvars[0])
    if window.shape[:1] == operand.shape[:1] or 2 * window.size > operand.size:
        return Access(Touch.WHOLE)
    is_one_row = eqn.primitive is primitives.dynamic_slice_p and window.shape[0] == 1
    if is_one_row and operand.ndim > 1 and operand.shape[0] >= _LEAST_ROWS_INDEXED_SINGLY:
        return Access(Touch.READ, None, 1 / operand.shape[0], window.size / operand.size)
    return Access(Touch.READ)
