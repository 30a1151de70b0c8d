"""Which row of the table each seat of a vocabulary is.

Inside a vocabulary, ids have *seats*, and a new id takes the lowest that is free. The seats go
round the table's shards in turn. With one shard, a seat is the row of the same number.
"""

from typing import NamedTuple

import numpy as np


class Layout(NamedTuple):
    capacity: int
    shards: int

    @property
    def height(self) -> int:
        return self.shards * self._shard_height

    @property
    def seats(self) -> int:
        """Every row but the last. Any may be in use, though only ``capacity`` at once."""
        return self.height - 1

    @property
    def _shard_height(self) -> int:
        return self.capacity // self.shards + 1

    def rows_of(self, seats: np.ndarray) -> np.ndarray:
        """int32 rows, with -1 for a seat of -1."""
        if self.shards > 1:
            place, shard = np.divmod(seats, self.shards)
            seats = np.where(seats < 0, -1, shard * self._shard_height + place)
        return seats.astype(np.int32)

    def seats_of(self, rows: np.ndarray) -> np.ndarray:
        shard, place = np.divmod(rows, self._shard_height)
        return place * self.shards + shard


class Move(NamedTuple):
    """Takes the entries of an array from ``old`` seats to ``new`` ones, among ``seats`` zeros."""

    old: np.ndarray
    new: np.ndarray
    seats: int

    def __call__(self, array: np.ndarray) -> np.ndarray:
        moved = np.zeros(self.seats, array.dtype)
        moved[self.new] = array.take(self.old)
        return moved
