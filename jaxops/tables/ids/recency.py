"""When each row was last used, and which have been idle for longest.

A row's *rank* is the time of its last use and then its number, in one uint64. Use only ever raises
a rank. So a queue of the lowest ranks stays right for many calls, if the rows that have been used
since are skipped. While it lasts, a scan finds the next queue a little at a time, so that no call
pays for a pass over all the rows. Neither changes any result, so neither is saved.
"""

import numpy as np

FREE = 0
_SAMPLES = 2**12
_CHUNK = 2**16
_QUEUED_ONE_IN = 16


class Recency:
    """The rows in order of rank. Free rows come first."""

    def __init__(self, capacity: int) -> None:
        self.last_seen = np.full(capacity, FREE, np.uint32)
        self._forget_queue()

    def rewrite(self, rows: np.ndarray, times: np.ndarray | int) -> None:
        """Set times that may be in the past. The present can be written to `last_seen` itself."""
        self.last_seen[rows] = times
        self._forget_queue()

    def use_idlest(self, count: int, now: int) -> tuple[np.ndarray, np.ndarray]:
        """Use ``count`` rows that have not been used ``now``. Give them, and their old times."""
        rows, times = np.empty(count, np.intp), np.empty(count, np.uint32)
        taken = 0
        while taken < count:
            wanted = count - taken
            if self._passed == self._queue.size:
                self._refill(wanted, now)
            front = self._queue[self._passed :][: wanted + wanted // 4 + 64].astype(np.intp)
            seen = self.last_seen.take(front)
            idle = (seen <= self._latest_queued).nonzero()[0][:wanted]
            self._passed += int(idle[-1]) + 1 if idle.size == wanted else front.size
            part = slice(taken, taken + idle.size)
            rows[part], times[part] = front.take(idle), seen.take(idle)
            self.last_seen[rows[part]] = now
            taken = part.stop
        if self._scan and self._queue.size:
            self._scan.advance(self.last_seen.size * self._passed // self._queue.size)
        return rows, times

    def _forget_queue(self) -> None:
        self._queue = np.empty(0, np.int32)
        self._passed = 0
        self._latest_queued = FREE
        self._scan: _Scan | None = None

    def _refill(self, wanted: int, now: int) -> None:
        ranks = self._scan.finish() if self._scan else np.empty(0, np.uint64)
        self._queue, self._passed = ranks.astype(np.int32), 0
        lowest_left = int(ranks[-1]) + 1 if ranks.size else 0
        self._latest_queued = max(lowest_left - 1, 0) >> 32

        capacity = self.last_seen.size
        size = max(2 * wanted, capacity // _QUEUED_ONE_IN, 256)
        sample = np.sort(self.last_seen[:: capacity // _SAMPLES + 1])
        guess = int(sample[min((ranks.size + size) * sample.size // capacity, sample.size - 1)])
        self._scan = _Scan(self.last_seen, lowest_left, min(guess, now - 1), size)


class _Scan:
    """A search for about ``size`` ranks, from ``lowest`` up, with no time after ``latest``."""

    def __init__(self, last_seen: np.ndarray, lowest: int, latest: int, size: int) -> None:
        self._last_seen, self._lowest, self._latest, self._size = last_seen, lowest, latest, size
        self._found: list[np.ndarray] = []
        self._start = self._count = 0

    def advance(self, end: int) -> None:
        while min(self._start + _CHUNK, self._last_seen.size) <= end > self._start:
            chunk = self._last_seen[self._start : self._start + _CHUNK]
            # Any number of rows may tie at the latest time, and the first of them are enough.
            bound = self._latest + (self._count < self._size)
            rows = (chunk < bound).nonzero()[0]
            ranks = chunk.take(rows).astype(np.uint64) << np.uint64(32)
            ranks |= (rows + self._start).view(np.uint64)
            self._found.append(ranks.compress(ranks >= self._lowest))
            self._count += self._found[-1].size
            self._start += chunk.size

    def finish(self) -> np.ndarray:
        self.advance(self._last_seen.size)
        ranks = np.concatenate(self._found)
        ranks.sort()
        return ranks[: 2 * self._size]
