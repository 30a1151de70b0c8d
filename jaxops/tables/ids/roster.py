"""A bounded set of ids, each in a row of its own, where the idlest make way for new ones."""

from typing import NamedTuple

import numpy as np

from jaxops._frontend.raw_ids import Keys, Kind
from jaxops.tables.ids.index import Index
from jaxops.tables.ids.recency import FREE, Recency


class Entries(NamedTuple):
    """All that a roster knows: the rows in use, their ids, and when each was last seen."""

    rows: np.ndarray
    keys: Keys
    last_seen: np.ndarray


class Roster:
    def __init__(self, kind: Kind, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._index = Index(kind, capacity)
        self._recency = Recency(capacity)

    def find(self, keys: Keys) -> np.ndarray:
        """The row of each id, or -1."""
        return self._index.find(keys)

    def touch(self, rows: np.ndarray, now: int) -> None:
        self._recency.last_seen[rows] = now

    def admit(self, keys: Keys, now: int) -> np.ndarray:
        """Give distinct, absent ids the idlest rows. Enough must not have been touched ``now``."""
        rows, last_seen = self._recency.use_idlest(len(keys), now)
        free = int(np.count_nonzero(last_seen == FREE))
        self._index.remove(rows[free:])
        self._index.add(rows, keys)
        self.size += free
        return rows

    def evict(self, seen_by: int) -> np.ndarray:
        """Free the rows that have not been touched after the time ``seen_by``."""
        last_seen = self._recency.last_seen
        rows = np.flatnonzero((last_seen != FREE) & (last_seen <= seen_by))
        self._index.remove(rows)
        self._recency.rewrite(rows, FREE)
        self.size -= rows.size
        return rows

    def turn_back(self, calls: int) -> None:
        """Make every time earlier by ``calls``, or as early as a time can be."""
        rows, _, last_seen = self.entries()
        self._recency.rewrite(rows, np.maximum(last_seen, calls + 1) - calls)

    def entries(self) -> Entries:
        rows = np.flatnonzero(self._recency.last_seen)
        return Entries(rows, self._index.keys.take(rows), self._recency.last_seen.take(rows))

    @classmethod
    def of(cls, entries: Entries, capacity: int) -> "Roster":
        roster = cls(entries.keys.kind, capacity)
        roster._index.add(entries.rows, entries.keys)
        roster._recency.rewrite(entries.rows, entries.last_seen)
        roster.size = entries.rows.size
        return roster
