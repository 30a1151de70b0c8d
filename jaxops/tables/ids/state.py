"""The mutable state of a vocabulary, and the operations on it."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxops._frontend.raw_ids import Keys, Kind, digest
from jaxops.tables.ids.claims import make_tags
from jaxops.tables.ids.index import distinct
from jaxops.tables.ids.journal import Journal
from jaxops.tables.ids.layout import Layout, Move
from jaxops.tables.ids.recency import FREE
from jaxops.tables.ids.returned_ids import Extremes, as_ids
from jaxops.tables.ids.roster import Roster

LAST_CALL = 2**32 - 1
NO_IDS = Keys.blank(Kind.INTEGERS, 0)


def waiting_capacity(capacity: int, min_count: int) -> int:
    """How many ids without a row can be counted. At least 1, since Orbax refuses empty arrays."""
    return max(capacity, 1024) if min_count > 1 else 1


class Seated(NamedTuple):
    """The result of `State.seat`: each id's seat or -1, the newly taken seats, and evicted ids."""

    seats: np.ndarray
    taken: np.ndarray
    evicted: Keys


@dataclasses.dataclass
class State:
    """The ids that have rows, and the ids that are still being counted towards ``min_count``.

    Every change goes through ``journal``, so that an interrupted call can be undone.

    Attributes:
        layout: The capacity and the shards.
        min_count: As for a `Vocabulary`.
        kind: Whether the ids are integers, strings or bytes. None until the first id is seen.
        clock: The number of batches so far.
        owners: The ids that have rows.
        inherits: For each seat of ``owners``, the flag *inherits* that `claims` describes.
        waiting: The ids that have been seen fewer than ``min_count`` times.
        counts: For each seat of ``waiting``, how many times its id has been seen.
    """

    layout: Layout
    min_count: int
    kind: Kind | None
    clock: int
    owners: Roster
    inherits: np.ndarray
    waiting: Roster
    counts: np.ndarray

    def __post_init__(self) -> None:
        self.journal = Journal()
        self.extremes = Extremes.of(self.owners.keys)
        # For texts, the digest of each seat's id, or 0 until a claim needs it.
        self._digests: np.ndarray | None = None

    @classmethod
    def empty(
        cls, layout: Layout, min_count: int, by_frequency: bool, kind: Kind | None = None
    ) -> "State":
        room, blank = waiting_capacity(layout.capacity, min_count), kind or Kind.INTEGERS
        owners = Roster.empty(blank, layout.capacity, layout.seats, by_frequency=by_frequency)
        waiting, counts = Roster.empty(blank, room, room), np.zeros(room, np.uint32)
        inherits = np.zeros(layout.seats, bool)
        return cls(layout, min_count, kind, 0, owners, inherits, waiting, counts)

    def undo_unfinished_call(self) -> None:
        if self.journal.is_open:
            self.journal.undo()
            self.owners.reindex()
            self.waiting.reindex()
            self._digests = None
            self.journal.close()

    def find(self, op: str, keys: Keys) -> np.ndarray:
        """The seat of each id, or -1."""
        if self.kind is None or not len(keys):
            return np.full(len(keys), -1)
        if keys.kind is not self.kind:
            raise TypeError(
                f"{op}: ids must be of one kind, got {keys.kind.plural} for a vocabulary of "
                f"{self.kind.plural}"
            )
        return self.owners.find(keys)

    def seat(self, op: str, keys: Keys, *, inherits: bool) -> Seated:
        """Find the seats of a batch, and give a seat to each new id that reaches ``min_count``."""
        seats = self.find(op, keys)
        unknown = (seats < 0).nonzero()[0]
        if not unknown.size:
            self._tick()
            self.owners.touch(seats, self.clock, self.journal)
            return Seated(seats, unknown, NO_IDS)
        known = seats.compress(seats >= 0)
        newcomers, places = distinct(keys.take(unknown))
        self._check_room(op, known, len(newcomers))

        self._tick()
        self._settle_kind(keys.kind)
        self.owners.touch(known, self.clock, self.journal)
        uses = np.bincount(places)
        if self.min_count == 1:
            taken, evicted = self._admit(newcomers, uses, inherits)
            given = taken
        else:
            ready = self._count(newcomers, uses.copy())
            taken, evicted = self._admit(newcomers.take(ready), uses.take(ready), inherits)
            given = np.full(len(newcomers), -1)
            given[ready] = taken
        seats[unknown] = given.take(places)
        return Seated(seats, taken, evicted)

    def tags(self, keys: Keys, seats: np.ndarray) -> np.ndarray:
        """The tags of claims for these ids and seats. The tag for a seat of -1 is meaningless."""
        inherits = self.inherits.take(seats)
        if keys.kind is Kind.INTEGERS:
            return make_tags(keys.codes, keys.details, inherits)
        if self._digests is None:
            self._digests = np.zeros(self.layout.seats, np.uint64)
        missing = np.unique(seats[(seats >= 0) & (self._digests.take(seats) == 0)])
        texts = self.owners.keys.details.take(missing).tolist()
        self._digests[missing] = np.fromiter(map(digest, texts), np.uint64, missing.size)
        return make_tags(self._digests.take(seats), np.zeros(1, bool), inherits)

    def start_with(self, op: str, keys: Keys) -> None:
        """Give the ids the first rows of an empty state, in order."""
        unique, places = distinct(keys)
        if (repeats := np.flatnonzero(places != np.arange(len(keys)))).size:
            repeated = as_ids(keys.take(repeats[:1]), Extremes.of(keys)).tolist()[0]
            raise ValueError(f"{op}: ids must be distinct, got {repeated!r} twice")
        self._check_room(op, repeats, len(unique))
        if len(keys):
            self._tick()
            self._settle_kind(keys.kind)
            seats, _ = self._admit(keys, np.ones_like(places), inherits=True)
            move = Move(seats, self.layout.seats_of(places), self.layout.seats)
            self.owners = self.owners.moved(move, self.layout.capacity)
            self.inherits = move(self.inherits)

    def seats_of(self, op: str, rows: np.ndarray) -> np.ndarray:
        """The seat of each row that has an owner, and -1 for the others."""
        height = self.layout.height
        if (outside := rows[(rows < -1) | (rows >= height)]).size:
            raise ValueError(f"{op}: rows must be from -1 to {height - 1}, got {outside[0]}")
        seats = self.layout.seats_of(rows.astype(np.int64) % height)
        is_owned = (seats < self.layout.seats) & (
            self.owners.last_seen.take(seats, mode="clip") != FREE
        )
        return np.where(is_owned, seats, -1)

    def as_ids(self, keys: Keys) -> np.ndarray:
        """Convert keys to ids. The dtype depends on the vocabulary, so results can be joined."""
        return as_ids(keys if len(keys) else Keys.blank(self.owners.keys.kind, 0), self.extremes)

    def idle_seats(self, calls: int) -> np.ndarray:
        """The seats in use whose ids were in none of the last ``calls`` batches."""
        last_seen = self.owners.last_seen
        return np.flatnonzero((last_seen != FREE) & (last_seen <= max(self.clock - calls, 0)))

    def forget_waiting(self, keys: Keys) -> None:
        if self.waiting.size and len(keys):
            seats = self.waiting.find(keys)
            seats = np.unique(seats[seats >= 0])
            self.waiting.free(seats, self.journal)
            self.journal.write(self.counts, seats, 0)

    def copy(self, layout: Layout, seats: np.ndarray) -> "State":
        """A state of this layout, in which only the ids in ``seats`` still have their rows."""
        capacity = layout.capacity
        move = Move(seats, layout.seats_of(self.layout.rows_of(seats)), layout.seats)
        room, in_use = waiting_capacity(capacity, self.min_count), self.waiting.seats_in_use()
        stay = Move(in_use, in_use, room)
        return dataclasses.replace(
            self,
            layout=layout,
            owners=self.owners.moved(move, capacity),
            inherits=move(self.inherits),
            waiting=self.waiting.moved(stay, room),
            counts=stay(self.counts),
        )

    def become(self, other: "State") -> None:
        for name in ("layout", "owners", "inherits", "waiting", "counts"):
            self.journal.set(self, name, getattr(other, name))
        self._digests = None

    def _check_room(self, op: str, known: np.ndarray, newcomers: int) -> None:
        capacity = self.owners.capacity
        if known.size + newcomers <= capacity:
            return
        if (count := np.unique(known).size + newcomers) > capacity:
            raise ValueError(
                f"{op}: the batch has {count} distinct ids, more than the vocabulary's capacity "
                f"of {capacity}"
            )

    def _tick(self) -> None:
        if self.clock == LAST_CALL:
            # Shift all times back before the 32-bit clock overflows. Only ids that have been idle
            # for 2**31 calls lose their order.
            self.owners.turn_back(2**31, self.journal)
            self.waiting.turn_back(2**31, self.journal)
            self.journal.set(self, "clock", self.clock - 2**31)
        self.journal.set(self, "clock", self.clock + 1)

    def _settle_kind(self, kind: Kind) -> None:
        if self.kind is None:
            if kind is not Kind.INTEGERS:
                self.become(
                    State.empty(self.layout, self.min_count, bool(self.owners.frequency), kind)
                )
            self.journal.set(self, "kind", kind)

    def _admit(self, keys: Keys, uses: np.ndarray, inherits: bool) -> tuple[np.ndarray, Keys]:
        seats, evicted = self.owners.admit(keys, uses, self.clock, self.journal)
        self.journal.write(self.inherits, seats, inherits)
        self.journal.set(self, "extremes", self.extremes | Extremes.of(keys))
        if self._digests is not None:
            self._digests[seats] = 0
        return seats, evicted

    def _count(self, keys: Keys, sightings: np.ndarray) -> np.ndarray:
        """Count distinct ids that have no row. Return the indices of those at ``min_count``."""
        journal, places = self.journal, self.waiting.find(keys)
        is_waiting = places >= 0
        old = is_waiting.nonzero()[0]
        old_places = places.take(old)
        sightings[old] += self.counts.take(old_places)
        is_ready = sightings >= self.min_count
        # An id that gets a row keeps its seat in `waiting` until another id needs it, but its count
        # restarts from 0.
        sightings *= ~is_ready
        journal.write(self.counts, old_places, sightings.take(old))
        self.waiting.touch(old_places, self.clock, journal)
        new = (~(is_waiting | is_ready)).nonzero()[0]
        counts = sightings.take(new)
        new_places, _ = self.waiting.admit(keys.take(new), counts, self.clock, journal)
        journal.write(self.counts, new_places, counts)
        return is_ready.nonzero()[0]
