"""Checks for a table whose optimizer has ``catch_up=True``."""

from collections.abc import Iterator

from jaxops._jax import scopes
from jaxops.explain.accesses import Touch
from jaxops.explain.dataflow import Operation, StepValue, reachable, uses_of
from jaxops.explain.evidence import Evidence
from jaxops.explain.report import Finding
from jaxops.explain.tables import Table, descendants
from jaxops.primitives.add_rows import add_rows_p
from jaxops.primitives.fence import fence_p
from jaxops.primitives.update_all_rows import update_all_rows_p
from jaxops.primitives.update_owners import update_owners_p
from jaxops.primitives.update_rows import update_rows_p


def stale_read(evidence: Evidence, table: Table) -> Iterator[Finding]:
    """A lookup in the loss that no `optim.catch_up` comes before."""
    uses = uses_of(table.versions)
    writes = (x.operation for x in uses if x.access.touch is Touch.WRITE)
    if not any(map(_applies_lagging_updates, writes)):
        return
    catching_up = (x.operation for x in uses if x.operation.is_within(scopes.CATCH_UP))
    current = descendants(x for operation in catching_up for x in operation.results)
    for use in uses:
        if (
            use.access.touch is Touch.READ
            and use.operation.is_in_loss
            and use.operand not in current
        ):
            yield Finding(
                "stale read",
                "Its optimizer has catch_up=True, but the loss reads rows that have not yet taken "
                "the steps that they missed, so the result is not the dense optimizer's.",
                use.operation.source,
                "Build the step with jaxops.make_step (for Flax, jaxops.nnx.make_step or "
                "jaxops.linen.make_step), or begin it with params, state = "
                "jaxops.optim.catch_up(params, state, jaxops.rows_read(loss)(params, batch)).",
            )
            return


def holds_row_marks(table: Table) -> bool:
    """Whether the optimizer revises this array in a pass, which few steps take."""
    return any(
        use.operation.primitive is update_all_rows_p.primitive
        and use.operation.is_within(scopes.LAGGING_UPDATE)
        for use in uses_of(table.versions)
    )


def _applies_lagging_updates(addition: Operation) -> bool:
    """Whether the values that are added to a table come from the optimizer that lets it lag."""
    if addition.primitive is add_rows_p.primitive:
        values = addition.operands[2]
    elif addition.primitive not in (update_rows_p.primitive, update_owners_p.primitive):
        return False
    elif addition.is_within(scopes.LAGGING_UPDATE):
        return True
    else:
        values = addition.operands[1]

    def sources(x: StepValue) -> Iterator[StepValue]:
        makers = (maker for maker in x.makers if maker.primitive is not fence_p)
        return (y for maker in makers for y in maker.operands if y.shape == values.shape)

    makers = {maker for x in reachable([values], sources) for maker in x.makers}
    return any(x.is_within(scopes.LAGGING_UPDATE) for x in makers)
