"""Mapping between the seats of a vocabulary and the rows of its table.

A *seat* is an index into a vocabulary's arrays, and a new id takes the lowest free seat. Seats are
assigned to the table's shards in round-robin order. With one shard, seat ``i`` is row ``i``.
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
        """The number of seats: one for each row but the last. At most ``capacity`` are in use."""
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
    """Copies ``array[old]`` to the positions ``new`` of a zero array of length ``seats``."""

    old: np.ndarray
    new: np.ndarray
    seats: int

    def __call__(self, array: np.ndarray) -> np.ndarray:
        moved = np.zeros(self.seats, array.dtype)
        moved[self.new] = array.take(self.old)
        return moved
