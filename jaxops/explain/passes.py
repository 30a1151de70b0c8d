"""Checks for operations that touch every row of a table, or of its gradient."""

from collections.abc import Iterator

from jaxops._jax import kinds, primitives, scopes
from jaxops.explain.accesses import Touch
from jaxops.explain.dataflow import (
    Operation,
    StepValue,
    Use,
    is_filled,
    reachable,
    uses_of,
    versions_of,
)
from jaxops.explain.evidence import Evidence
from jaxops.explain.report import Finding
from jaxops.explain.tables import (
    PRODUCTS,
    Table,
    descendants,
    projected_rows,
    same_rows,
)

# For each kind of pass, what it does to the array and the remedy.
_PASSES = {
    "norm": (
        "A norm, a sum or a check reads every row.",
        "Compute it on the rows that were looked up, or on the gradient with "
        "jaxops.optim.global_norm, or now and then outside the step.",
    ),
    "average": (
        "A running average blends every row.",
        "End the optimizer's chain with jaxops.optim.param_ema, and read the average with "
        "jaxops.optim.averaged.",
    ),
    "full catch-up": (
        "jaxops.optim.catch_up is not told which rows will be read, so it works on all.",
        "Give it the rows from jaxops.rows_read. That finds them unless the loss reads the whole "
        "table, or computes the ids from a table's values.",
    ),
    "where": (
        "A where chooses between two versions of every row.",
        "Choose on the updates with jaxops.tree.map. To skip a step whose gradient is not finite, "
        "wrap the optimizer in optax.apply_if_finite.",
    ),
    "rewritten": (
        "Every row is computed anew.",
        "Change only the touched rows, in the optimizer: jaxops.optim.adamw decays them, and "
        "jaxops.optim.lazy runs any row-local transformation on them.",
    ),
    "before lookup": (
        "Every row is worked on, and then a few are looked up.",
        "Look the rows up first, and work on those.",
    ),
    "product": (
        "A matrix product reads every row, as an output layer with tied weights does.",
        "Score a sample of rows that you look up, as in a sampled softmax.",
    ),
    "passed over": ("An operation reads every row.", "Give it only the rows that you look up."),
}
_USE_SPARSE_GRAD = (
    "Differentiate with jaxops.value_and_grad (for a model object, jaxops.nnx.value_and_grad or "
    "jaxops.eqx.filter_value_and_grad), and take the optimizer from jaxops.optim."
)


def dense_gradient(evidence: Evidence, table: Table) -> Iterator[Finding]:
    """A gradient with all the table's rows, which then makes the optimizer pass over its state."""
    makers = _dense_gradient_makers(evidence, table)
    if not makers:
        return
    of_loss = [x for x in uses_of(_stored_versions(evidence, table)) if x.operation.is_in_loss]
    dense_uses = [x for x in of_loss if x.access.touch is Touch.WHOLE]
    touches = (x for x in (*dense_uses, *of_loss) if x.access.touch is not Touch.NOTHING)
    first = next((x.operation for x in touches), makers[0])
    source = first.source
    if not any(x.is_under("transpose") for x in makers):
        source = makers[0].source
        reason = "Its sparse gradient is made dense."
        remedy = "Drop to_dense() or jaxops.optim.densify(), and use an optimizer of jaxops.optim."
    elif not first.is_within(scopes.GRAD):
        lookup = next((x.operation for x in of_loss if x.access.touch is Touch.READ), first)
        source, remedy = lookup.source, _USE_SPARSE_GRAD
        reason = "JAX's own derivative of this lookup has a row for every row of the table."
    elif blocker := next((x for x in dense_uses if not _ends_in_lookups(x)), None):
        source = blocker.operation.source
        reason = f"The loss uses the whole table, in {blocker.operation.primitive.name}."
        remedy = (
            "Use only the rows that are looked up: penalise those or decay them with "
            "jaxops.optim.adamw, and score a sample of rows in place of all."
        )
    else:
        reason = "The loss does more than look up whole rows of the table, or sparse is False."
        remedy = "Pass sparse=True with the loss. It makes this sparse, or says why it cannot."
    yield Finding("dense gradient", reason, source, remedy)


