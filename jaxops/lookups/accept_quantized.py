"""Letting an unchanged model look rows up in quantized tables."""

import functools
import inspect
import operator
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import jax
from jax.tree_util import Partial, SequenceKey

from jaxops._base.codecs import check_codes, decoded_type
from jaxops._frontend.frameworks import is_nnx_object, nnx_within
from jaxops._jax import jaxprs
from jaxops._jax.pytrees import KeyPath, PyTree
from jaxops.lookups import driver, rewrite
from jaxops.tables.weights import Quantized, stored_form

Result = TypeVar("Result")

_CONTEXT = "jaxops.accept_quantized"


def accept_quantized(fun: Callable[..., Result]) -> Callable[..., Result]:
    """``fun``, taking a `RowQuantized` or a `LogQuantized` wherever it took a table.

    ``fun`` sees an ordinary array, and gives what it would on the decoded table, for ids out of
    range too. A lookup, such as ``table[ids]``, an embedding layer or `embedding_bag`, decodes only
    the rows that it reads. Any other use decodes the whole table. Put ``jax.jit`` around the
    result, which otherwise traces ``fun`` at each call.

    Args:
        fun: A function that ``jax.jit`` could trace. Tables may be anywhere in its arguments, such
            as in a tree of parameters or an Equinox or NNX model, or in ``fun`` if it is a model,
            a method or a ``functools.partial``. A table that it closes over is not seen.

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

    @functools.wraps(fun, updated=())
    def wrapped(*args: PyTree, **kwargs: PyTree) -> Result:
        inputs = _as_tree(fun), args, kwargs
        if not any(map(_is_quantized, jax.tree.leaves(inputs, _is_quantized))):
            return fun(*args, **kwargs)
        if (nnx := nnx_within(inputs)) is not None:
            return _with_nnx_objects(nnx, inputs)
        return _decoding_lookups(lambda inputs: (_call(*inputs), None), inputs)[0]

    return wrapped


def _as_tree(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """A method's model, or what a partial has bound, may hold tables."""
    if isinstance(fun, functools.partial):
        return Partial(_call_bound, _as_tree(fun.func), fun.args, fun.keywords)
    return Partial(fun.__func__, fun.__self__) if inspect.ismethod(fun) else fun


def _call(fun: Callable[..., PyTree], args: tuple, kwargs: dict) -> PyTree:
    return fun(*args, **kwargs)


def _call_bound(
    fun: Callable[..., PyTree], bound: tuple, keywords: dict, /, *args: PyTree, **kwargs: PyTree
) -> PyTree:
    return fun(*bound, *args, **keywords | kwargs)


def _is_quantized(x: object) -> bool:
    return isinstance(x, Quantized)


def _with_nnx_objects(nnx: ModuleType, inputs: PyTree) -> PyTree:
    """Make the call as NNX's own transformations do, so that the objects keep what it changes."""

    def has_changed(x: PyTree, graph: PyTree, leaves: list[object]) -> bool:
        new_graph, new_leaves = contents(x)
        return new_graph != graph or not all(map(operator.is_, new_leaves, leaves))

    def contents(x: PyTree) -> tuple[PyTree, list[object]]:
        graph, state = nnx.split(x, graph=True)
        return graph, jax.tree.leaves(state)

    def pure(split: PyTree) -> tuple[PyTree, PyTree]:
        merged = nnx.from_tree(split, ctxtag=_CONTEXT, is_inner=True)
        objects = list(filter(is_nnx_object, jax.tree.leaves(merged, is_nnx_object)))
        before = list(map(contents, objects))
        result = _call(*merged)
        # The others are not written to, which NNX forbids if a `jit` has closed over them.
        changed = [x for x, old in zip(objects, before) if has_changed(x, *old)]
        return nnx.to_tree((result, changed), ctxtag=_CONTEXT)

    with nnx.update_context(_CONTEXT):
        after = _decoding_lookups(pure, nnx.to_tree(inputs, ctxtag=_CONTEXT))
        return nnx.from_tree(after, ctxtag=_CONTEXT, is_inner=False)[0]


def _decoding_lookups(
    fun: Callable[[PyTree], tuple[PyTree, PyTree]], inputs: PyTree
) -> tuple[PyTree, PyTree]:
    """``fun(inputs)``, traced as a function of the decoded tables alone, and run on their codes.

    It returns a result and a state. A table that the state has unchanged stays quantized there.
    """
    leaves = jax.tree.leaves(inputs, _is_quantized)
    tables = {i: _deferred(x) for i, x in enumerate(leaves) if _is_quantized(x)}
    types = {i: decoded_type(x.array, x.codec) for i, x in tables.items()}
    call = driver.trace(fun, inputs, types, _is_quantized)
    quantized = [leaves[i] for i in tables]

    def finished(output: rewrite.Operand, path: KeyPath, source: int | None) -> PyTree:
        is_state = path[0] == SequenceKey(1)
        return quantized[source] if is_state and source is not None else rewrite.materialize(output)

    outputs = driver.run_on_stored_tables(call.jaxpr, list(tables.values()))
    sources = jaxprs.forwarded_inputs(call.jaxpr)
    return call.result_from(list(map(finished, outputs, call.output_paths, sources)))


def _deferred(table: Quantized) -> rewrite.DeferredTable:
    codes, codec = stored_form("accept_quantized", table)
    check_codes("accept_quantized", jax.typeof(codes), codec)
    return rewrite.DeferredTable(codes, codec=codec)
