"""The program beside a ``.pdiparams``, which has the names of its tensors.

A ``.pdiparams`` holds the persistable variables of the program, in the order of their sorted names.
Paddle 3 writes a program as JSON, and earlier versions as a protobuf message, a ``.pdmodel``.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from jaxops.paddle_files.protobuf import Message
from jaxops.paddle_files.reader import Reader, UnreadableError
from jaxops.sparse.selected_rows import SelectedRows
from jaxops.tensor.dense_tensor import DenseTensor

# A length of -1 is not known until the program runs.
Shape: TypeAlias = tuple[int, ...]
Stream: TypeAlias = DenseTensor | SelectedRows

_MAX_SIZE = 2**26
_MAX_DEPTH = 400

_JSON_START = re.compile(rb'\s*\{\s*"(base_code|program)"')
# The first block, its length, its index of 0, and the tag of its parent's index.
_PDMODEL_START = re.compile(rb"\x0a[\x80-\xff]*[\x00-\x7f]\x08\x00\x10")

# The numbers of the fields of a .pdmodel, after the names of their messages.
_PROGRAM_BLOCKS = 1
_BLOCK_VARIABLES = 3
_VARIABLE_NAME, _VARIABLE_TYPE, _VARIABLE_PERSISTABLE = 1, 2, 3
_TYPE_SELECTED_ROWS, _TYPE_DENSE = 2, 3
_DENSE_TENSOR = 1
_TENSOR_DIMS = 2


def is_program(start: bytes) -> bool:
    return bool(_JSON_START.match(start) or _PDMODEL_START.match(start))


def read_shapes(reader: Reader) -> dict[str, Shape]:
    """The name and the shape of each tensor that is saved with a program, in their order."""
    start = reader.peek(32)
    if not is_program(start):
        raise UnreadableError(
            f"program must be a .json or a .pdmodel of Paddle's. It starts with {start!r}."
        )
    if reader.size > _MAX_SIZE:
        raise UnreadableError(f"it has {reader.size:,} bytes, and a program may have {_MAX_SIZE:,}")
    variables = _variables_of_json if _JSON_START.match(start) else _variables_of_pdmodel
    try:
        shapes = dict(variables(reader.file.read()))
    except UnreadableError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise UnreadableError(f"its program is truncated or damaged: {cause}") from error
    for name, shape in shapes.items():
        if not isinstance(name, str) or not all(type(n) is int and n >= -1 for n in shape):
            raise UnreadableError(f"its program is damaged: {name!r} has the shape {shape}")
    return dict(sorted(shapes.items()))


def name_streams(streams: list[Stream], shapes: dict[str, Shape]) -> dict[str, Stream]:
    remedy = "Give the program that was saved with it."
    if len(streams) != len(shapes):
        raise UnreadableError(
            f"it has {len(streams)} tensors, but the program has {len(shapes)}. {remedy}"
        )
    for x, (name, shape) in zip(streams, shapes.items()):
        if len(shape) != len(x.shape) or any(n not in (-1, m) for n, m in zip(shape, x.shape)):
            raise UnreadableError(
                f"its tensor for {name!r} has the shape {x.shape}, but in the program that has "
                f"{shape}. {remedy}"
            )
    return dict(zip(shapes, streams))


def _variables_of_json(data: bytes) -> Iterator[tuple[str, Shape]]:
    """Parameters are operations of the kind "p". Other variables are inputs that persist."""
    owners = [_parse_json(data)["program"]]
    while owners:
        blocks = [block for region in owners.pop()["regions"] for block in region["blocks"]]
        for op in (op for block in blocks for op in block["ops"]):
            if op["#"] == "p" and op.get("OA", [True])[0]:
                yield op["A"][3], _shape_of_result(op["O"])
            elif op["#"] == "1.data" and _is_persistable(op):
                yield _attributes(op["A"])["name"], _shape_of_result(op["O"][0])
            elif "regions" in op:
                owners.append(op)


def _parse_json(data: bytes) -> Any:
    too_deep = UnreadableError(f"it nests deeper than the {_MAX_DEPTH} levels that a program may")
    try:
        document = json.loads(data)
    except RecursionError:
        raise too_deep from None
    level = [document]
    for _ in range(_MAX_DEPTH):
        contents = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for items in contents for x in items if isinstance(x, dict | list)]
    if level:
        raise too_deep
    return document


def _attributes(stored: list[Any]) -> dict[str, Any]:
    return {attribute["N"]: attribute["AT"].get("D") for attribute in stored}


def _is_persistable(op: dict[str, Any]) -> bool:
    return any(flag["D"] for flag in _attributes(op.get("OA", [])).get("persistable", []))


def _shape_of_result(result: dict[str, Any]) -> Shape:
    return tuple(result["TT"]["D"][1])


def _variables_of_pdmodel(data: bytes) -> Iterator[tuple[str, Shape]]:
    """Feeds and fetches persist too, but they are not tensors."""
    for block in Message(memoryview(data)).messages(_PROGRAM_BLOCKS):
        for variable in block.messages(_BLOCK_VARIABLES):
            if not any(variable.integers(_VARIABLE_PERSISTABLE)):
                continue
            (name,) = variable.strings(_VARIABLE_NAME)
            (kind,) = variable.messages(_VARIABLE_TYPE)
            tensors = list(kind.messages(_TYPE_SELECTED_ROWS))
            for dense in kind.messages(_TYPE_DENSE):
                tensors += dense.messages(_DENSE_TENSOR)
            for tensor in tensors:
                yield name, tuple(tensor.integers(_TENSOR_DIMS))
