"""The public functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base import sharding
from jaxops._base.summation import Terms
from jaxops.autodiff import lookups, rewrite
from jaxops.autodiff.survey import survey
from jaxops.autodiff.traced import LeafReport, Traced, trace
from jaxops.primitives.fence import fence_p
from jaxops.selected_rows import from_terms


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    sparse: Any = "auto",
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """``jax.grad``, but a leaf that ``fun`` reads only by looking up rows gets a `SelectedRows`.

    A lookup is `embedding`, `embedding_bag`, ``table[ids]``, ``jnp.take`` on the first axis, or a
    Flax or Equinox embedding layer, at any depth of ``jit``, ``vmap``, ``scan``, ``cond`` and
    ``checkpoint``. Once densified, the result equals that of ``jax.grad``. As under ``jit``,
    ``fun`` is traced, so Python cannot branch on the values of its arrays.

    Args:
        fun: A function that returns a scalar, or a scalar and auxiliary data.
        argnums: The position of the argument to differentiate in, or a sequence of them.
        has_aux: Whether ``fun`` returns auxiliary data, which is then returned after the gradient.
        sparse: ``"auto"``, ``True``, ``False``, or a pytree prefix of the gradient that holds
            them. ``True`` raises ``ValueError`` if the leaf is used densely, and names the use.
        holomorphic: As in ``jax.grad``.
        allow_int: As in ``jax.grad``.

    Example:
        >>> g = jaxops.grad(lambda table, ids: table[ids].sum())(jnp.ones(4), jnp.array([3, 3, 0]))
        >>> g
        SelectedRows(rows=[3, 3, 0], height=4, value=float32[3])
        >>> g.to_dense()
        Array([1., 0., 0., 2.], dtype=float32)
    """
    both = value_and_grad(
        fun, argnums, has_aux=has_aux, sparse=sparse, holomorphic=holomorphic, allow_int=allow_int
    )

    @functools.wraps(fun, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    sparse: Any = "auto",
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """`grad`, returning the value of ``fun`` first, as ``jax.value_and_grad`` does.

    Example:
        >>> jaxops.value_and_grad(lambda table: jaxops.embedding([1], table).sum())(jnp.ones(4))
        (Array(1., dtype=float32), SelectedRows(rows=[1], height=4, value=float32[1]))
    """
    if not callable(fun):
        raise TypeError(f"grad: fun must be callable, got {type(fun).__name__}")

    @functools.wraps(fun, updated=())
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        traced = trace(fun, argnums, has_aux, sparse, args, kwargs)
        loss, aux, grads = _differentiate(traced, holomorphic=holomorphic, allow_int=allow_int)
        value = (loss, traced.rebuild_aux(aux)) if has_aux else loss
        return value, traced.tree.unflatten(grads)

    return both


class GradReport(tuple[LeafReport, ...]):
    """A `LeafReport` for each leaf, which prints as one line each."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "\n".join(f"{x.path}: {'sparse' if x.sparse else 'dense'}, {x.reason}" for x in self)


def explain_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    sparse: Any = "auto",
) -> Callable[..., GradReport]:
    """Like `grad`, but report which leaves would be sparse, and what makes the others dense.

    Nothing is computed. The report is a tuple with one entry for each leaf, whose fields are
    ``path``, ``sparse``, ``reason``, and for a dense use its ``operation`` and ``source`` line.

    Example:
        >>> def loss(params, ids):
        ...     return params["a"][ids].sum() + (params["b"] ** 2).sum()
        >>> jaxops.explain_grad(loss)({"a": jnp.ones(4), "b": jnp.ones(4)}, jnp.array([1]))
        args[0]['a']: sparse, it is read only by row lookups
        args[0]['b']: dense, it is used by integer_pow at ...:2
    """

    def report(*args: Any, **kwargs: Any) -> GradReport:
        return GradReport(trace(fun, argnums, has_aux, sparse, args, kwargs).reports)

    return report


def _differentiate(traced: Traced, **options: bool) -> tuple[jax.Array, list[Any], list[Any]]:
    """The loss, the arrays of the auxiliary data, and the gradient of each leaf."""
    leaves = traced.leaves
    tables = {i: jnp.asarray(leaves[i]) for i, x in enumerate(traced.reports) if x.sparse}
    plan, _ = survey(traced.jaxpr, list(tables))

    def perturbed(dense: list[Any], deltas: rewrite.Nest) -> Any:
        inputs = [rewrite.Table(tables[i]) if i in tables else x for i, x in enumerate(dense)]
        outputs, records = rewrite.run(plan, inputs, deltas)
        loss, *aux = map(rewrite.force, outputs)
        return loss, (aux, records)

    dense = [None if i in tables else x for i, x in enumerate(leaves)]
    differentiate = jax.value_and_grad(perturbed, (0, 1), has_aux=True, **options)  # type: ignore[arg-type]
    (loss, (aux, records)), (grads, cotangents) = differentiate(dense, rewrite.perturbations(plan))
    if tables:
        loss, aux, grads, cotangents = _fenced((loss, aux, grads, cotangents))

    parts: dict[int, list[lookups.Slots]] = {i: [] for i in tables}
    for i, rows, terms in rewrite.gradients(plan, records, cotangents, tables):
        parts[i].append(_summed_over_replicas(tables[i], *lookups.flatten(rows, terms)))
    for i, table in tables.items():
        rows, terms = lookups.join(parts[i] or [_no_slots(table)])
        grads[i] = from_terms(rows, table.shape[0], terms)
    return loss, aux, grads


def _fenced(tree: Any) -> Any:
    """Finish all that reads a table before any update of it can start, or XLA copies the table."""
    leaves, structure = jax.tree.flatten(tree)
    traced = [i for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)]
    for i, x in zip(traced, fence_p.bind(*(leaves[i] for i in traced))):
        leaves[i] = x
    return jax.tree.unflatten(structure, leaves)


def _summed_over_replicas(table: jax.Array, rows: jax.Array, terms: Terms) -> lookups.Slots:
    """Gather the slots over the ``shard_map`` axes on which the table is replicated.

    ``jax.grad`` sums over those axes.
    """
    axes = sharding.varying(table, rows, terms)
    slots = jax.tree.map(lambda x: sharding.vary_over(x, axes), (rows, terms))
    if replicated := tuple(sorted(axes - sharding.varying(table))):
        gather = functools.partial(lax.all_gather, axis_name=replicated, to="invarying")
        return lookups.flatten(*jax.tree.map(gather, slots))
    return slots


def _no_slots(table: jax.Array) -> lookups.Slots:
    values = jnp.zeros((0, *table.shape[1:]), table.dtype)
    return _summed_over_replicas(table, jnp.zeros(0, jnp.int32), Terms(values))
