"""The public function."""

from collections.abc import Callable, Collection
from typing import Literal, SupportsIndex

from jaxops._frontend.arguments import as_int
from jaxops._jax.pytrees import PyTree
from jaxops.explain import checks
from jaxops.explain.accesses import Touch
from jaxops.explain.capture import Argument, CapturedStep, capture
from jaxops.explain.dataflow import Dataflow, uses_of, versions_of
from jaxops.explain.decoding import decoded_whole
from jaxops.explain.evidence import Evidence
from jaxops.explain.report import ArrayReport, StepReport
from jaxops.explain.tables import find_tables
from jaxops.explain.temporaries import huge_temporaries

_LARGE_BYTES = 10**6


def explain_step(
    step: Callable[..., object], *, min_bytes: SupportsIndex | None = None
) -> Callable[..., StepReport]:
    """Report whether a jitted step costs the batch or the whole of each table, and what to mend.

    The step is traced and compiled, but never run: no argument is donated or changed.

    Args:
        step: A function under ``jax.jit``, ``nnx.jit`` or ``eqx.filter_jit``, or from `make_step`.
        min_bytes: The size from which an array is reported. By default it is 1 MB, or for tables
            a hundredth of the largest table if that is less, so that a toy model gets a verdict.

    Returns:
        A function with the arguments of ``step``, in which a ``jax.ShapeDtypeStruct`` may stand
        for any array. It returns a report that prints well, whose ``ok`` says that every table and
        its state cost only the batch, and that no row is read before it has caught up. The report
        is a tuple with an entry for each large array, whose fields are ``path``, ``shape``,
        ``dtype``, ``cost`` (``"batch"`` or ``"whole"``), ``is_table``, ``ok`` and ``findings``. A
        finding has a ``kind``, a ``reason``, a ``source`` line and a ``remedy``. Arrays that are
        not tables, such as dense weights, have none, except that temporaries that dwarf all the
        arguments are put down to the largest. A quantized table that is decoded whole has one.

    Raises:
        TypeError: If ``step`` is not callable, or ``min_bytes`` is not an integer. From the
            returned function, if ``step`` is not jitted.

    Example:
        >>> def step(table, ids):
        ...     return table - jaxops.grad(lambda table: table[ids].sum())(table)
        >>> args = jax.ShapeDtypeStruct((1_000_000, 8), "float32"), jnp.arange(4)
        >>> jaxops.explain_step(jax.jit(step))(*args)
        slow: the step costs the whole of 1 array (32 MB)
          args[0]  float32[1000000, 8]  32 MB  whole: not donated [1]
        <BLANKLINE>
        [1] not donated, at ...:1
            The step returns it, and must copy it to leave the caller's array as it was.
            Remedy: Jit the step with donate_argnums=(0,), or build it with jaxops.make_step.
        >>> jaxops.explain_step(jax.jit(step, donate_argnums=0))(*args).ok
        True
    """
    if not callable(step):
        raise TypeError(f"explain_step: step must be callable, got {type(step).__name__}")
    least = None if min_bytes is None else as_int("explain_step", "min_bytes", min_bytes)

    def report(*args: PyTree, **kwargs: PyTree) -> StepReport:
        return _explain(capture(step, args, kwargs), least)

    return report


def _explain(step: CapturedStep, min_bytes: int | None) -> StepReport:
    flow = Dataflow(step.call.params["jaxpr"])
    tables = find_tables(flow)
    large = _large_arguments(step.arguments, tables, min_bytes)
    tables = {x.number: tables[x.number] for x in large if x.number in tables}
    evidence = Evidence(step, flow, tables)
    costs, mistakes = checks.costs(evidence), checks.mistakes(evidence)
    for i, decoding in decoded_whole(flow).items():
        if step.arguments[i].nbytes >= (min_bytes or 0):
            costs[i] = (decoding,)
    if step.arguments and (finding := huge_temporaries(evidence)):
        largest = max(step.arguments, key=lambda x: x.nbytes)
        costs[largest.number] = (*costs.get(largest.number, ()), finding)
    large = [x for x in step.arguments if x.number in costs or x in large]

    def entry(x: Argument) -> ArrayReport:
        own = costs.get(x.number, ()) + mistakes.get(x.number, ())
        is_whole = bool(costs[x.number]) if x.number in costs else _is_used_whole(flow, x)
        cost: Literal["batch", "whole"] = "whole" if is_whole else "batch"
        return ArrayReport(x.path, x.aval.shape, x.aval.dtype, cost, x.number in tables, own)

    return StepReport(map(entry, large))


def _large_arguments(
    arguments: list[Argument], tables: Collection[int], min_bytes: int | None
) -> list[Argument]:
    if min_bytes is not None:
        return [x for x in arguments if x.nbytes >= min_bytes]
    for_tables = min(_LARGE_BYTES, max((arguments[i].nbytes for i in tables), default=0) / 100)
    return [
        x for x in arguments if x.nbytes >= (for_tables if x.number in tables else _LARGE_BYTES)
    ]


def _is_used_whole(flow: Dataflow, argument: Argument) -> bool:
    versions = versions_of(flow.inputs[argument.number])
    if not argument.donated and not versions.isdisjoint(flow.outputs):
        return True
    return any(use.access.touch is Touch.WHOLE or use.access.rows for use in uses_of(versions))
