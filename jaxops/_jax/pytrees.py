"""Names for the types of pytrees, whose structure a type checker cannot follow."""

from typing import Any, TypeAlias, TypeVar

import jax

# Nested tuples, lists, dicts and registered classes, such as parameters or their gradients.
PyTree: TypeAlias = Any
# The same, for a function that returns a tree of the structure that it was given.
SameTree = TypeVar("SameTree")
# Stubs disagree on this class between versions of JAX.
TreeDef: TypeAlias = Any
KeyPath: TypeAlias = jax.tree_util.KeyPath
