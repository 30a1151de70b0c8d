"""What a vocabulary knows, and how a batch of ids changes it."""

import dataclasses

import numpy as np

from jaxops._frontend.raw_ids import Keys, Kind
from jaxops.tables.ids.index import distinct
from jaxops.tables.ids.roster import Roster

LAST_CALL = 2**32 - 1


def waiting_capacity(capacity: int, min_count: int) -> int:
    """How many ids can be counted while they have no row. No array may be empty, for Orbax."""
    return max(capacity, 1024) if min_count > 1 else 1


@dataclasses.dataclass
class State:
    """The ids that have rows, and those that wait for one with the times that each was seen."""

    min_count: int
    kind: Kind | None  # None until the first id comes
    clock: int  # the number of the last call of `assign`
    owners: Roster
    waiting: Roster
    counts: np.ndarray

    @classmethod
    def empty(cls, capacity: int, min_count: int) -> "State":
        room = waiting_capacity(capacity, min_count)
        owners, waiting = Roster(Kind.INTEGERS, capacity), Roster(Kind.INTEGERS, room)
        return cls(min_count, None, 0, owners, waiting, np.zeros(room, np.uint32))

    def lookup(self, op: str, keys: Keys) -> np.ndarray:
        if self.kind is None or not len(keys):
            return np.full(len(keys), -1, np.int32)
        if keys.kind is not self.kind:
            raise TypeError(
                f"{op}: ids must be of one kind, got {keys.kind.plural} for a vocabulary of "
                f"{self.kind.plural}"
            )
        return self.owners.find(keys).astype(np.int32)

    def assign(self, op: str, keys: Keys) -> tuple[np.ndarray, np.ndarray]:
        """The row of each id, and the rows that have just been taken."""
        rows = self.lookup(op, keys)
        known = rows.compress(rows >= 0)
        unknown = (rows < 0).nonzero()[0]
        newcomers, places = distinct(keys.take(unknown))
        self._check_room(op, known, len(newcomers))

        self._tick()
        self.owners.touch(known, self.clock)
        if not len(newcomers):
            return rows, np.empty(0, np.int32)
        self._settle_kind(keys.kind)
        if self.min_count == 1:
            given = taken = self.owners.admit(newcomers, self.clock)
        else:
            ready = self._count(newcomers, np.bincount(places))
            given = np.full(len(newcomers), -1)
            given[ready] = taken = self.owners.admit(newcomers.take(ready), self.clock)
        rows[unknown] = given.take(places)
        return rows, taken.astype(np.int32)

    def grown(self, capacity: int) -> "State":
        room = waiting_capacity(capacity, self.min_count)
        return dataclasses.replace(
            self,
            owners=Roster.of(self.owners.entries(), capacity),
            waiting=Roster.of(self.waiting.entries(), room),
            counts=np.pad(self.counts, (0, room - self.counts.size)),
        )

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
            # Times have 32 bits. Only ids that have been idle for 2**31 calls lose their order.
            self.owners.turn_back(2**31)
            self.waiting.turn_back(2**31)
            self.clock -= 2**31
        self.clock += 1

    def _settle_kind(self, kind: Kind) -> None:
        if self.kind is None and kind is not Kind.INTEGERS:
            self.owners = Roster(kind, self.owners.capacity)
            self.waiting = Roster(kind, self.waiting.capacity)
        self.kind = kind

    def _count(self, keys: Keys, sightings: np.ndarray) -> np.ndarray:
        """Count distinct ids that have no row, and give the positions of those that earn one."""
        places = self.waiting.find(keys)
        is_waiting = places >= 0
        old = is_waiting.nonzero()[0]
        old_places = places.take(old)
        sightings[old] += self.counts.take(old_places)
        is_ready = sightings >= self.min_count
        # An id that gets a row keeps its place here until that is needed, and counts from 0 again.
        sightings *= ~is_ready
        self.counts[old_places] = sightings.take(old)
        self.waiting.touch(old_places, self.clock)
        new = (~(is_waiting | is_ready)).nonzero()[0]
        self.counts[self.waiting.admit(keys.take(new), self.clock)] = sightings.take(new)
        return is_ready.nonzero()[0]
