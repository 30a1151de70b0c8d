"""Recognising the models of other frameworks.

No framework is imported here: one that is not loaded yet cannot have made the model.
"""

import sys
from types import ModuleType
from typing import Any

import jax

from jaxops._jax.pytrees import PyTree


def holds_equinox_model(tree: PyTree) -> bool:
    return bool(instances(tree, loaded_classes("equinox", "Module")))


def instances(tree: PyTree, classes: tuple[type, ...]) -> list[PyTree]:
    nodes = jax.tree.leaves(tree, lambda x: isinstance(x, classes)) if classes else []
    return [x for x in nodes if isinstance(x, classes)]


def loaded_classes(module: str, *names: str) -> tuple[type[Any], ...]:
    loaded = sys.modules.get(module)
    return tuple(getattr(loaded, name) for name in names) if loaded else ()


def nnx_of(model: object) -> ModuleType | None:
    """The module ``flax.nnx``, if ``model`` is one of its models."""
    is_model = isinstance(model, loaded_classes("flax.nnx", "Module"))
    return sys.modules["flax.nnx"] if is_model else None


def is_nnx_object(x: object) -> bool:
    """Whether ``x`` is a model, an optimizer, a metric, a variable or the like."""
    return isinstance(x, loaded_classes("flax.nnx", "Pytree", "Variable"))


def nnx_within(tree: PyTree) -> ModuleType | None:
    """The module ``flax.nnx``, if ``tree`` holds any of its objects."""
    holds_any = any(map(is_nnx_object, jax.tree.leaves(tree, is_nnx_object)))
    return sys.modules["flax.nnx"] if holds_any else None