def passed_over(evidence: Evidence, table: Table) -> Iterator[Finding]:
    """The first pass of each kind over the table, but for those that a dense gradient explains."""
    is_dense = bool(_dense_gradient_makers(evidence, table))
    first: dict[str, Operation] = {}
    for use in uses_of(table.versions):
        if use.access.touch is not Touch.WHOLE:
            continue
        kind = _kind(evidence, use)
        if is_dense and (use.operation.is_under("jvp") or kind not in ("norm", "product")):
            continue
        if kind != "before lookup" or _is_stored(evidence, use):
            first.setdefault(kind, use.operation)
    for kind, operation in first.items():
        reason, remedy = _PASSES[kind]
        yield Finding(kind, reason, operation.source, remedy)


def _dense_gradient_makers(evidence: Evidence, table: Table) -> list[Operation]:
    """What makes a dense gradient that reaches this array, or the table that it is state for."""
    stored = _stored_versions(evidence, table)

    def makes_gradient(operation: Operation) -> bool:
        made = [x for x in operation.results if x in table.family and x not in stored]
        if not made or any(x.touch is Touch.NOTHING for x in operation.accesses[:1]):
            return False
        fills_zeros = any(x.touch is Touch.WRITE and x.rows for x in operation.accesses)
        return operation.is_under("transpose") or (fills_zeros and is_filled(operation.operands[0]))

    makers = list(filter(makes_gradient, evidence.flow.operations))
    reached = descendants(x for maker in makers for x in maker.results)
    return [] if reached.isdisjoint(descendants([table.value])) and table.output is None else makers


def _stored_versions(evidence: Evidence, table: Table) -> set[StepValue]:
    """The versions of all the arguments in the table's family."""
    return {y for x in evidence.flow.inputs if x in table.family for y in versions_of(x)}


def _kind(evidence: Evidence, use: Use) -> str:
    """What a pass is for, going by where its results end up."""
    if use.operation.is_within(scopes.CATCH_UP):
        return "full catch-up"
    results = descendants(same_rows(use))
    later = [use, *uses_of(results)]
    operations = {x.operation.primitive for x in later if x.access.touch is Touch.WHOLE}
    if not results.isdisjoint(evidence.flow.outputs):
        if use.operation.primitive is primitives.select_n_p:
            return "where"
        return "average" if _blends(evidence, use, results) else "rewritten"
    if _ends_in_lookups(use):
        return "before lookup"
    if not operations.isdisjoint(PRODUCTS):
        return "product"
    return "passed over" if operations.isdisjoint(kinds.REDUCTIONS) else "norm"


def _ends_in_lookups(use: Use) -> bool:
    """Whether some rows of its results are looked up, and only a backward pass needs the others."""

    def rows(x: Use) -> list[StepValue]:
        return same_rows(x) or projected_rows(x)

    def forward_uses(x: Use) -> Iterator[Use]:
        return (y for y in uses_of(rows(x)) if not y.operation.is_under("transpose"))

    ends = [x for x in reachable([use], forward_uses) if not rows(x)]
    return bool(ends) and all(x.access.touch is Touch.READ for x in ends)


def _blends(evidence: Evidence, use: Use, results: set[StepValue]) -> bool:
    """Whether another argument of the same shape flows into the results."""
    others = (x for x in evidence.tables.values() if use.operand not in x.versions)
    shape = use.operand.shape
    return any(
        x.value.shape == shape and not results.isdisjoint(descendants([x.value])) for x in others
    )


def _is_stored(evidence: Evidence, use: Use) -> bool:
    """Whether XLA stores some work on every row. It may fuse it into the lookup instead."""
    results = descendants(same_rows(use))
    heights = {x.shape[0] for x in results if x.shape}
    is_split = any(x.sharding and len(x.sharding.device_set) > 1 for x in evidence.step.arguments)
    return is_split or any(x.shape[:1] and x.shape[0] in heights for x in evidence.whole_writes)
