"""Keeping stored pickles readable wherever the source moves.

By default a pickle names the module that defines each class. Ours name a public path instead, and
leave ``__module__`` as it is, which ``inspect.getsource`` and IPython's ``??`` depend on.
"""

import copyreg
import sys
from functools import partial
from typing import Any

# The modules that pickles of formats 1 and 2 name, and where their classes are found today.
_MOVED = {
    "jaxops._tensor_meta": "jaxops",
    "jaxops.dense_tensor": "jaxops",
    "jaxops.log_quantized": "jaxops",
    "jaxops.optim._transforms": "jaxops.optim.states",
    "jaxops.selected_rows": "jaxops",
}
_CLASSES: dict[str, Any] = {}


def store_as_members_of(module: str, *classes: type) -> None:
    """Make pickles name these classes by their public ``module``."""
    for cls in classes:
        name = f"{module}:{cls.__name__}"
        _CLASSES[name] = cls
        copyreg.pickle(cls, partial(_reduce, name))


def _unpickle(name: str, *args: object) -> object:
    """A new instance of the class with this public name, whose state is still to be set."""
    cls = _CLASSES[name]
    return cls.__new__(cls, *args)


# Pickles name this function too, so the package has it as a member.
_unpickle.__module__ = "jaxops"


def _reduce(name: str, x: Any) -> tuple[Any, ...]:
    _, (_, *args), *state = x.__reduce_ex__(2)
    return _unpickle, (name, *args), *state


def answer_to_old_names() -> None:
    sys.modules.update({old: sys.modules[new] for old, new in _MOVED.items()})
