"""Tracing a function of pytrees, and running it again with its lookups rewritten."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax
from jax.extend.core import ClosedJaxpr

from jaxops._jax.pytrees import KeyPath, PyTree, TreeDef
from jaxops.lookups import rewrite
from jaxops.lookups.survey import survey_reads


@dataclass(frozen=True)
class TracedCall:
    """A call, traced as a function of some leaves of its argument.

    Attributes:
        jaxpr: From those leaves to the leaves of the result that were traced.
        output_paths: The place in the result of each output of the jaxpr.
        treedef: The structure of the result.
        constants: The other leaves of the result, such as strings, by their positions.
    """

    jaxpr: ClosedJaxpr
    output_paths: list[KeyPath]
    treedef: TreeDef
    constants: dict[int, object]

    def result_from(self, outputs: Sequence[object]) -> PyTree:
        """The result of the call, given a value for each output of the jaxpr."""
        remaining, count = iter(outputs), self.treedef.num_leaves
        leaves = [
            self.constants[i] if i in self.constants else next(remaining) for i in range(count)
        ]
        return self.treedef.unflatten(leaves)


def trace(
    fun: Callable[[PyTree], PyTree],
    argument: PyTree,
    traced: Mapping[int, object],
    is_leaf: Callable[[PyTree], bool] | None = None,
) -> TracedCall:
    """Trace ``fun(argument)``.

    Args:
        fun: The function.
        argument: Its argument.
        traced: By position among the leaves of ``argument``, an array or the type of an array for
            each leaf to trace. ``fun`` gets the other leaves as they are.
        is_leaf: As in ``jax.tree.flatten``, for ``argument``.
    """
    leaves, argument_treedef = jax.tree.flatten(argument, is_leaf)
    found = []

    def flat(*tracers: jax.Array) -> list[jax.Array]:
        given = dict(zip(traced, tracers))
        arrays = [given.get(i, x) for i, x in enumerate(leaves)]
        results, treedef = jax.tree.flatten_with_path(
            fun(jax.tree.unflatten(argument_treedef, arrays))
        )
        outputs = [(path, x) for path, x in results if _is_traced_array(x)]
        constants = {i: x for i, (_, x) in enumerate(results) if not _is_traced_array(x)}
        found.append(([path for path, _ in outputs], treedef, constants))
        return [x for _, x in outputs]

    jaxpr = jax.make_jaxpr(flat)(*traced.values())
    return TracedCall(jaxpr, *found[0])


def run_on_stored_tables(
    jaxpr: ClosedJaxpr, inputs: Sequence[rewrite.Operand]
) -> list[rewrite.Operand]:
    """The outputs of a jaxpr, some of whose inputs are tables in their stored forms."""
    tables = [i for i, x in enumerate(inputs) if isinstance(x, rewrite.DeferredTable)]
    plan = survey_reads(jaxpr, tables)
    return rewrite.run(plan, inputs, rewrite.perturbations(plan))[0]


def _is_traced_array(x: object) -> bool:
    return isinstance(x, jax.core.Tracer) and isinstance(x, jax.Array)
