"""`update_rows` for slots that are spread over a mesh: each row is updated where it is held.

The rows may repeat, and come in any order. The update of a row is in the first of its slots, and
the others have zeros. So the update is spread as the slots are, whatever shards their rows lie in.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.row_program import Arrays, RowOperands, RowProgram
from jaxops._base.summation import Scattered, Summation, Sums, Terms, most_distinct_rows
from jaxops._jax.extending import register_dce_rule
from jaxops._jax.sharding import result_type, spec
from jaxops.primitives import exchange, update_rows
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import Implementation
from jaxops.primitives.core.operator import Operator
from jaxops.primitives.embedding import read_rows
from jaxops.primitives.find_runs import plan_sums
from jaxops.primitives.merge_selected_rows import sum_duplicates


def operator_for(operands: RowOperands) -> Operator:
    return update_rows.update_rows_p if operands.grad.has_distinct_rows else update_owners_p


def run_program(program: RowProgram, operands: RowOperands, height: int) -> Arrays:
    """Bind this or `update_rows`, as the gradient needs. Even one result comes in a tuple."""
    return tuple(jax.tree.leaves(operator_for(operands)(operands, height=height, program=program)))


def _update_owners_abstract_eval(
    operands: RowOperands, *, height: int, program: RowProgram
) -> tuple[ShapedArray, ...]:
    results = update_rows.result_types(operands, height=height, program=program)
    if program.update is None:
        return results
    update, axes = results[0], spec(operands.grad.values)
    return result_type(update, update.shape, update.dtype, axes), *results[1:]


def _on_all_slots(
    operands: RowOperands, *, height: int, program: RowProgram, **_: object
) -> Arrays:
    """The whole of it on one device."""
    rows, values = operands.grad
    slots = most_distinct_rows(rows.size, height)
    distinct, summation = plan_sums(rows, Terms(values), height, slots)
    results = run_program(
        program, operands._replace(grad=Sums(distinct, values, summation)), height
    )
    if program.update is None:
        return results
    return _in_first_slots(results[0], summation), *results[1:]


def _in_first_slots(values: jax.Array, summation: Summation) -> jax.Array:
    return read_rows(values, summation.run_of_first_slots())


def _update_owners_shard_rule(
    local: Callable[..., Arrays],
    mesh: AbstractMesh,
    operands: RowOperands,
    *,
    height: int,
    program: RowProgram,
) -> Arrays | None:
    """Each device sums its own duplicates, and sends each sum to its row's owner."""
    (axis,) = spec(operands.grad.rows)
    widest = max((*operands.state, *operands.read), key=lambda x: x.ndim, default=None)
    row_axis, *columns = spec(operands.grad.values if widest is None else widest)
    if axis is None or row_axis != axis or (any(columns) and not program.elementwise):
        return None

    def body(operands: RowOperands) -> Arrays:
        rows, values = operands.grad
        shard_height, row_shape = height // lax.axis_size(axis), values.shape[1:]
        wide = values.astype(accumulator_dtype(values.dtype))
        distinct, sums, summation = sum_duplicates(rows, wide, height)

        def serve(own: exchange.Round, carry: Arrays) -> Arrays:
            if program.reads_gradient:
                received = own.send(sums)
            else:
                received = jnp.zeros((own.asked.size, *row_shape), sums.dtype)
            state = carry[len(updates) :]
            here = operands._replace(grad=Scattered(own.asked, received), state=state)
            results = _on_all_slots(here, height=shard_height, program=program)
            return (own.reply(results[0], carry[0]), *results[1:]) if updates else results

        updates = [] if program.update is None else [jnp.zeros_like(values, program.update_dtype)]
        carry = (*updates, *operands.state)
        results = exchange.in_rounds(distinct, axis, shard_height, serve, carry)
        return (_in_first_slots(results[0], summation), *results[1:]) if updates else results

    grad = Scattered(P(axis), P(axis, *columns))  # type: ignore[arg-type]
    return update_rows.on_each_shard(body, mesh, operands, height, program, grad, P(axis, *columns))


update_owners_p = define(
    "update_owners",
    abstract_eval=_update_owners_abstract_eval,
    implementations=(Implementation("xla", lambda request: _on_all_slots),),
    reference=_on_all_slots,
    shard=_update_owners_shard_rule,
)
register_dce_rule(update_owners_p.primitive, update_rows.drop_unused_update)
