"""Naming the gradient function for a framework's model, when `grad` fails on such a model."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._frontend.frameworks import instances, loaded_classes
from jaxops._jax.pytrees import PyTree


class _Framework(NamedTuple):
    name: str
    module: str
    model_classes: tuple[str, ...]
    remedy: str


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
            classes = loaded_classes(framework.module, *framework.model_classes)
            if leaf := next(_leaves_without_gradient(differentiated, classes, allow_int), None):
                raise TypeError(
                    f"grad: this {framework.name} model holds {leaf}, which has no gradient. "
                    f"{framework.remedy}"
                ) from error
        raise
    except loaded_classes("flax.errors", "TraceContextError") as error:
        error.add_note(
            "A loss can change a Flax NNX object only if that is one of its arguments, and it is "
            "differentiated by jaxops.nnx.make_step, jaxops.nnx.grad or jaxops.nnx.value_and_grad."
        )
        raise


def _leaves_without_gradient(
    tree: PyTree, classes: tuple[type, ...], allow_int: bool
) -> Iterator[str]:
    """In words, each leaf that ``jax.grad`` refuses within an instance of one of ``classes``."""
    for model in instances(tree, classes):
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
