"""Tracing a loss, and deciding which of its leaves get sparse gradients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, SupportsIndex, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.tree_util import keystr
from jax.typing import ArrayLike

from jaxops._frontend.arguments import as_int
from jaxops._jax.pytrees import PyTree, TreeDef
from jaxops.autodiff import stacks
from jaxops.autodiff.hoisting.hoist import hoist_lookups
from jaxops.autodiff.sources import source_line
from jaxops.autodiff.survey import LeafUses, survey

ArgNums: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
# True, False or "auto", or a pytree prefix of the gradient that holds them.
Sparsity: TypeAlias = bool | str | PyTree

_NOT_WANTED = "sparse is False"


class LeafReport(NamedTuple):
    """The kind of gradient that one leaf gets.

    Attributes:
        path: The leaf, such as ``args[0]['table']``.
        sparse: Whether its gradient is a `SelectedRows`.
        reason: Why, in words.
        operation: The primitive that uses it densely, if one does.
        source: The file and line of that use.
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
        jaxpr: From the differentiated leaves to the loss and the traced arrays of ``aux``.
        leaves: Those leaves.
        tree: The structure of the gradient.
        reports: The kind of gradient that each leaf gets.
        rebuild_aux: From the jaxpr's outputs after the loss to ``aux``.
    """

    jaxpr: ClosedJaxpr
    leaves: list[jax.Array]
    tree: TreeDef
    reports: list[LeafReport]
    rebuild_aux: Callable[[Sequence[jax.Array]], PyTree]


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
    aux_leaves: list[object] = []
    aux_tree: TreeDef = None

    def flat(*leaves: jax.Array) -> list[object]:
        nonlocal aux_leaves, aux_tree
        given = dict(zip(numbers, tree.unflatten(leaves) if many else [tree.unflatten(leaves)]))
        out = fun(*(given.get(i, x) for i, x in enumerate(args)), **kwargs)
        if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
            raise TypeError(f"grad: with has_aux, fun must return (loss, aux), got {out!r}")
        loss, aux = out if has_aux else (out, None)
        if not isinstance(loss, jax.Array | np.ndarray | np.generic | float) or np.ndim(loss):
            raise TypeError(f"grad: fun must return a scalar loss, got {loss!r}")
        found, aux_tree = jax.tree.flatten(aux)
        # Anything else, such as a string, bypasses the jaxpr.
        aux_leaves = [None if isinstance(x, jax.core.Tracer) else x for x in found]
        return [loss, *(x for x in found if isinstance(x, jax.core.Tracer))]

    def rebuild_aux(arrays: Sequence[jax.Array]) -> PyTree:
        rest = iter(arrays)
        return aux_tree.unflatten(next(rest) if x is None else x for x in aux_leaves)

    wishes = _wishes(sparse, tree.unflatten(leaves))
    jaxpr = jax.make_jaxpr(flat)(*leaves)
    candidates = {i for i, x in enumerate(leaves) if wishes[i] is not False and _may_be_table(x)}
    _, uses = survey(jaxpr, candidates)
    insisted = {i for i in uses.not_plainly_read if wishes[i] is True}
    hoisted = hoist_lookups(jaxpr, leaves, insisted)
    uses_after = uses if hoisted is jaxpr else survey(hoisted, candidates)[1]
    reports = [
        _report(i, path, wish, i in candidates, uses_after if wish is True else uses)
        for i, (path, wish) in enumerate(zip(paths, wishes))
    ]
    return TracedLoss(hoisted, leaves, tree, reports, rebuild_aux)


def advised_reports(traced: TracedLoss) -> list[LeafReport]:
    """The reports, saying of each dense leaf whether ``sparse=True`` would make it a table."""
    reports = traced.reports
    dense = {i for i, x in enumerate(reports) if not x.sparse and _may_be_table(traced.leaves[i])}
    _, uses = survey(hoist_lookups(traced.jaxpr, traced.leaves, dense), dense)
    tables = uses.looked_up.difference(uses.dense)
    return [
        x._replace(reason=f"{x.reason}; sparse=True would make it sparse")
        if i in tables and x.reason != _NOT_WANTED
        else x
        for i, x in enumerate(reports)
    ]


def argument_positions(op: str, argnums: ArgNums, count: int) -> list[int]:
    """The positions that ``argnums`` names among ``count`` arguments."""
    asked = argnums if np.iterable(argnums) else [argnums]
    numbers = [_position(op, n, count) for n in cast(Iterable[SupportsIndex], asked)]
    if len(set(numbers)) != len(numbers):
        raise ValueError(f"{op}: argnums must not name an argument twice, got {argnums}")
    return numbers


def _position(op: str, argnum: SupportsIndex, count: int) -> int:
    number = as_int(op, "argnums", argnum)
    if not -count <= number < count:
        raise TypeError(f"{op}: argnums names argument {number}, but only {count} came by position")
    return number % count


def _wishes(sparse: Sparsity, params: PyTree) -> list[bool | str]:
    """The entry of ``sparse`` that governs each leaf."""
    # Within a tree, None stands where the parameters have it, as for a layer without a bias.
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
        if stacks.is_stacked_lookup(calls[-1]):
            reason += f", as a stack of tables. {stacks.REMEDY}"
        report = LeafReport(path, False, reason, operation, source)
    elif leaf in uses.looked_up or wish is True:
        report = LeafReport(path, True, "it is read only by row lookups")
    else:
        report = LeafReport(path, False, "no row of it is looked up")
    if wish is True and not report.sparse:
        raise ValueError(f"grad: sparse is True for {path}, but {report.reason}")
    return report
