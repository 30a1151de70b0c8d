"""Whether the ids of a table whose rows are split over devices go only to their owners."""

from collections.abc import Iterator

import jax

from jaxops._jax import sharding
from jaxops._jax.jaxprs import array_type
from jaxops.explain.accesses import Touch
from jaxops.explain.capture import Argument
from jaxops.explain.dataflow import Operation, Use, uses_of
from jaxops.explain.evidence import Evidence
from jaxops.explain.report import Finding
from jaxops.explain.tables import Table
from jaxops.primitives.add_rows import add_rows_p
from jaxops.primitives.embedding import embedding_p, goes_to_owners
from jaxops.primitives.update_owners import update_owners_p

_KIND = "global batch"


def global_batch(evidence: Evidence, table: Table) -> Iterator[Finding]:
    """A lookup or a write for which every device gets the ids of all the others."""
    arguments = evidence.step.arguments
    own = arguments[table.number]
    batch = (x for x in arguments if x.number not in evidence.tables and not x.donated)
    if not _splits_rows(own) or not any(map(_splits_rows, batch)):
        return
    axis = sharding.spec(own.aval)[0]

    def is_for_the_batch(use: Use) -> bool:
        """On an explicit mesh, a read of ids that every device has anyway exchanges none."""
        operands = map(array_type, use.operation.calls[-1].invars)
        ids_are_split = any(x.dtype.kind in "iu" and any(sharding.spec(x)) for x in operands)
        is_read = use.operation.is_in_loss and (axis is None or ids_are_split)
        return bool(use.access.rows) and (is_read or use.access.touch is Touch.WRITE)

    by_ids = (use.operation for use in uses_of(table.versions) if is_for_the_batch(use))
    culprit = next(filter(_sees_all_ids, by_ids), None)
    if culprit is not None and axis is None:
        yield Finding(
            _KIND,
            "Its mesh is automatic, so XLA gives every device the rows of the whole batch.",
            culprit.source,
            "Use an explicit mesh, which jax.make_mesh gives by default, and wrap the loss in "
            "jaxops.sharded_lookups.",
        )
    elif culprit is not None:
        yield Finding(
            _KIND,
            f"Its rows are split over {axis!r} and these ids are not, or they are pooled in a way "
            "that needs them all. So every device gets the rows of the whole batch.",
            culprit.source,
            f"Split the batch over {axis!r}. Give ragged bags as many bags as a multiple of the "
            'devices, and for mode="max" pad them to one length with -1.',
        )


def _splits_rows(argument: Argument) -> bool:
    placement, shape = argument.sharding, argument.aval.shape
    if any(sharding.spec(argument.aval)[:1]):
        return True
    is_named = isinstance(placement, jax.NamedSharding) and bool(shape)
    return is_named and placement is not None and placement.shard_shape(shape)[0] < shape[0]


def _sees_all_ids(operation: Operation) -> bool:
    eqn = operation.calls[-1]
    if eqn.primitive is embedding_p.primitive:
        ids, table = map(array_type, eqn.invars[:2])
    elif eqn.primitive is add_rows_p.primitive:
        table, ids = map(array_type, eqn.invars[:2])
    else:
        return eqn.primitive is not update_owners_p.primitive
    return not goes_to_owners(ids, table)
