"""Undoing a change that was interrupted halfway, as by Ctrl-C."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np


class Journal:
    """An undo log, which records the old value before each write."""

    def __init__(self) -> None:
        self._overwritten: list[tuple[Callable[..., None], Any, Any, Any]] = []

    def note(self, array: np.ndarray, positions: np.ndarray) -> None:
        """Record ``array[positions]`` before a write that the caller makes itself."""
        self._overwritten.append((operator.setitem, array, positions, array.take(positions)))

    def write(self, array: np.ndarray, positions: np.ndarray, values: Any) -> None:
        self.note(array, positions)
        array[positions] = values

    def set(self, owner: object, name: str, value: object) -> None:
        self._overwritten.append((setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    @property
    def is_open(self) -> bool:
        """Whether something has been written since the last `close`."""
        return bool(self._overwritten)

    def undo(self) -> None:
        """Put back all that was overwritten. If this is interrupted too, it can be called again."""
        for put, owner, place, old in reversed(self._overwritten):
            put(owner, place, old)

    def close(self) -> None:
        self._overwritten = []
