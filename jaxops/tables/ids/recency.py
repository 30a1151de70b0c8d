"""Least-recently-used eviction: finding the seats that have been idle for longest.

A seat's *rank* is ``last_seen << 32 | seat``, as a uint64. Using a seat only ever raises its rank.
So a sorted queue of the lowest ranks stays valid for many calls, provided that seats which have
been used since it was built are skipped. While one queue is consumed, an incremental scan builds
the next, so that no single call pays for a pass over all the seats. The queue and the scan affect
no result, so they are not saved.
"""

import numpy as np

from jaxops.tables.ids.journal import Journal

FREE = 0
_SAMPLES = 2**12
_CHUNK = 2**16
_QUEUED_ONE_IN = 16


class Recency:
    """The seats in use, in order of rank. ``last_seen`` may only be set to ``now`` or `FREE`."""

    def __init__(self, last_seen: np.ndarray) -> None:
        self.last_seen = last_seen
        self._queue = np.empty(0, np.int32)
        self._passed = 0
        self._latest_queued = FREE
        self._scan: _Scan | None = None

    def use_idlest(self, count: int, now: int, journal: Journal) -> np.ndarray:
        """Mark the ``count`` least recently used seats as seen ``now``, and return them."""
        seats, taken = np.empty(count, np.intp), 0
        while taken < count:
            wanted = count - taken
            if self._passed == self._queue.size:
                self._refill(wanted, now)
            front = self._queue[self._passed :][: wanted + wanted // 4 + 64].astype(np.intp)
            seen = self.last_seen.take(front)
            idle = ((seen <= self._latest_queued) & (seen != FREE)).nonzero()[0][:wanted]
            self._passed += int(idle[-1]) + 1 if idle.size == wanted else front.size
            seats[taken : taken + idle.size] = found = front.take(idle)
            journal.write(self.last_seen, found, now)
            taken += idle.size
        if self._scan and self._queue.size:
            self._scan.advance(self.last_seen.size * self._passed // self._queue.size)
        return seats

    def _refill(self, wanted: int, now: int) -> None:
        ranks = self._scan.finish() if self._scan else np.empty(0, np.uint64)
        self._queue, self._passed = ranks.astype(np.int32), 0
        lowest_left = int(ranks[-1]) + 1 if ranks.size else (FREE + 1) << 32
        self._latest_queued = (lowest_left - 1) >> 32

        capacity = self.last_seen.size
        size = max(2 * wanted, capacity // _QUEUED_ONE_IN, 256)
        sample = np.sort(self.last_seen[:: capacity // _SAMPLES + 1])
        place = np.count_nonzero(sample == FREE) + (ranks.size + size) * sample.size // capacity
        guess = int(sample[place]) if place < sample.size else now
        self._scan = _Scan(self.last_seen, lowest_left, min(guess, now - 1), size)


class _Scan:
    """An incremental search for about ``size`` ranks from ``lowest``, seen by time ``latest``."""

    def __init__(self, last_seen: np.ndarray, lowest: int, latest: int, size: int) -> None:
        self._last_seen, self._lowest, self._latest, self._size = last_seen, lowest, latest, size
        self._found: list[np.ndarray] = []
        self._start = self._count = 0

    def advance(self, end: int) -> None:
        while min(self._start + _CHUNK, self._last_seen.size) <= end > self._start:
            chunk = self._last_seen[self._start : self._start + _CHUNK]
            # Any number of seats may tie at the latest time, and the first of them are enough.
            bound = self._latest + (self._count < self._size)
            seats = (chunk < bound).nonzero()[0]
            ranks = chunk.take(seats).astype(np.uint64) << np.uint64(32)
            ranks |= (seats + self._start).view(np.uint64)
            self._found.append(ranks.compress(ranks >= self._lowest))
            self._count += self._found[-1].size
            self._start += chunk.size

    def finish(self) -> np.ndarray:
        self.advance(self._last_seen.size)
        ranks = np.concatenate(self._found)
        ranks.sort()
        return ranks[: 2 * self._size]
