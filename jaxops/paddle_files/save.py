"""Saving a file for Paddle, whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from jaxops.paddle_files.pickles import write_pickle
from jaxops.paddle_files.streams import write_stream


def save_paddle(
    obj: object, path: str | os.PathLike[str], *, use_binary_format: bool = False
) -> None:
    """Write a file that Paddle loads. If that fails, a file already at ``path`` stays as it was.

    Args:
        obj: A dict, list or tuple becomes a pickle. It may nest, and hold arrays, numbers, strings
            and None; named tuples become plain ones. A `DenseTensor`, a `SelectedRows` or an array
            becomes a binary stream, with its LoD and without its empty slots.
        path: The file. Missing folders are made.
        use_binary_format: Whether a list becomes one stream after another, in place of a pickle.
            It always does in a file named ``*.pdiparams``.

    Raises:
        OSError: If the file cannot be written.
        TypeError: If ``obj`` holds something that the format does not: a dtype such as uint32,
            a `Placeholder` or another kind of object, or in a pickle a `SelectedRows` or float8.
        ValueError: If a pickle would lose a LoD, a tensor has more than nine axes or batch axes
            from ``vmap``, or there is no stream to write.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "model.pdparams")
        ...     jaxops.save_paddle({"linear.bias": jnp.ones(2)}, path)
        ...     jaxops.load_paddle(path)
        {'linear.bias': array([1., 1.], dtype=float32)}
    """
    path = Path(path)
    is_binary = use_binary_format or path.suffix == ".pdiparams"
    if isinstance(obj, Mapping | list | tuple) and not is_binary:
        with _replacing(path) as file:
            write_pickle(file, obj)
    else:
        streams = _named_streams(obj)
        with _replacing(path) as file:
            for name, x in streams.items():
                write_stream(file, name, x)


def _named_streams(obj: object) -> dict[str, object]:
    if isinstance(obj, Mapping):
        raise TypeError(
            "save_paddle: streams have no keys, so obj must be a list, got a dict. A .pdiparams "
            "has its tensors in the order of their sorted internal names, as load_paddle "
            "gives them."
        )
    if not isinstance(obj, list | tuple):
        return {"obj": obj}
    if not obj:
        raise ValueError("save_paddle: obj must have at least one tensor to stream, got none")
    return {f"obj[{i}]": x for i, x in enumerate(obj)}


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file beside ``path``, which takes its place once all of it is on the disk."""
    path = path.resolve()  # A link stays, and the file that it names is replaced.
    if path.exists() and not path.is_file():
        raise OSError(f"save_paddle: {path} is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".jaxops-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
