"""Letting ``jax.export`` serialize a function that takes or returns one of our containers."""

import json
from collections.abc import Callable, Mapping
from typing import NoReturn

import jax

from jaxops._jax.pytrees import PyTree


def serialize_structure(
    cls: type, fields: Callable[[PyTree], Mapping[str, object]], make: Callable[..., object]
) -> None:
    """Store the static part of a pytree class as JSON. Stored programs fix the names of its fields.

    Args:
        cls: The class.
        fields: From the static part to its fields.
        make: From those, by keyword, to the static part.
    """

    def refuse(size: object) -> NoReturn:
        raise TypeError(
            f"jax.export: the shape of a {cls.__name__} is part of its tree structure, which "
            f"cannot be stored with the symbolic size {size}. Pass or return its arrays."
        )

    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jaxops.{cls.__name__}",
        serialize_auxdata=lambda static: json.dumps(fields(static), default=refuse).encode(),
        deserialize_auxdata=lambda text: make(**json.loads(bytes(text))),
    )
