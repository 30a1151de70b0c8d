"""The public transformations `grad`, `value_and_grad` and `explain_grad`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Concatenate, Literal, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp

from jaxops._frontend import nnx_refusals
from jaxops._frontend.argnums import ArgNums, argument_positions
from jaxops._frontend.framework_errors import naming_the_framework_function
from jaxops._jax import scopes
from jaxops._jax.jaxprs import open_jaxpr
from jaxops._jax.pytrees import PyTree, SameTree
from jaxops.autodiff.traced import (
    LeafReport,
    Sparsity,
    TracedLoss,
    advised_reports,
    trace_loss,
)
from jaxops.lookups import rewrite, slots
from jaxops.lookups.survey import survey
from jaxops.primitives.fence import fence_p
from jaxops.sparse.selected_rows import assemble

Arguments = ParamSpec("Arguments")
Aux = TypeVar("Aux")
Params = TypeVar("Params")
Result = TypeVar("Result")


@overload
def grad(
    fun: Callable[Concatenate[Params, Arguments], object],
    argnums: Literal[0] = 0,
    has_aux: Literal[False] = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    with_logs: Literal[False] = False,
    sparse: Sparsity = "auto",
) -> Callable[Concatenate[Params, Arguments], Params]: ...
@overload
def grad(  # type: ignore[overload-overlap]
    fun: Callable[Concatenate[Params, Arguments], tuple[object, Aux]],
    argnums: Literal[0] = 0,
    *,
    has_aux: Literal[True],
    holomorphic: bool = False,
    allow_int: bool = False,
    with_logs: Literal[False] = False,
    sparse: Sparsity = "auto",
) -> Callable[Concatenate[Params, Arguments], tuple[Params, Aux]]: ...
@overload
def grad(
    fun: Callable[Arguments, object],
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    with_logs: bool = False,
    sparse: Sparsity = "auto",
) -> Callable[Arguments, PyTree]: ...
def grad(
    fun: Callable[..., object],
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    with_logs: bool = False,
    sparse: Sparsity = "auto",
) -> Callable[..., PyTree]:
    """Like ``jax.grad``, but with row-sparse gradients for embedding tables.

    A leaf that ``fun`` reads only by looking up rows gets a `SelectedRows`, which holds the
    gradients of only those rows. Its ``to_dense()`` equals the result of ``jax.grad``.

    A lookup is `embedding`, `embedding_bag`, ``table[ids]``, ``jnp.take`` on the first axis, or a
    Flax or Equinox embedding layer, at any depth of ``jit``, ``vmap``, ``scan``, ``cond`` and
    ``checkpoint``. As under ``jit``, ``fun`` is traced, so Python cannot branch on the values of
    its arrays.

    Several tables may be stacked in one array of shape ``(levels, rows, width)``, where ``rows`` is
    the longest axis. The gradient of such a stack is sparse in its first two axes. The stack may be
    read as ``stack[level, ids]``, as ``stack[level][ids]``, or level by level under ``vmap`` or
    ``scan``.

    An array that the loss does not depend on, such as the table of another task, gets a
    `SelectedRows` that holds no rows, so a lazy optimizer (see `optim.lazy`) does not change it.

    Where ``sparse`` is ``True``, the loss may also transform the table row by row before the
    lookup, as in ``(table * 8)[ids]``, zero or concatenate a padding row, or read part of each row,
    as in ``table[ids, :k]``. These operations are then applied only to the rows that are looked up.

    Args:
        fun: A function that returns a scalar, or a scalar and auxiliary data.
        argnums: The position of the argument to differentiate with respect to, or a sequence of
            positions.
        has_aux: Whether ``fun`` returns auxiliary data, which is then returned after the gradient.
        holomorphic: Whether ``fun`` is promised to be holomorphic, as in ``jax.grad``.
        allow_int: Whether integer leaves may be differentiated, as in ``jax.grad``.
        with_logs: Whether the logs of the backward pass are returned last, as in ``jax.grad``. It
            needs a JAX that has this option.
        sparse: Which leaves get a sparse gradient. ``"auto"`` decides from how ``fun`` uses the
            leaf, ``True`` requires a `SelectedRows`, and ``False`` gives a dense gradient. To
            choose for each leaf, pass a pytree prefix of the gradient that holds these values.

    Returns:
        A function with the arguments of ``fun``. It returns the gradient, which has the structure
        of the differentiated argument (a tuple of them for a sequence), or ``(gradient, aux)``.
        To a type checker, the gradient of the first argument has the type of that argument, so
        narrow a sparse leaf with ``isinstance(leaf, jaxops.SelectedRows)`` to call its methods.

    Raises:
        TypeError: If ``fun`` is not callable. The returned function raises it if ``fun`` does not
            return a scalar, if ``argnums`` names an argument that was not passed by position, or if
            a Flax NNX or Equinox model needs `nnx.grad` or `eqx.filter_grad`, as a model with batch
            statistics does.
        ValueError: From the returned function, if ``sparse`` is malformed, or is ``True`` for a
            leaf that is used other than by row lookups. The message names that use and its source
            line.

    Example:
        >>> g = jaxops.grad(lambda table, ids: table[ids].sum())(jnp.ones(4), jnp.array([3, 3, 0]))
        >>> g
        SelectedRows(rows=[0, 3, 4], height=4, value=float32[3])
        >>> g.to_dense()
        Array([1., 0., 0., 2.], dtype=float32)
    """
    both: Callable[..., tuple[PyTree, PyTree]]
    both = value_and_grad(
        fun, argnums, has_aux, holomorphic, allow_int, with_logs=with_logs, sparse=sparse
    )

    @functools.wraps(fun, updated=())
    def gradient(*args: PyTree, **kwargs: PyTree) -> PyTree:
        value, grads = both(*args, **kwargs)
        if not has_aux:
            return grads
        return (grads[0], value[1], grads[1]) if with_logs else (grads, value[1])

    return gradient


@overload
def value_and_grad(
    fun: Callable[Concatenate[Params, Arguments], Result],
    argnums: Literal[0] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    with_logs: Literal[False] = False,
    sparse: Sparsity = "auto",
) -> Callable[Concatenate[Params, Arguments], tuple[Result, Params]]: ...
@overload
def value_and_grad(
    fun: Callable[Arguments, Result],
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    with_logs: bool = False,
    sparse: Sparsity = "auto",
) -> Callable[Arguments, tuple[Result, PyTree]]: ...
def value_and_grad(
    fun: Callable[..., object],
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    with_logs: bool = False,
    sparse: Sparsity = "auto",
) -> Callable[..., tuple[PyTree, PyTree]]:
    """Like `grad`, but also return the value of ``fun``, as ``jax.value_and_grad`` does.

    Args:
        fun: A function that returns a scalar, or a scalar and auxiliary data.
        argnums: The position of the argument to differentiate with respect to, or a sequence of
            positions.
        has_aux: Whether ``fun`` returns auxiliary data.
        holomorphic: As for `grad`.
        allow_int: As for `grad`.
        with_logs: As for `grad`. The gradient is then replaced by ``(gradient, logs)``.
        sparse: As for `grad`.

    Returns:
        A function with the arguments of ``fun``. It returns ``(loss, gradient)``, or with
        ``has_aux``, ``((loss, aux), gradient)``.

    Raises:
        TypeError: As for `grad`.
        ValueError: As for `grad`.

    Example:
        >>> jaxops.value_and_grad(lambda table: jaxops.embedding([1], table).sum())(jnp.ones(4))
        (Array(1., dtype=float32), SelectedRows(rows=[1], height=4, value=float32[1]))
    """
    if not callable(fun):
        raise TypeError(f"grad: fun must be callable, got {type(fun).__name__}")

    @functools.wraps(fun, updated=())
    def both(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
        numbers = argument_positions("grad", argnums, len(args))
        for n in numbers:
            nnx_refusals.refuse_nnx_state("grad", args[n])
        watched = nnx_refusals.refusing_lost_changes("grad", fun, numbers)
        return unguarded_value_and_grad(
            watched, args, kwargs, argnums, has_aux, sparse, holomorphic, allow_int, with_logs
        )

    return both


def unguarded_value_and_grad(
    fun: Callable[..., PyTree],
    args: Sequence[PyTree],
    kwargs: Mapping[str, PyTree],
    argnums: ArgNums,
    has_aux: bool,
    sparse: Sparsity,
    holomorphic: bool = False,
    allow_int: bool = False,
    with_logs: bool = False,
) -> tuple[PyTree, PyTree]:
    """Call `value_and_grad` without its NNX checks, for a caller that handles NNX variables."""
    options = {"holomorphic": holomorphic, "allow_int": allow_int}
    with naming_the_framework_function(_differentiated(args, argnums), allow_int):
        traced = trace_loss(fun, argnums, has_aux, sparse, args, kwargs)
        loss, aux, leaves, logs = _differentiate(traced, with_logs, options)
    value = traced.result_from([loss, *aux]) if has_aux else loss
    grads = traced.tree.unflatten(leaves)
    return value, ((grads, logs) if with_logs else grads)


class GradReport(tuple[LeafReport, ...]):
    """A tuple with a `LeafReport` for each leaf, whose repr has one line for each."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "\n".join(f"{x.path}: {'sparse' if x.sparse else 'dense'}, {x.reason}" for x in self)


