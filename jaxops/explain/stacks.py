"""Finding the lookups whose ids choose along some other axis of an array than its first."""

from collections.abc import Iterable, Iterator

from jaxops._base.stacks import has_stack_shape
from jaxops._jax import kinds, primitives
from jaxops.explain.accesses import Touch
from jaxops.explain.dataflow import Operation, StepValue, Use, is_filled, reachable, uses_of
from jaxops.primitives.embedding import embedding_p
from jaxops.primitives.embedding_bag import embedding_bag_p

# Each result is a part of the first operand.
_CUTS = kinds.named("slice dynamic_slice scan split unstack")


def stacked_lookups(stack: StepValue, versions: Iterable[StepValue]) -> list[Use]:
    """Such as ``stack[level, ids]``, ``stack[level][ids]``, and a lookup that is mapped over it."""
    if len(stack.shape) < 2:
        return []
    reads = (x for x in uses_of(reachable(versions, _parts)) if x.access.touch is Touch.READ)
    return [x for x in reads if x.access.elements is not None and _is_stacked(x, stack)]


def _parts(value: StepValue) -> Iterator[StepValue]:
    for use in value.uses:
        if use.successor is not None:
            yield use.successor
        elif use.position == 0 and (_is_cut(use) or _keeps_values(use.operation)):
            yield from use.operation.results


def _is_cut(use: Use) -> bool:
    return use.operation.primitive in _CUTS and use.access.rows is None


def _keeps_values(operation: Operation) -> bool:
    """A cast, or the addition of the zeros in which `jaxops.grad` differentiates."""
    if operation.primitive is primitives.add_p:
        return is_filled(operation.operands[1])
    return operation.primitive is primitives.convert_element_type_p


def _is_stacked(lookup: Use, stack: StepValue) -> bool:
    eqn, shape = lookup.operation.calls[-1], lookup.operand.shape
    if len(shape) < len(stack.shape) and shape[0] != stack.shape[0]:
        # The first axis is gone, unless it has been cut short and a unit axis dropped.
        return shape[0] >= stack.shape[1] > 1
    if eqn.primitive in (embedding_p.primitive, embedding_bag_p.primitive):
        return any(is_mapped[1] for is_mapped in eqn.params["call"].levels)
    if eqn.primitive is not primitives.gather_p:
        return False
    return (
        has_stack_shape(stack.shape)
        and len(shape) + 1 - len(stack.shape) in eqn.params["dimension_numbers"].start_index_map
    )
