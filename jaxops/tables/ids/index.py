"""A hash table that NumPy searches and edits a batch at a time.

Each bucket is a chain, so a removal leaves nothing behind and nothing is ever rehashed. Every loop
takes one step along all the chains of a batch, and goes on with the few that are not finished.
No result depends on which bucket an id is in. ``take`` and ``compress`` are faster than indexing,
and ``mode="wrap"``, though nothing wraps, is the fastest where most reads miss the cache.
"""

import secrets

import numpy as np

from jaxops._frontend.raw_ids import Keys, Kind

_BUCKETS_FOR_EACH_ROW = 3
_END = -1
# Whoever chooses the ids cannot aim them at one bucket.
_SALT = np.uint64(secrets.randbits(64))


class Index:
    """The id of each row, and the row of each id."""

    def __init__(self, kind: Kind, capacity: int) -> None:
        self.keys = Keys.blank(kind, capacity)
        # The row that follows each row in its chain, and then the first row of each bucket.
        self._links = np.full((1 + _BUCKETS_FOR_EACH_ROW) * capacity, _END, np.int32)

    def find(self, keys: Keys) -> np.ndarray:
        """The row of each id, or -1."""
        found = self._follow(self._heads(keys.codes), keys.codes)
        pending = (found != _END).nonzero()[0]
        while pending.size:
            rows = found.take(pending)
            wrong = (self.keys.details.take(rows) != keys.details.take(pending)).nonzero()[0]
            if not wrong.size:
                break
            pending = pending.take(wrong)
            found[pending] = rows = self._follow(rows.take(wrong), keys.codes.take(pending))
            pending = pending.compress(rows != _END)
        return found

    def add(self, rows: np.ndarray, keys: Keys) -> None:
        """Put ids that are distinct and absent in rows that are free."""
        self.keys.put(rows, keys)
        links, heads = self._links, self._heads(keys.codes)
        while rows.size:
            links[rows] = links.take(heads, mode="wrap")
            links[heads] = rows
            # Of several rows for one bucket, one was written last. The others try again.
            lost = (links.take(heads) != rows).nonzero()[0]
            rows, heads = rows.take(lost), heads.take(lost)

    def remove(self, rows: np.ndarray) -> None:
        """Free rows that are distinct and in use."""
        links, cursors = self._links, self._heads(self.keys.codes.take(rows))
        if self.keys.kind is not Kind.INTEGERS:
            self.keys.details[rows] = None
        while rows.size:
            met = links.take(cursors, mode="wrap")
            is_met = met == rows
            done, rest = is_met.nonzero()[0], (~is_met).nonzero()[0]
            links[cursors.take(done)] = links.take(rows.take(done))
            rows, cursors, met = rows.take(rest), cursors.take(rest), met.take(rest)
            # The cursors of one chain move together, and wait where a row has just been cut out.
            cursors = np.where(links.take(cursors) == met, met, cursors)

    def _follow(self, starts: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """For each of these links, the first row after it that has this code, or -1."""
        found = self._links.take(starts, mode="wrap").astype(np.intp)
        pending = (found != _END).nonzero()[0]
        while pending.size:
            rows = found.take(pending)
            wrong = (self.keys.codes.take(rows, mode="wrap") != codes.take(pending)).nonzero()[0]
            pending = pending.take(wrong)
            found[pending] = following = self._links.take(rows.take(wrong), mode="wrap")
            pending = pending.compress(following != _END)
        return found

    def _heads(self, codes: np.ndarray) -> np.ndarray:
        """Where in the links each id's chain starts."""
        capacity = len(self.keys)
        heads = _buckets(codes, _BUCKETS_FOR_EACH_ROW * capacity)
        heads += capacity
        return heads


def distinct(keys: Keys) -> tuple[Keys, np.ndarray]:
    """The distinct ids in order of appearance, and the place of each id among them."""
    positions = np.arange(len(keys))
    firsts = positions.copy()
    pending, codes = positions, keys.codes
    while pending.size:
        # Each id is compared with the earliest that has its hash. The few that differ try again.
        pending, guesses = _after_the_earliest(pending, _buckets(codes, 2**31))
        is_repeat = keys.take(guesses).equals(keys.take(pending))
        firsts[pending.compress(is_repeat)] = guesses.compress(is_repeat)
        pending = pending.compress(~is_repeat)
        codes = keys.codes.take(pending)
    kept = (firsts == positions).nonzero()[0]
    places = np.empty_like(positions)
    places[kept] = positions[: kept.size]
    return keys.take(kept), places.take(firsts)


def _after_the_earliest(positions: np.ndarray, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions whose hash also comes earlier, and for each the earliest that has it."""
    pairs = hashes << 32 | positions
    pairs.sort()  # several times as fast as a stable argsort
    hashes = pairs >> 32
    later = (hashes[1:] == hashes[:-1]).nonzero()[0] + 1
    begins_run = np.ones(later.size, bool)
    begins_run[1:] = later[1:] != later[:-1] + 1
    earliest = np.maximum.accumulate((later - 1) * begins_run)
    return pairs.take(later) & 0xFFFFFFFF, pairs.take(earliest) & 0xFFFFFFFF


def _buckets(codes: np.ndarray, count: int) -> np.ndarray:
    """Numbers below ``count``, evenly spread whatever pattern the codes have."""
    mixed = codes ^ _SALT
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(32)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed >>= np.uint64(33)
    mixed *= np.uint64(count)
    mixed >>= np.uint64(31)
    return mixed.view(np.int64)
