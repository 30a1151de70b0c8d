"""Serializing the calls on a vocabulary, safely under threads, forks and interrupts."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from jaxops.tables.ids.state import State

Result = TypeVar("Result")


class Guard:
    """The lock around a `State`. Each method calls ``work(state)``, and returns its result."""

    def __init__(self, state: State) -> None:
        self._state, self._process = state, os.getpid()
        # The locks are keyed by process id, because a fork copies a lock but not the thread holding
        # it.
        self._locks: dict[int, tuple[Any, Any]] = {}
        self._assigning: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def read(self, op: str, work: Callable[[State], Result]) -> Result:
        if (process := os.getpid()) not in self._locks:
            self._locks.setdefault(process, (threading.RLock(), threading.Lock()))
        turn, in_progress = self._locks[process]
        # These are plain `with` statements: an interrupt could leave a context manager half run.
        with turn:
            if in_progress.locked():
                raise RuntimeError(
                    f"{op} was called in the middle of another call of the same thread, as by a "
                    "signal handler. Let the handler set a flag, and make the call in the loop."
                )
            with in_progress:
                self._state.undo_unfinished_call()
                result = work(self._state)
                self._state.journal.close()
                return result

    def change(self, op: str, work: Callable[[State], Result]) -> Result:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"{op} cannot change a vocabulary in a forked worker: each worker has a copy, and "
                "two would give one row to different ids. Let the workers return the ids, and call "
                "claim in the main process or in a thread. lookup and hash_ids work in workers."
            )
        return self.read(op, work)

    def assign(self, op: str, work: Callable[[State], Result]) -> Result:
        """`change`, which also records the calling thread so that `snapshot` can check for it."""

        def noting_the_thread(state: State) -> Result:
            self._assigning.add(threading.current_thread())
            return work(state)

        return self.change(op, noting_the_thread)

    def snapshot(self, op: str, work: Callable[[State], Result]) -> Result:
        """`read`, for copying the state. It raises while another thread may be calling `assign`."""

        def checked(state: State) -> Result:
            running = set(threading.enumerate()) - {threading.current_thread()}
            for thread in running.intersection(self._assigning):
                raise RuntimeError(
                    f"{op}: the thread {thread.name!r} has called assign and is still running, so "
                    "the vocabulary may be ahead of its table. After a restore, new ids would "
                    "keep the vectors of the ids that they evicted. Use Vocabulary.claim with "
                    "optim.with_owners, which stays correct however many batches a data loader "
                    "prefetches."
                )
            return work(state)

        return self.read(op, checked)
