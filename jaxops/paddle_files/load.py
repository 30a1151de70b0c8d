"""Loading any of Paddle's files."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxops.paddle_files.pickles import read_pickle
from jaxops.paddle_files.placeholder import Placeholder
from jaxops.paddle_files.programs import is_program, name_streams, read_shapes
from jaxops.paddle_files.reader import Reader, UnreadableError
from jaxops.paddle_files.safetensors_files import is_safetensors, read_safetensors
from jaxops.paddle_files.streams import VERSION, read_stream


def load_paddle(
    path: str | os.PathLike[str],
    *,
    keep_name_table: bool = False,
    program: str | os.PathLike[str] | None = None,
) -> Any:
    """Read a file that Paddle saved. It needs no Paddle, and never runs a file's code.

    The format is told from the contents, whatever the file's name.

    Args:
        path: A pickle from ``paddle.save``, such as a ``.pdparams`` or a ``.pdopt``; a file from
            ``safetensors=True``; a binary stream from ``use_binary_format=True``; or an inference
            model's ``.pdiparams``.
        keep_name_table: Whether each state dict of a pickle, at any depth, has the key
            ``"StructuredToParameterName@@"``. That maps the other keys to the internal names by
            which an optimizer's state knows them.
        program: The ``.json`` or ``.pdmodel`` that was saved with a ``.pdiparams``, and has the
            names of its tensors. It may have up to 64 MiB, and JSON may nest 400 deep.

    Returns:
        For a pickle or safetensors, its dict or list, with a NumPy array for each tensor. A pickled
        tensor's uint16 is bfloat16, and a NumPy array that was saved beside tensors keeps its
        dtype. An object that only the file's own code could rebuild is a `Placeholder`.

        For a stream, a `DenseTensor` with its LoD or a `SelectedRows`. For several streams, or a
        file named ``*.pdiparams``, a list of them, or with ``program`` a dict by internal name.
        Those hold JAX arrays, so without x64 their 64-bit elements are narrowed.

    Raises:
        OSError: If a file cannot be opened.
        ValueError: If it is empty, truncated, damaged or not Paddle's; if the number or the shapes
            of its tensors are not those of ``program``; or if, without x64, a stream has a number
            that does not fit 32 bits.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "words.pdtensor")
        ...     jaxops.save_paddle(jaxops.DenseTensor.from_array([4, 5, 6], [[0, 1, 3]]), path)
        ...     jaxops.load_paddle(path)
        DenseTensor(int32[3], strides=(1,), offset=0, holder=int32[3], lod=[[0, 1, 3]])
    """
    if program is not None:
        with _reading(program) as reader:
            shapes = read_shapes(reader)
    with _reading(path) as reader:
        start = reader.peek(32)
        if is_safetensors(start) or start.startswith(pickle.PROTO):
            if program is not None:
                raise UnreadableError("it is not a .pdiparams, so leave out program")
            return _read_with_keys(reader, keep_name_table)
        _check_is_stream(start)
        streams = []
        while reader.left:
            streams.append(read_stream(reader))
        if program is not None:
            return name_streams(streams, shapes)
        return streams if len(streams) > 1 or Path(path).suffix == ".pdiparams" else streams[0]


@contextmanager
def _reading(path: str | os.PathLike[str]) -> Iterator[Reader]:
    """Open a file, and add its name to whatever is wrong with it."""
    with open(os.fspath(path), "rb") as file:
        try:
            reader = Reader(file)
            if not reader.size:
                raise UnreadableError("it is empty")
            yield reader
        except UnreadableError as error:
            raise ValueError(f"load_paddle: cannot load {path}: {error}") from error.__cause__


def _read_with_keys(reader: Reader, keep_name_table: bool) -> object:
    # The length of its header may start with the byte that a pickle does.
    if is_safetensors(reader.peek(32)):
        return read_safetensors(reader)
    found = read_pickle(reader, keep_name_table=keep_name_table)
    name = found.name if isinstance(found, Placeholder) else ""
    if name.startswith("paddle.distributed.") and name.endswith(".Metadata"):
        raise UnreadableError(
            "it is the metadata of a distributed checkpoint, and has no tensors. Each .distcp file "
            "beside it loads, and has the shards of one rank."
        )
    return found


def _check_is_stream(start: bytes) -> None:
    if is_program(start):
        raise UnreadableError(
            "it is a program, and has no tensors. Load the .pdiparams beside it, and give this "
            "file as program=."
        )
    if not VERSION.startswith(start[: len(VERSION)]):
        raise UnreadableError(
            "it is neither a pickle nor safetensors nor a tensor stream of Paddle's. It starts "
            f"with {start!r}."
        )
