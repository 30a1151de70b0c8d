"""When an XLA lowering applies: always."""

import importlib

from jaxops._base.target import Answer, Request


def find(request: Request) -> Answer:
    """The function that is named after the primitive, in the module of the same name."""
    return getattr(importlib.import_module(f"jaxops.lowering.{request.name}"), request.name)
