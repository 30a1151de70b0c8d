"""Letting an unchanged model look rows up in quantized tables."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import TypeVar

import jax
from jax.tree_util import Partial

from jaxops._base.codecs import check_codes, decoded_type
from jaxops._jax.pytrees import PyTree
from jaxops.autodiff import rewrite
from jaxops.autodiff.survey import survey_reads
from jaxops.tables.weights import Quantized, stored_form

Result = TypeVar("Result")


def accept_quantized(fun: Callable[..., Result]) -> Callable[..., Result]:
    """``fun``, taking a `RowQuantized` or a `LogQuantized` wherever it took a table.

    ``fun`` sees an ordinary array, and gives what it would on the decoded table, for ids out of
    range too. A lookup, such as ``table[ids]``, an embedding layer or `embedding_bag`, decodes only
    the rows that it reads. Any other use decodes the whole table. Put ``jax.jit`` around the
    result, which otherwise traces ``fun`` at each call.

    Args:
        fun: A function that ``jax.jit`` could trace. Tables may be anywhere in its arguments, such
            as in a tree of parameters or an Equinox or NNX model, or in ``fun`` if it is a model.

    Returns:
        A function with the arguments and the results of ``fun``.

    Raises:
        TypeError: If ``fun`` is not callable.

    Example:
        >>> score = jaxops.accept_quantized(lambda params, ids: params["table"][ids].sum(1))
        >>> params = {"table": jaxops.quantize_rows([[0.0, 255.0], [2.0, 2.0]])}
        >>> jax.jit(score)(params, jnp.array([1, 0]))
        Array([  4., 255.], dtype=float32)
    """
    if not callable(fun):
        raise TypeError(f"accept_quantized: fun must be callable, got {type(fun).__name__}")

    # A method's model may hold tables, and `Partial` makes it a part of the tree.
    model = Partial(fun.__func__, fun.__self__) if inspect.ismethod(fun) else fun

    @functools.wraps(fun, updated=())
    def wrapped(*args: PyTree, **kwargs: PyTree) -> Result:
        return _with_nnx_state(_call, (model, args, kwargs))

    return wrapped


def _call(inputs: PyTree) -> PyTree:
    fun, args, kwargs = inputs
    return fun(*args, **kwargs)


def _with_nnx_state(fun: Callable[[PyTree], PyTree], inputs: PyTree) -> PyTree:
    """`_decoding_lookups`, keeping what ``fun`` changes in NNX models, such as a key's count."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return _decoding_lookups(fun, inputs)

    def is_model(x: object) -> bool:
        return isinstance(x, nnx.Module | nnx.Rngs)

    if not (models := list(filter(is_model, jax.tree.leaves(inputs, is_model)))):
        return _decoding_lookups(fun, inputs)
    graph, state = nnx.split(models)
    gap = object()

    def pure(given: PyTree) -> PyTree:
        state, others = given
        copies = nnx.merge(graph, state, copy=True)
        before = {path: _leaf_ids(x) for path, x in nnx.to_flat_state(state)}
        remaining = iter(copies)
        result = fun(jax.tree.map(lambda x: next(remaining) if x is gap else x, others))
        after = nnx.to_flat_state(nnx.state(copies))
        return result, nnx.from_flat_state(
            [(p, x) for p, x in after if _leaf_ids(x) != before.get(p)]
        )

    others = jax.tree.map(lambda x: gap if is_model(x) else x, inputs, is_leaf=is_model)
    result, changed = _decoding_lookups(pure, (state, others))
    nnx.update(models, changed)
    return result


def _leaf_ids(tree: PyTree) -> list[int]:
    return [id(x) for x in jax.tree.leaves(tree)]


def _decoding_lookups(fun: Callable[[PyTree], PyTree], inputs: PyTree) -> PyTree:
    """``fun(inputs)``, traced as a function of the decoded tables alone, and run on their codes."""
    leaves, tree = jax.tree.flatten(inputs, lambda x: isinstance(x, Quantized))
    tables = {i: _deferred(x) for i, x in enumerate(leaves) if isinstance(x, Quantized)}
    if not tables:
        return fun(inputs)
    traced_results = []

    def arrays_returned(*decoded: jax.Array) -> list[jax.Array]:
        given = dict(zip(tables, decoded))
        result = fun(jax.tree.unflatten(tree, [given.get(i, x) for i, x in enumerate(leaves)]))
        traced_results.append(jax.tree.flatten(result))
        return [x for x in traced_results[0][0] if isinstance(x, jax.Array)]

    types = [decoded_type(table.array, table.codec) for table in tables.values()]
    plan = survey_reads(jax.make_jaxpr(arrays_returned)(*types))
    outputs, _ = rewrite.run(plan, list(tables.values()), rewrite.perturbations(plan))
    arrays = map(rewrite.materialize, outputs)
    results, result_tree = traced_results[0]
    results = [next(arrays) if isinstance(x, jax.Array) else x for x in results]
    return jax.tree.unflatten(result_tree, results)


def _deferred(table: Quantized) -> rewrite.DeferredTable:
    codes, codec = stored_form("accept_quantized", table)
    check_codes("accept_quantized", jax.typeof(codes), codec)
    return rewrite.DeferredTable(codes, codec=codec)
