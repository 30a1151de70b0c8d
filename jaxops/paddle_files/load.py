"""Loading any of Paddle's files."""

import os
import pickle
from typing import Any

from jaxops.paddle_files.pickles import read_pickle
from jaxops.paddle_files.reader import Reader, UnreadableError
from jaxops.paddle_files.streams import VERSION, read_stream


def load_paddle(path: str | os.PathLike[str], *, keep_name_table: bool = False) -> Any:
    """Read a file that Paddle saved. It needs no Paddle, and never runs a file's code.

    The format is told from the contents, whatever the file's name.

    Args:
        path: A pickle from ``paddle.save``, such as a ``.pdparams`` or a ``.pdopt``; a binary
            stream from ``use_binary_format=True``; or an inference model's ``.pdiparams``.
        keep_name_table: Whether a state dict keeps its key ``"StructuredToParameterName@@"``. That
            maps the other keys to the internal names by which an optimizer's state knows them.

    Returns:
        For a pickle, its dict or list, with a NumPy array for each tensor. A tensor's uint16 is
        bfloat16, and a NumPy array that was saved beside tensors keeps its dtype. For a stream, a
        `DenseTensor` with its LoD or a `SelectedRows`, and for several streams in one file a list
        of them. Those hold JAX arrays, so without x64 their 64-bit elements are narrowed.

    Raises:
        OSError: If the file cannot be opened.
        ValueError: If it is empty, truncated, damaged or not Paddle's; if a pickle holds anything
            but arrays, numbers, text and plain containers; or if, without x64, a stream has a
            number that does not fit 32 bits.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "words.pdtensor")
        ...     jaxops.save_paddle(jaxops.DenseTensor.from_array([4, 5, 6], [[0, 1, 3]]), path)
        ...     jaxops.load_paddle(path)
        DenseTensor(int32[3], strides=(1,), offset=0, holder=int32[3], lod=[[0, 1, 3]])
    """
    with open(os.fspath(path), "rb") as file:
        try:
            return _read(Reader(file), keep_name_table)
        except UnreadableError as error:
            raise ValueError(f"load_paddle: cannot load {path}: {error}") from error.__cause__


def _read(reader: Reader, keep_name_table: bool) -> object:
    start = reader.peek(32)
    if not start:
        raise UnreadableError("it is empty")
    if start.startswith(pickle.PROTO):
        return read_pickle(reader, keep_name_table=keep_name_table)
    if not VERSION.startswith(start[: len(VERSION)]):
        raise UnreadableError(
            f"it is neither a pickle nor a tensor stream of Paddle's. It starts with {start!r}."
        )
    found = []
    while reader.left:
        found.append(read_stream(reader))
    return found[0] if len(found) == 1 else found
