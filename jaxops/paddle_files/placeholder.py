"""What stands for an object that only a file's own code could rebuild."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False, repr=False)
class Placeholder:
    """An object of a pickle that `load_paddle` did not rebuild, with all that the file held of it.

    It does nothing, and `save_paddle` refuses it. Tensors inside it are NumPy arrays.

    Args:
        name: The class, or the function that would have made it, such as ``"argparse.Namespace"``.
        args: The arguments of that call. None if the file holds the class or function itself.
        kwargs: Its keyword arguments.
        state: What the object would have been given next: usually a dict of its attributes.
        elements: Its contents, if it was like a list.
        entries: Its contents, if it was like a dict.

    Example:
        >>> import argparse, pathlib, pickle, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "options.pd")
        ...     _ = path.write_bytes(pickle.dumps(argparse.Namespace(rate=0.1)))
        ...     options = jaxops.load_paddle(path)
        >>> options, options.state
        (<Placeholder for argparse.Namespace>, {'rate': 0.1})
    """

    name: str
    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    state: Any = None
    elements: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<Placeholder for {self.name}>"
