"""When each row was last used, and which have been idle for longest."""

import numpy as np

FREE = 0
_SAMPLES = 2**12
_CHUNK = 2**16
# One scan of the rows queues about one in so many of them.
_QUEUED_ONE_IN = 64


class Recency:
    """The rows in order of their last use, and then of their numbers. Free rows come first.

    Use only moves a row to the back. So the front of the order, once found, stays right for many
    calls if the rows that have been used since are skipped. That queue changes no result.
    """

    def __init__(self, capacity: int) -> None:
        self.last_seen = np.full(capacity, FREE, np.uint32)
        self._queue = np.empty(0, np.int32)
        self._latest_queued = FREE

    def rewrite(self, rows: np.ndarray, times: np.ndarray | int) -> None:
        """Set times that may be in the past. The present can be written to `last_seen` itself."""
        self.last_seen[rows] = times
        self._queue = np.empty(0, np.int32)

    def use_idlest(self, count: int, now: int) -> tuple[np.ndarray, np.ndarray]:
        """Use ``count`` rows that have not been used ``now``. Give them, and their old times."""
        rows, times = np.empty(count, np.intp), np.empty(count, np.uint32)
        taken = 0
        while taken < count:
            wanted = count - taken
            if not self._queue.size:
                self._refill(wanted, now)
            front = self._queue[: 2 * wanted + 64].astype(np.intp)
            seen = self.last_seen.take(front)
            idle = (seen <= self._latest_queued).nonzero()[0][:wanted]
            self._queue = self._queue[idle[-1] + 1 if idle.size == wanted else front.size :]
            part = slice(taken, taken + idle.size)
            rows[part], times[part] = front.take(idle), seen.take(idle)
            self.last_seen[rows[part]] = now
            taken = part.stop
        return rows, times

    def _refill(self, wanted: int, now: int) -> None:
        capacity = self.last_seen.size
        size = max(4 * wanted, capacity // _QUEUED_ONE_IN, 256)
        sample = np.sort(self.last_seen[:: capacity // _SAMPLES + 1])
        guess = int(sample[min(size * sample.size // capacity, sample.size - 1)])
        self._latest_queued = min(guess, now - 1)
        rows = self._seen_by(self._latest_queued, size)
        order = self.last_seen.take(rows).astype(np.uint64) << np.uint64(32) | rows.view(np.uint64)
        order.sort()
        self._queue = order[: 2 * size].astype(np.int32)

    def _seen_by(self, time: int, enough: int) -> np.ndarray:
        """All the rows last used before ``time``, and the first of those last used at it."""
        parts, count = [], 0
        for start in range(0, self.last_seen.size, _CHUNK):
            chunk = self.last_seen[start : start + _CHUNK]
            parts.append(start + (chunk <= time if count < enough else chunk < time).nonzero()[0])
            count += parts[-1].size
        return np.concatenate(parts)
