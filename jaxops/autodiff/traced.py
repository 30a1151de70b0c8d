"""Tracing a loss, and deciding which of its leaves get sparse gradients."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.tree_util import keystr
from jax.typing import ArrayLike

from jaxops._frontend.argnums import ArgNums, argument_positions
from jaxops._jax.pytrees import PyTree, TreeDef
from jaxops.lookups import driver
from jaxops.lookups.hoisting.hoist import hoist_lookups
from jaxops.lookups.sources import source_line
from jaxops.lookups.stacks.flatten import flatten_stacks
from jaxops.lookups.survey import LeafUses, survey

# The ``sparse`` argument of `grad`: True, False, "auto", or a pytree prefix of these values.
Sparsity: TypeAlias = bool | str | PyTree

_NOT_WANTED = "sparse is False"


class LeafReport(NamedTuple):
    """The kind of gradient that one leaf gets.

    Attributes:
        path: The key path of the leaf, such as ``args[0]['table']``.
        sparse: Whether its gradient is a `SelectedRows`.
        reason: An explanation of why the gradient is sparse or dense.
        operation: The primitive that makes the gradient dense, or None.
        source: The file and line that call that primitive, or None.
    """

    path: str
    sparse: bool
    reason: str
    operation: str | None = None
    source: str | None = None


@dataclass
class TracedLoss:
    """A loss, traced on the arguments of one call.

    Attributes:
        jaxpr: Maps the differentiated leaves to the loss and the traced arrays of ``aux``.
        leaves: The differentiated leaves. A stack of tables is reshaped to one table.
        tree: The treedef of the gradient.
        reports: The kind of gradient that each leaf gets.
        result_from: Rebuilds ``(loss, aux)`` from the outputs of the jaxpr.
        levels: For each reshaped stack, by its index in ``leaves``, the number of tables in it.
    """

    jaxpr: ClosedJaxpr
    leaves: list[jax.Array]
    tree: TreeDef
    reports: list[LeafReport]
    result_from: Callable[[Sequence[jax.Array]], PyTree]
    levels: dict[int, int]


def trace_loss(
    fun: Callable[..., PyTree],
    argnums: ArgNums,
    has_aux: bool,
    sparse: Sparsity,
    args: Sequence[PyTree],
    kwargs: Mapping[str, PyTree],
) -> TracedLoss:
    many = np.iterable(argnums)
    numbers = argument_positions("grad", argnums, len(args))
    chosen = tuple(args[n] for n in numbers)
    tree: TreeDef
    leaves, tree = jax.tree.flatten(chosen if many else chosen[0])
    paths = [
        f"args[{n}]{keystr(p)}" for n in numbers for p, _ in jax.tree.leaves_with_path(args[n])
    ]

    def loss_and_aux(chosen: PyTree) -> tuple[object, PyTree]:
        given = dict(zip(numbers, chosen if many else [chosen]))
        out = fun(*(given.get(i, x) for i, x in enumerate(args)), **kwargs)
        if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
            raise TypeError(f"grad: with has_aux, fun must return (loss, aux), got {out!r}")
        loss, aux = out if has_aux else (out, None)
        if not isinstance(loss, jax.Array | np.ndarray | np.generic | float) or np.ndim(loss):
            raise TypeError(f"grad: fun must return a scalar loss, got {loss!r}")
        # The loss must be the jaxpr's first output, even if it is a constant.
        return loss if isinstance(loss, jax.core.Tracer) else jnp.copy(jnp.asarray(loss)), aux

    params = tree.unflatten(leaves)
    wishes = _sparsity_of_leaves(sparse, params)
    call = driver.trace(loss_and_aux, params, dict(enumerate(leaves)))
    candidates = {i for i, x in enumerate(leaves) if wishes[i] is not False and _may_be_table(x)}
    insisted = {i for i in candidates if wishes[i] is True}
    jaxpr, leaves, levels = flatten_stacks(call.jaxpr, leaves, candidates, insisted)
    _, uses = survey(jaxpr, candidates)
    hoisted = hoist_lookups(jaxpr, leaves, insisted & uses.not_plainly_read)
    uses_after = uses if hoisted is jaxpr else survey(hoisted, candidates)[1]
    reports = [
        _report(i, path, wish, i in candidates, uses_after if wish is True else uses)
        for i, (path, wish) in enumerate(zip(paths, wishes))
    ]
    return TracedLoss(hoisted, leaves, tree, reports, call.result_from, levels)


def advised_reports(traced: TracedLoss) -> list[LeafReport]:
    """The reports, with a note on each dense leaf that ``sparse=True`` would make sparse."""
    reports = traced.reports
    dense = {i for i, x in enumerate(reports) if not x.sparse and _may_be_table(traced.leaves[i])}
    jaxpr, leaves, _ = flatten_stacks(traced.jaxpr, traced.leaves, dense, dense)
    _, uses = survey(hoist_lookups(jaxpr, leaves, dense), dense)
    tables = uses.looked_up.difference(uses.dense)
    return [
        x._replace(reason=f"{x.reason}; sparse=True would make it sparse")
        if i in tables and x.reason != _NOT_WANTED
        else x
        for i, x in enumerate(reports)
    ]


def _sparsity_of_leaves(sparse: Sparsity, params: PyTree) -> list[bool | str]:
    """Broadcast ``sparse`` to a list with True, False or "auto" for each leaf of ``params``."""
    # None is allowed inside the tree, where the parameters have it too, as for a missing bias.
    for wish in [None] if sparse is None else jax.tree.leaves(sparse):
        if not isinstance(wish, bool) and not (isinstance(wish, str) and wish == "auto"):
            raise ValueError(f'grad: sparse must hold True, False or "auto", got {wish!r}')
    try:
        return jax.tree.leaves(jax.tree.broadcast(sparse, params))
    except ValueError as error:
        raise ValueError(
            f"grad: sparse must be a pytree prefix of the differentiated arguments. {error}"
        ) from None


def _may_be_table(x: ArrayLike) -> bool:
    return np.ndim(x) > 0 and jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def _report(
    leaf: int, path: str, wish: bool | str, is_candidate: bool, uses: LeafUses
) -> LeafReport:
    if wish is False:
        return LeafReport(path, False, _NOT_WANTED)
    if not is_candidate:
        report = LeafReport(path, False, "it is not a floating array with rows")
    elif leaf in uses.dense:
        calls = uses.dense[leaf]
        operation = calls[-1].primitive.name
        source = source_line(calls)
        reason = f"it is used by {operation} at {source}"
        report = LeafReport(path, False, reason, operation, source)
    elif leaf in uses.looked_up or wish is True:
        report = LeafReport(path, True, "it is read only by row lookups")
    elif leaf in uses.sliced:
        report = LeafReport(path, False, "it is sliced, but no row of it is looked up")
    else:
        report = LeafReport(
            path, True, "the loss does not depend on it, so its gradient has no slots"
        )
    if wish is True and not report.sparse:
        raise ValueError(f"grad: sparse is True for {path}, but {report.reason}")
    return report