def explain_grad(
    fun: Callable[Arguments, object],
    argnums: ArgNums = 0,
    has_aux: bool = False,
    *,
    sparse: Sparsity = "auto",
) -> Callable[Arguments, GradReport]:
    """Report which leaves `grad` would give a sparse gradient, and why the others are dense.

    Args:
        fun: As for `grad`. It is traced, and nothing is computed.
        argnums: As for `grad`.
        has_aux: As for `grad`.
        sparse: As for `grad`.

    Returns:
        A function with the arguments of ``fun``, any array of which may be replaced by a
        ``jax.ShapeDtypeStruct``. It returns a tuple with one entry for each leaf. An entry has the
        fields ``path``, ``sparse`` and ``reason``. If an operation makes the gradient dense,
        ``operation`` and ``source`` give its primitive and its source line. If ``sparse=True``
        would make a dense gradient sparse, ``reason`` says so.

    Raises:
        TypeError: From the returned function, as for `grad`.
        ValueError: From the returned function, as for `grad`.

    Example:
        >>> def loss(params, ids):
        ...     return params["a"][ids].sum() + (params["b"] ** 2).sum()
        >>> jaxops.explain_grad(loss)({"a": jnp.ones(4), "b": jnp.ones(4)}, jnp.array([1]))
        args[0]['a']: sparse, it is read only by row lookups
        args[0]['b']: dense, it is used by integer_pow at ...:2
    """

    def report_on_arrays(args: Sequence[PyTree], kwargs: Mapping[str, PyTree]) -> GradReport:
        with naming_the_framework_function(_differentiated(args, argnums), allow_int=False):
            traced = trace_loss(fun, argnums, has_aux, sparse, args, kwargs)
        return GradReport(advised_reports(traced))

    def report(*args: Arguments.args, **kwargs: Arguments.kwargs) -> GradReport:
        return _with_shapes_traced(report_on_arrays, args, kwargs)

    return report


