"""Recognising the models of other frameworks, and naming the function that takes each.

No framework is imported here: one that is not loaded yet cannot have made the model.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._jax.pytrees import PyTree


class _Framework(NamedTuple):
    name: str
    module: str
    model_classes: tuple[str, ...]
    remedy: str


_USE_NNX = (
    "Use jaxops.nnx.make_step, jaxops.nnx.grad or jaxops.nnx.value_and_grad on the model. Or pass "
    "only the nnx.Param state from nnx.split, and return the rest as aux."
)
_FRAMEWORKS = (
    _Framework(
        "Flax NNX",
        "flax.nnx",
        ("Module", "Variable"),
        "Use jaxops.nnx.grad or jaxops.nnx.value_and_grad, which differentiate in its nnx.Param "
        "variables alone, unless a DiffState, graph=False or graph_updates=False chooses others.",
    ),
    _Framework(
        "Equinox",
        "equinox",
        ("Module",),
        "Use jaxops.eqx.filter_grad or jaxops.eqx.filter_value_and_grad, which differentiate in "
        "its floating arrays alone.",
    ),
)


@contextlib.contextmanager
def naming_the_framework_function(differentiated: PyTree, allow_int: bool) -> Iterator[None]:
    """Add the remedy to an error that a model has caused. What succeeds is not looked at."""
    try:
        yield
    except TypeError as error:
        for framework in _FRAMEWORKS:
            classes = _loaded_classes(framework.module, *framework.model_classes)
            if leaf := next(_leaves_without_gradient(differentiated, classes, allow_int), None):
                raise TypeError(
                    f"grad: this {framework.name} model holds {leaf}, which has no gradient. "
                    f"{framework.remedy}"
                ) from error
        raise
    except _loaded_classes("flax.errors", "TraceContextError") as error:
        error.add_note(
            "A loss can change a Flax NNX object only if that is one of its arguments, and it is "
            "differentiated by jaxops.nnx.make_step, jaxops.nnx.grad or jaxops.nnx.value_and_grad."
        )
        raise


def holds_equinox_model(tree: PyTree) -> bool:
    return bool(_instances(tree, _loaded_classes("equinox", "Module")))


def refuse_changing_nnx_model(op: str, tree: PyTree) -> None:
    """Raise for a model with state, such as a norm's statistics, whose changes would be lost."""
    for model in _instances(tree, _loaded_classes("flax.nnx", "Module")):
        for variable in _instances(model, _loaded_classes("flax.nnx", "Variable")):
            if not isinstance(variable, _loaded_classes("flax.nnx", "Param")):
                raise TypeError(
                    f"{op}: this Flax NNX model holds a {type(variable).__name__}, and what the "
                    f"loss did to it would be lost. {_USE_NNX}"
                )
    refuse_nnx_state(op, tree)


def refuse_nnx_state(op: str, trained: PyTree) -> None:
    """Raise for NNX variables that cannot be trained as the leaves of a pytree."""
    refuse_hijax_variables(op, trained)
    if statistics := _instances(trained, _loaded_classes("flax.nnx", "BatchStat")):
        raise TypeError(
            f"{op}: this Flax NNX model holds a {type(statistics[0]).__name__}. It would be taken "
            f"for a weight, and what the loss did to it would be lost. {_USE_NNX}"
        )
    refuse_shared_nnx_variables(op, trained)


def refuse_shared_nnx_variables(op: str, trained: PyTree) -> None:
    variables = _nnx_variables(trained)
    if len(set(map(id, variables))) < len(variables):
        raise TypeError(
            f"{op}: this Flax NNX model holds one variable under two names, which would be trained "
            f"as two. {_USE_NNX}"
        )


def refuse_hijax_variables(op: str, tree: PyTree) -> None:
    """Such a variable is one opaque value in a jaxpr, so no lookup in it can be followed."""
    if any(getattr(x, "hijax", False) for x in _nnx_variables(tree)):
        raise TypeError(
            f"{op}: Flax NNX's hijax variables are not supported. Make plain ones, or convert the "
            "model with nnx.with_vars(model, hijax=False)."
        )


def refusing_lost_changes(
    op: str, fun: Callable[..., PyTree], positions: Sequence[int]
) -> Callable[..., PyTree]:
    """``fun``, which must return what it writes to the NNX variables of some of its arguments."""

    @functools.wraps(fun, updated=())
    def watched(*args: PyTree, **kwargs: PyTree) -> PyTree:
        variables = _nnx_variables([args[n] for n in positions])
        before = jax.tree.leaves(variables)
        out = fun(*args, **kwargs)
        kept = set(map(id, jax.tree.leaves((before, out)))) if variables else set()
        for variable in variables:
            if not kept.issuperset(map(id, jax.tree.leaves(variable))):
                raise TypeError(
                    f"{op}: the loss changes a {type(variable).__name__} of this Flax NNX model, "
                    f"and the change would be lost. {_USE_NNX}"
                )
        return out

    return watched


def _nnx_variables(tree: PyTree) -> list[PyTree]:
    return _instances(tree, _loaded_classes("flax.nnx", "Variable"))


def _instances(tree: PyTree, classes: tuple[type, ...]) -> list[PyTree]:
    nodes = jax.tree.leaves(tree, lambda x: isinstance(x, classes)) if classes else []
    return [x for x in nodes if isinstance(x, classes)]


def _loaded_classes(module: str, *names: str) -> tuple[type[Any], ...]:
    loaded = sys.modules.get(module)
    return tuple(getattr(loaded, name) for name in names) if loaded else ()


def _leaves_without_gradient(
    tree: PyTree, classes: tuple[type, ...], allow_int: bool
) -> Iterator[str]:
    """In words, each leaf that ``jax.grad`` refuses within an instance of one of ``classes``."""
    for model in _instances(tree, classes):
        for path, leaf in jax.tree.leaves_with_path(model):
            dtype = getattr(leaf, "dtype", None)
            if dtype is None:
                numbers = (float, complex, int) if allow_int else (float, complex)
                is_accepted = isinstance(leaf, numbers)
            else:
                is_accepted = allow_int or jnp.issubdtype(dtype, jnp.inexact)
            if not is_accepted:
                kind = type(leaf).__name__ if dtype is None else dtype
                yield f"a leaf of type {kind} at {jax.tree_util.keystr(path) or 'its root'}"


def nnx_of(model: object) -> ModuleType | None:
    """The module ``flax.nnx``, if ``model`` is one of its models."""
    is_model = isinstance(model, _loaded_classes("flax.nnx", "Module"))
    return sys.modules["flax.nnx"] if is_model else None


def is_nnx_object(x: object) -> bool:
    """Whether ``x`` is a model, an optimizer, a metric, a variable or the like."""
    return isinstance(x, _loaded_classes("flax.nnx", "Pytree", "Variable"))


def nnx_within(tree: PyTree) -> ModuleType | None:
    """The module ``flax.nnx``, if ``tree`` holds any of its objects."""
    holds_any = any(map(is_nnx_object, jax.tree.leaves(tree, is_nnx_object)))
    return sys.modules["flax.nnx"] if holds_any else None
