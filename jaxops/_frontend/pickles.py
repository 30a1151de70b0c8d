"""Keeping stored pickles readable wherever the source moves. A pickle names each class's module."""

import inspect
import sys

# The modules that pickles of formats 1 and 2 name, and where their classes are found today.
_MOVED = {
    "jaxops._tensor_meta": "jaxops",
    "jaxops.dense_tensor": "jaxops",
    "jaxops.log_quantized": "jaxops",
    "jaxops.selected_rows": "jaxops",
}


def store_as_members_of(module: str, *classes: type) -> None:
    """Make pickles name these classes by their public ``module``."""
    for cls in classes:
        # Tools such as doctest look for a class's methods in its own module.
        for member in map(inspect.unwrap, vars(cls).values()):
            if inspect.isfunction(member) and member.__module__ == cls.__module__:
                member.__module__ = module
        cls.__module__ = module


def answer_to_old_names() -> None:
    sys.modules.update({old: sys.modules[new] for old, new in _MOVED.items()})