def _with_shapes_traced(fun: Callable[..., Result], *args: PyTree) -> Result:
    """``fun(*args)``, with a tracer in the place of each ``ShapeDtypeStruct``."""
    leaves, structure = jax.tree.flatten(args)
    shapes = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)}
    if not shapes:
        return fun(*args)
    results = []

    def call(tracers: Mapping[int, jax.Array]) -> None:
        given = [tracers.get(i, x) for i, x in enumerate(leaves)]
        results.append(fun(*jax.tree.unflatten(structure, given)))

    jax.eval_shape(call, shapes)
    return results[0]


def _differentiated(args: Sequence[PyTree], argnums: ArgNums) -> list[PyTree]:
    return [args[n] for n in argument_positions("grad", argnums, len(args))]


def _differentiate(
    traced: TracedLoss, with_logs: bool, options: Mapping[str, PyTree]
) -> tuple[jax.Array, list[jax.Array], list[PyTree], PyTree]:
    """The loss, the arrays of the auxiliary data, the gradient of each leaf, and any logs."""
    leaves = traced.leaves
    tables = {i: jnp.asarray(leaves[i]) for i, x in enumerate(traced.reports) if x.sparse}
    plan, _ = survey(traced.jaxpr, tables)

    def perturbed_loss(dense: list[jax.Array | None], deltas: rewrite.PerLookup) -> PyTree:
        inputs = [rewrite.DeferredTable(tables[i]) if x is None else x for i, x in enumerate(dense)]
        outputs, records = rewrite.run(plan, inputs, deltas)
        loss, *aux = map(rewrite.materialize, outputs)
        return loss, (aux, records)

    dense = [None if i in tables else x for i, x in enumerate(leaves)]
    if with_logs:  # Older versions of JAX do not accept this keyword.
        options = {**options, "with_logs": True}
    both = jax.value_and_grad(perturbed_loss, (0, 1), has_aux=True, **options)
    with jax.named_scope(scopes.GRAD):
        (loss, (aux, records)), backward = both(dense, rewrite.perturbations(plan))
    (grads, cotangents), logs = backward if with_logs else (backward, None)
    if tables:
        given = [*leaves, *open_jaxpr(traced.jaxpr)[1]]
        loss, aux, grads, cotangents = _fenced((loss, aux, grads, cotangents), given)
    for i, gradient in slots.sparse_gradients(plan, records, cotangents, tables).items():
        grads[i] = assemble(replace(gradient, levels=traced.levels.get(i)))
    return loss, aux, grads, logs


def _fenced(tree: SameTree, given: Sequence[object]) -> SameTree:
    """Pass the tracers of ``tree`` through `fence_p`, which orders reads before later writes.

    XLA copies a donated table unless every read of the table is sure to finish before its update
    starts. Inputs of the loss (``given``) that the loss returns unchanged skip the fence, because
    NNX detects mutation by object identity.
    """
    finished = set(map(id, given))
    leaves, structure = jax.tree.flatten(tree)
    traced = [i for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)]
    traced = [i for i in traced if id(leaves[i]) not in finished]
    for i, x in zip(traced, fence_p.bind(*(leaves[i] for i in traced))):
        leaves[i] = x
    return jax.tree.unflatten(structure, leaves)
