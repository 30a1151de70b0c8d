"""A bounded set of ids, each in its own seat, which evicts old ids to admit new ones."""

import numpy as np

from jaxops._frontend.raw_ids import Keys, Kind
from jaxops.tables.ids.frequency import Frequency
from jaxops.tables.ids.index import Index
from jaxops.tables.ids.journal import Journal
from jaxops.tables.ids.layout import Move
from jaxops.tables.ids.recency import FREE, Recency


class Roster:
    """A bounded set of ids. Only the attributes below affect results, and the rest are caches.

    The attributes change only through a `Journal`.

    Attributes:
        capacity: The largest number of ids that it holds. There may be more seats than that.
        keys: The id of each seat.
        last_seen: For each seat, the number of the last call whose batch had its id, or `FREE`.
        frequency: The policy for eviction by frequency. If None, the least recently seen id goes.
    """

    def __init__(
        self, capacity: int, keys: Keys, last_seen: np.ndarray, frequency: Frequency | None = None
    ) -> None:
        self.capacity, self.keys, self.last_seen = capacity, keys, last_seen
        self.frequency = frequency
        self.reindex()

    @classmethod
    def empty(
        cls, kind: Kind, capacity: int, seats: int, *, by_frequency: bool = False
    ) -> "Roster":
        frequency = Frequency.empty(seats) if by_frequency else None
        return cls(capacity, Keys.blank(kind, seats), np.full(seats, FREE, np.uint32), frequency)

    def reindex(self) -> None:
        """Rebuild the hash table, the eviction queues and the other caches from the attributes."""
        seats = self.seats_in_use()
        self.size, self._no_free_seat_below = seats.size, 0
        self._index, self._recency = Index(self.keys), Recency(self.last_seen)
        self._index.add(seats, self.keys.codes.take(seats))
        if self.frequency:
            self.frequency.forget_queue()

    def seats_in_use(self) -> np.ndarray:
        return np.flatnonzero(self.last_seen)

    def find(self, keys: Keys) -> np.ndarray:
        """The seat of each id, or -1."""
        return self._index.find(keys)

    def touch(self, seats: np.ndarray, now: int, journal: Journal) -> None:
        journal.write(self.last_seen, seats, now)
        if self.frequency:
            self.frequency.count(seats, journal)

    def admit(
        self, keys: Keys, uses: np.ndarray, now: int, journal: Journal
    ) -> tuple[np.ndarray, Keys]:
        """Give seats to distinct new ids, and return those seats and the evicted ids.

        Requires at least ``len(keys)`` seats that are free within ``capacity``, or are in use with
        ``last_seen < now``.
        """
        free = self._use_free_seats(min(len(keys), self.capacity - self.size), now, journal)
        if self.frequency:
            lost = self.frequency.use_poorest(len(keys) - free.size, self.last_seen, now, journal)
        else:
            lost = self._recency.use_idlest(len(keys) - free.size, now, journal)
        evicted, seats = self.keys.take(lost), np.concatenate([free, lost])
        self._index.remove(lost, evicted.codes)
        self._write_keys(seats, keys, journal)
        self._index.add(seats, keys.codes)
        if self.frequency:
            self.frequency.set_uses(seats, uses, journal)
        return seats, evicted

    def free(self, seats: np.ndarray, journal: Journal) -> Keys:
        """Free distinct seats that are in use, and return the ids that had them."""
        evicted = self.keys.take(seats)
        journal.write(self.last_seen, seats, FREE)
        self._index.remove(seats, evicted.codes)
        self._write_keys(seats, Keys.blank(self.keys.kind, seats.size), journal)
        self.size -= seats.size
        self._no_free_seat_below = int(seats.min(initial=self._no_free_seat_below))
        return evicted

    def turn_back(self, calls: int, journal: Journal) -> None:
        """Subtract ``calls`` from ``last_seen`` of each seat in use, stopping at 1."""
        seats = self.seats_in_use()
        times = np.maximum(self.last_seen.take(seats), calls + 1) - calls
        journal.write(self.last_seen, seats, times)
        self.reindex()

    def moved(self, move: Move, capacity: int) -> "Roster":
        """A copy, in which the ids have other seats."""
        keys = Keys(self.keys.kind, move(self.keys.codes), move(self.keys.details))
        old = self.frequency
        frequency = old and Frequency(move(old.uses), move(old.credits))
        return Roster(capacity, keys, move(self.last_seen), frequency)

    def _use_free_seats(self, count: int, now: int, journal: Journal) -> np.ndarray:
        """Mark the ``count`` lowest free seats as seen ``now``, and return them."""
        start, window, seats = self._no_free_seat_below, count, np.empty(0, np.intp)
        while seats.size < count:
            seats = (self.last_seen[start : start + window] == FREE).nonzero()[0][:count] + start
            window *= 4
        if count:
            journal.write(self.last_seen, seats, now)
            self.size, self._no_free_seat_below = self.size + count, int(seats[-1]) + 1
        return seats

    def _write_keys(self, seats: np.ndarray, keys: Keys, journal: Journal) -> None:
        journal.write(self.keys.codes, seats, keys.codes)
        journal.write(self.keys.details, seats, keys.details)
