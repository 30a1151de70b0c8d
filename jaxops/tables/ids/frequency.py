"""Choosing ids to evict that are both rare and idle.

Whenever an id is used, its *credit* becomes ``1 + floor(4 log2(uses))``. Ids whose credit is zero
or less are evicted, lowest first. When there are no such ids, all credits are lowered until a
sixteenth of the ids can be evicted. Credits therefore age with evictions and not with time, so the
policy needs no setting for the speed of a stream. Because of the logarithm, an id that was once
common is evicted soon after it stops appearing.
"""

import numpy as np

from jaxops.tables.ids.journal import Journal
from jaxops.tables.ids.recency import FREE

MOST_USES = 2**20
# The numbers of uses at which the credit rises by one.
_STEPS = np.ceil(2 ** (np.arange(81) / 4)).astype(np.uint32)
_DUE_ONE_IN = 16


class Frequency:
    """The uses and the credit of each seat. The queue changes no result, so it is not saved."""

    def __init__(self, uses: np.ndarray, credits: np.ndarray) -> None:
        self.uses, self.credits = uses, credits
        self.forget_queue()

    @classmethod
    def empty(cls, seats: int) -> "Frequency":
        return cls(np.zeros(seats, np.uint32), np.zeros(seats, np.int8))

    def forget_queue(self) -> None:
        self._queue: np.ndarray | None = None

    def count(self, seats: np.ndarray, journal: Journal) -> None:
        """Add a use for each of ``seats``, which may repeat."""
        journal.note(self.uses, seats)
        np.add.at(self.uses, seats, np.uint32(1))
        self.set_uses(seats, self.uses.take(seats), journal)

    def set_uses(self, seats: np.ndarray, uses: np.ndarray, journal: Journal) -> None:
        uses = np.minimum(uses, MOST_USES).astype(np.uint32, copy=False)
        journal.write(self.uses, seats, uses)
        journal.write(self.credits, seats, _STEPS.searchsorted(uses, "right"))

    def use_poorest(
        self, count: int, last_seen: np.ndarray, now: int, journal: Journal
    ) -> np.ndarray:
        """Mark the ``count`` seats with the least credit as seen ``now``, and return them.

        Free seats, and seats that were already seen ``now``, are skipped.
        """
        seats, taken = np.empty(count, np.intp), 0
        while taken < count:
            wanted = count - taken
            if self._queue is None or not self._queue.size:
                self._queue = self._due(wanted, _may_go(last_seen, now), journal)
            front = self._queue[: 2 * wanted + 64].astype(np.intp)
            is_due = (self.credits.take(front) <= 0) & _may_go(last_seen.take(front), now)
            due = is_due.nonzero()[0][:wanted]
            self._queue = self._queue[due[-1] + 1 if due.size == wanted else front.size :]
            seats[taken : taken + due.size] = found = front.take(due)
            journal.write(last_seen, found, now)
            taken += due.size
        return seats

    def _due(self, wanted: int, may_go: np.ndarray, journal: Journal) -> np.ndarray:
        """The seats with no credit, lowest first. If there are none, the credits are lowered."""
        credits = self.credits[may_go]
        if credits.min() > 0:
            enough = min(max(wanted, may_go.size // _DUE_ONE_IN), credits.size)
            debt = np.bincount(credits).cumsum().searchsorted(enough)
            journal.set(self, "credits", self.credits - may_go * np.int8(debt))
        due = np.flatnonzero(may_go & (self.credits <= 0)).astype(np.int32)
        return due.take(self.credits.take(due).argsort(kind="stable"))


def _may_go(last_seen: np.ndarray, now: int) -> np.ndarray:
    return (last_seen != FREE) & (last_seen != now)
