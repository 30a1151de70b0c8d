"""Differentiating a function of NNX objects, which it may change. This module imports Flax.

The objects are split into graphs and states, as Flax documents for a transformation of one's own.
Only the chosen states are differentiated, and every state comes back as auxiliary data.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from flax import nnx

from jaxops._frontend.argnums import argument_positions
from jaxops._frontend.nnx_refusals import refuse_hijax_variables
from jaxops._jax.pytrees import KeyPath, PyTree, TreeDef
from jaxops.autodiff.grad import unguarded_value_and_grad
from jaxops.autodiff.traced import Sparsity

ArgNums: TypeAlias = int | nnx.DiffState | Sequence[int | nnx.DiffState]

_CONTEXT = "jaxops.nnx.grad"


def differentiate(
    f: Callable[..., PyTree],
    args: Sequence[PyTree],
    kwargs: Mapping[str, PyTree],
    *,
    argnums: ArgNums,
    has_aux: bool,
    sparse: Sparsity,
    gives_states: bool,
    **options: bool,
) -> tuple[PyTree, PyTree]:
    """The value of ``f`` and its gradient. The objects among the arguments are updated in place.

    With ``gives_states``, an object's gradient is a ``State`` of its chosen variables. Without, as
    in Flax's tree mode, it is an object of the same type, and every variable is differentiated.
    """
    if gives_states:
        bound = inspect.signature(f).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    many = isinstance(argnums, Sequence)
    default_filter = nnx.Param if gives_states else nnx.Everything()
    choices = [
        x if isinstance(x, nnx.DiffState) else nnx.DiffState(x, default_filter)
        for x in (argnums if isinstance(argnums, Sequence) else [argnums])
    ]
    numbers = argument_positions("grad", [x.argnum for x in choices], len(args))
    # Flax checks that a variable which two arguments share is differentiated in both or neither.
    prefixes: list[nnx.DiffState | None] = [None] * len(args)
    for n, choice in zip(numbers, choices):
        prefixes[n] = nnx.DiffState(-1, choice.filter)

    with nnx.update_context(_CONTEXT):
        split_args, split_kwargs = nnx.to_tree(
            (list(args), dict(kwargs)), prefix=(prefixes, None), split_fn=_split, ctxtag=_CONTEXT
        )
        refuse_hijax_variables("grad", (split_args, split_kwargs))

        def loss(*chosen: PyTree) -> tuple[jax.Array, PyTree]:
            given = [
                _map_nodes(_with_chosen_state, x, chosen[n]) if n in numbers else x
                for n, x in enumerate(split_args)
            ]
            args, kwargs = nnx.from_tree((given, split_kwargs), ctxtag=_CONTEXT, is_inner=True)
            objects = _objects((given, split_kwargs), (args, kwargs))
            out = f(*args, **kwargs)
            if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
                raise TypeError(f"grad: with has_aux, f must return (loss, aux), got {out!r}")
            value, aux = out if has_aux else (out, None)
            return value, nnx.to_tree((objects, aux), ctxtag=_CONTEXT)

        chosen = [_map_nodes(_chosen_state, x) for x in split_args]
        if callable(sparse):
            wishes = tuple(_wishes(sparse, chosen[n]) for n in numbers)
            sparse = wishes if many else wishes[0]
        (value, after), grads = unguarded_value_and_grad(
            loss, chosen, {}, numbers if many else numbers[0], True, sparse, **options
        )
        _, aux = nnx.from_tree(after, ctxtag=_CONTEXT, is_inner=False)

    if not gives_states:
        nodes = tuple(split_args[n] for n in numbers) if many else split_args[numbers[0]]
        grads = nnx.from_tree(_map_nodes(_with_chosen_state, nodes, grads))
    return ((value, aux) if has_aux else value), grads


def _split(
    context: nnx.SplitContext, path: KeyPath, choice: nnx.DiffState | None, node: object
) -> nnx.NodeStates:
    """The graph of an object, the state to differentiate in, and any other state."""
    if choice is None or isinstance(node, nnx.Variable):
        return nnx.NodeStates.from_split(*context.split(node))
    return nnx.NodeStates.from_split(*context.split(node, choice.filter, ...))


def _is_split(x: object) -> bool:
    return isinstance(x, nnx.NodeStates)


def _map_nodes(f: Callable[..., PyTree], tree: PyTree, *rest: PyTree) -> PyTree:
    return jax.tree.map(f, tree, *rest, is_leaf=_is_split)


def _objects(split: PyTree, merged: PyTree) -> list[object]:
    """What ``merged`` has wherever ``split`` has a graph."""
    structure: TreeDef
    leaves, structure = jax.tree.flatten(split, _is_split)
    return [x for leaf, x in zip(leaves, structure.flatten_up_to(merged)) if _is_split(leaf)]


def _chosen_state(x: PyTree) -> PyTree:
    return x.states[0] if _is_split(x) else x


def _with_chosen_state(x: PyTree, chosen: PyTree) -> PyTree:
    return nnx.NodeStates.from_split(x.graphdef, chosen, *x.states[1:]) if _is_split(x) else chosen


def _wishes(is_table: nnx.filterlib.Filter, chosen: PyTree) -> Sparsity:
    """True for the variables that match a filter, and "auto" for the others."""
    matches = nnx.filterlib.to_predicate(is_table)

    def wish(path: KeyPath, x: object) -> bool | str:
        return True if matches(tuple(map(_name, path)), x) else "auto"

    return jax.tree.map_with_path(wish, chosen, is_leaf=lambda x: isinstance(x, nnx.Variable))


def _name(key: PyTree) -> Any:
    """A key of JAX's as a part of a path of Flax's."""
    return getattr(key, "key", getattr(key, "name", getattr(key, "idx", key)))
