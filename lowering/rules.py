"""When an XLA lowering applies: always."""

import importlib
from collections.abc import Callable

from jaxops._base.target import Request
from jaxops._jax.pytrees import PyTree


def find(request: Request) -> Callable[..., PyTree]:
    """The function that is named after the primitive, in the module of the same name."""
    return getattr(importlib.import_module(f"jaxops.lowering.{request.name}"), request.name)
