"""A hash table that NumPy searches and edits a batch at a time.

It uses separate chaining, so a removal leaves no tombstone and nothing is ever rehashed. Each
iteration of a loop follows one link of every chain of the batch, and the next iteration continues
with the few chains that are unfinished. No result depends on which bucket an id is in.

``take`` and ``compress`` are used because they are faster than indexing. ``mode="wrap"`` never
wraps here, but is the fastest mode when most reads miss the cache.
"""

import secrets

import numpy as np

from jaxops._frontend.raw_ids import Keys

_BUCKETS_FOR_EACH_SEAT = 3
_END = -1
# The random salt stops an adversary from choosing ids that collide. These constants are arrays
# because NumPy computes faster with arrays than with scalars.
_SALT, _FIRST, _SECOND, _31, _32, _33 = (
    np.array(x, np.uint64)
    for x in (secrets.randbits(64), 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 31, 32, 33)
)


class Index:
    """A map from id to seat. ``keys`` has the id of each seat, and the `Roster` writes to it."""

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        # The seat that follows each seat in its chain, and then the first seat of each bucket.
        self._links = np.full((1 + _BUCKETS_FOR_EACH_SEAT) * len(keys), _END, np.int32)

    def find(self, keys: Keys) -> np.ndarray:
        """The seat of each id, or -1."""
        found = self._follow(self._heads(keys.codes), keys.codes)
        pending = (found != _END).nonzero()[0]
        while pending.size:
            seats = found.take(pending)
            wrong = (self.keys.details.take(seats) != keys.details.take(pending)).nonzero()[0]
            if not wrong.size:
                break
            pending = pending.take(wrong)
            found[pending] = seats = self._follow(seats.take(wrong), keys.codes.take(pending))
            pending = pending.compress(seats != _END)
        return found

    def add(self, seats: np.ndarray, codes: np.ndarray) -> None:
        """Link seats that were free, and have just got distinct ids with these codes."""
        links, heads = self._links, self._heads(codes)
        while seats.size:
            links[seats] = links.take(heads, mode="wrap")
            links[heads] = seats
            # Of several seats for one bucket, one was written last. The others try again.
            lost = (links.take(heads) != seats).nonzero()[0]
            seats, heads = seats.take(lost), heads.take(lost)

    def remove(self, seats: np.ndarray, codes: np.ndarray) -> None:
        """Unlink distinct seats, whose ids had these codes."""
        links, cursors = self._links, self._heads(codes)
        while seats.size:
            met = links.take(cursors, mode="wrap")
            is_met = met == seats
            done, rest = is_met.nonzero()[0], (~is_met).nonzero()[0]
            links[cursors.take(done)] = links.take(seats.take(done))
            seats, cursors, met = seats.take(rest), cursors.take(rest), met.take(rest)
            # The cursors of one chain move together, and wait where a seat has just been cut out.
            cursors = np.where(links.take(cursors) == met, met, cursors)

    def _follow(self, starts: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """For each of these links, the first seat after it that has this code, or -1."""
        found = self._links.take(starts, mode="wrap").astype(np.intp)
        pending = (found != _END).nonzero()[0]
        while pending.size:
            seats = found.take(pending)
            wrong = (self.keys.codes.take(seats, mode="wrap") != codes.take(pending)).nonzero()[0]
            pending = pending.take(wrong)
            found[pending] = following = self._links.take(seats.take(wrong), mode="wrap")
            pending = pending.compress(following != _END)
        return found

    def _heads(self, codes: np.ndarray) -> np.ndarray:
        """Where in the links each id's chain starts."""
        capacity = len(self.keys)
        heads = _buckets(codes, _BUCKETS_FOR_EACH_SEAT * capacity)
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
    mixed *= _FIRST
    mixed ^= mixed >> _32
    mixed *= _SECOND
    mixed >>= _33
    mixed *= count
    mixed >>= _31
    return mixed.view(np.int64)
