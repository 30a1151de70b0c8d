"""The `Vocabulary`: ids of any size or kind, each with a row of its own while it is in use."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike

from jaxops._base.checks import MAX_HEIGHT
from jaxops._frontend.arguments import as_int, host_integers
from jaxops._frontend.input_types import IntegerInput
from jaxops._frontend.raw_ids import HostIds, Keys, as_keys
from jaxops.tables.ids import returned_ids, stored
from jaxops.tables.ids.batch import Batch
from jaxops.tables.ids.claims import Claims, owns, too_few_rows
from jaxops.tables.ids.guard import Guard
from jaxops.tables.ids.layout import Layout
from jaxops.tables.ids.state import NO_IDS, State
from jaxops.tensor.dense_tensor import DenseTensor, unchecked_tensor
from jaxops.tensor.sequences import pack, padded


class _NoFill:
    def __repr__(self) -> str:
        return "<raise>"


_NO_FILL = _NoFill()


class Vocabulary:
    """A mapping from ids to the rows of a table, which evicts old ids to make room for new ones.

    A vocabulary runs on the host, outside ``jit``, and is mutated in place. Two ids never share a
    row. A new id takes the first free row, or else evicts another id. The same sequence of calls
    gives the same rows on every platform. Threads may share a vocabulary. A call that raises or is
    interrupted takes effect either completely or not at all. A forked worker process may read a
    vocabulary, but not change it.

    Ids are integers from ``-2**63`` to ``2**64 - 1``, or strings, or bytes. The first batch decides
    which of the three kinds a vocabulary holds. Integers are compared by value, whatever their
    dtype, and a negative integer is an id like any other. Without x64, JAX truncates int64 to 32
    bits, so pass large ids in NumPy arrays or lists.

    A vocabulary uses 31 bytes of memory for each row, or 64 with a ``min_count`` above 1. Eviction
    by frequency adds 5 bytes. String ids add up to 22 bytes, plus the string objects themselves.
    ``len`` gives the number of rows in use. Pickling stores the result of `to_arrays`.

    Args:
        capacity: The largest number of ids that have a row at the same time. The table needs
            `height` rows, which is more than this.
        min_count: How many times an id must be seen to get a row, counting repeats within a batch.
            The counts are exact, but are kept only for the ``max(capacity, 1024)`` most recently
            seen ids that were still waiting for a row. The count of an id that drops out of that
            set, or loses its row, restarts from zero.
        evict_by: ``"idle"`` evicts the least recently seen id (LRU). ``"frequency"`` prefers to
            evict ids that are both rare and idle, which raises the hit rate on a skewed stream.
        shards: The number of devices over which the table's rows are sharded. New ids are spread
            over the shards in round-robin order.

    Raises:
        TypeError: If a number is not an integer.
        ValueError: If an argument is out of range.

    Example:
        >>> vocabulary = jaxops.Vocabulary(3)
        >>> rows, claims = vocabulary.claim(["ant", "bee", "ant"])
        >>> rows, claims = vocabulary.claim(["cat", "ant", "dog"])
        >>> vocabulary.lookup(["ant", "bee", "cat", "dog"])
        array([ 0, -1,  2,  1], dtype=int32)
        >>> vocabulary
        Vocabulary(3 of 3 rows in use, ids=strings, min_count=1)
    """

    __slots__ = ("_guard", "_of_this_thread")

    def __init__(
        self,
        capacity: SupportsIndex,
        *,
        min_count: SupportsIndex = 1,
        evict_by: Literal["idle", "frequency"] = "idle",
        shards: SupportsIndex = 1,
    ) -> None:
        op = "Vocabulary"
        layout = _as_layout(op, _as_count(op, "capacity", capacity, least=1), shards)
        min_count = _as_count(op, "min_count", min_count, least=1)
        if evict_by not in ("idle", "frequency"):
            raise ValueError(f"{op}: evict_by must be 'idle' or 'frequency', got {evict_by!r}")
        self._start_from(State.empty(layout, min_count, evict_by == "frequency"))

    @classmethod
    def from_ids(
        cls,
        ids: HostIds,
        capacity: SupportsIndex | None = None,
        *,
        min_count: SupportsIndex = 1,
        evict_by: Literal["idle", "frequency"] = "idle",
        shards: SupportsIndex = 1,
    ) -> "Vocabulary":
        """The vocabulary of a pretrained table, whose row ``i`` is the vector of ``ids[i]``.

        Under `optim.with_owners`, these ids keep their pretrained vectors, and are not
        reinitialized.

        Args:
            ids: A vector of distinct ids.
            capacity: As for the constructor. By default it is the number of ids.
            min_count: As for the constructor. It applies only to later ids.
            evict_by: As for the constructor.
            shards: As for the constructor.

        Returns:
            A vocabulary. Pad the table to its `height`.

        Raises:
            TypeError: As for `claim`.
            ValueError: If ``ids`` is not a vector, repeats an id, or does not fit ``capacity``.

        Example:
            >>> vocabulary = jaxops.Vocabulary.from_ids(["the", "of"], 100)
            >>> vocabulary.lookup("of"), vocabulary.height
            (array(1, dtype=int32), 101)
        """
        op = "Vocabulary.from_ids"
        batch = Batch(op, ids, None)
        if len(batch.shape) != 1:
            raise ValueError(f"{op}: ids must be a vector, got shape {batch.shape}")
        capacity = batch.size if capacity is None else capacity
        vocabulary = cls(capacity, min_count=min_count, evict_by=evict_by, shards=shards)
        keys = as_keys(op, batch.ids)
        vocabulary._guard.change(op, lambda state: state.start_with(op, keys))
        return vocabulary

    @property
    def capacity(self) -> int:
        """The largest number of ids that have a row at the same time."""
        return self._guard.read("Vocabulary.capacity", lambda state: state.layout.capacity)

    @property
    def height(self) -> int:
        """The number of rows that the table needs: the next multiple of `shards` above `capacity`.

        No id owns the last row. An id without a row is mapped to -1, and ``table[rows]`` and the
        layers of Flax and Equinox read -1 as the last row. That row therefore learns one vector for
        all unknown ids.
        """
        return self._guard.read("Vocabulary.height", lambda state: state.layout.height)

    @property
    def min_count(self) -> int:
        """How many times an id must be seen to get a row."""
        return self._guard.read("Vocabulary.min_count", lambda state: state.min_count)

    @property
    def evict_by(self) -> Literal["idle", "frequency"]:
        """How the ids to evict are chosen."""
        frequency = self._guard.read("Vocabulary.evict_by", lambda state: state.owners.frequency)
        return "frequency" if frequency else "idle"

    @property
    def shards(self) -> int:
        """The number of shards of the table, over which new ids are spread in round-robin order."""
        return self._guard.read("Vocabulary.shards", lambda state: state.layout.shards)

    @property
    def in_use(self) -> np.ndarray:
        """For each of the `height` rows, whether an id owns it. The array is a copy."""

        def read(state: State) -> np.ndarray:
            is_used = np.zeros(state.layout.height, bool)
            is_used[state.layout.rows_of(state.owners.seats_in_use())] = True
            return is_used

        return self._guard.read("Vocabulary.in_use", read)

    @property
    def last_evicted(self) -> np.ndarray:
        """The ids that lost their rows in this thread's last call, in the dtype of `ids_of`.

        The calls that set this are `claim`, `claim_sequences`, `assign`, `assign_sequences`,
        `evict` and `remove`.
        """
        keys = getattr(self._of_this_thread, "evicted", NO_IDS)
        return self._guard.read("Vocabulary.last_evicted", lambda state: state.as_ids(keys))

    def __len__(self) -> int:
        return self._guard.read("len(Vocabulary)", lambda state: state.owners.size)

    @overload
    def claim(  # type: ignore[overload-overlap]
        self, ids: DenseTensor, *, where: ArrayLike | None = None
    ) -> tuple[DenseTensor, Claims]: ...
    @overload
    def claim(
        self, ids: HostIds, *, where: ArrayLike | None = None
    ) -> tuple[np.ndarray, Claims]: ...
    def claim(
        self, ids: HostIds | DenseTensor, *, where: ArrayLike | None = None
    ) -> tuple[np.ndarray | DenseTensor, Claims]:
        """Map a training batch to rows, and give a row to each new id that reaches ``min_count``.

        A call never evicts an id of its own batch, so put all the features that share a table in
        one call. The batches may then be trained on later, out of order or not at all.

        Args:
            ids: A scalar, nested lists, or a NumPy, pandas, Arrow or JAX array, of any shape. In a
                `DenseTensor`, the elements after the last sequence of its LoD are padding.
            where: A boolean mask that broadcasts to the shape of ``ids``, and is False for padding
                and for missing ids. Masked ids are not read, and get the row -1.

        Returns:
            ``(rows, claims)``. ``rows`` is int32 in the shape of ``ids``, with -1 for an id that
            has been seen fewer than ``min_count`` times. If ``ids`` is a `DenseTensor`, so is
            ``rows``, with the same LoD. Pass ``claims`` to `optim.reset_rows` in the step that
            trains on this batch.

        Raises:
            TypeError: If an id is a float, a bool, missing or traced, or is not of the same kind as
                the others in the batch and the vocabulary.
            ValueError: If an integer does not fit 64 bits, or the batch has more distinct ids than
                the capacity.
            RuntimeError: In a forked worker.

        Example:
            >>> ids = np.array([[2**40, 7], [2**40, -1]])
            >>> rows, claims = jaxops.Vocabulary(8, min_count=2).claim(ids, where=ids != -1)
            >>> rows.tolist()
            [[0, -1], [0, -1]]
        """
        op = "Vocabulary.claim"
        batch = Batch(op, ids, where)
        rows, claims = self._claim(op, as_keys(op, batch.ids), batch.size)
        return batch.shaped(rows), claims

    def claim_sequences(
        self, sequences: Iterable[HostIds], *, capacity: SupportsIndex | None = None
    ) -> tuple[DenseTensor, Claims]:
        """Make one call of `claim` on lists of ids that differ in length.

        Args:
            sequences: Lists or vectors of ids.
            capacity: The length to pad to, as in `DenseTensor.from_sequences`.

        Returns:
            A tensor of int32 rows with the LoD of the sequences, and the claims. Both are padded
            to ``capacity``, so a step that takes them compiles once.

        Raises:
            TypeError: As for `claim`, or if an element of ``sequences`` is not a sequence.
            ValueError: As for `claim`, or if the ids do not fit ``capacity``.
            RuntimeError: In a forked worker.

        Example:
            >>> vocabulary = jaxops.Vocabulary(100)
            >>> rows, claims = vocabulary.claim_sequences([["a", "b"], [], ["a"]], capacity=4)
            >>> rows.tolist(), rows.recursive_sequence_lengths()
            ([0, 1, 0, -1], [[2, 0, 1]])
        """
        op = "Vocabulary.claim_sequences"
        packed = pack(op, sequences, capacity)
        rows, claims = self._claim(op, packed.keys, packed.length)
        return unchecked_tensor(*packed.tensor_parts(rows, -1)), claims

    @overload
    def assign(  # type: ignore[overload-overlap]
        self, ids: DenseTensor, *, where: ArrayLike | None = None
    ) -> tuple[DenseTensor, np.ndarray]: ...
    @overload
    def assign(
        self, ids: HostIds, *, where: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]: ...
    def assign(
        self, ids: HostIds | DenseTensor, *, where: ArrayLike | None = None
    ) -> tuple[np.ndarray | DenseTensor, np.ndarray]:
        """Like `claim`, but list the newly taken rows, for a caller that initializes them itself.

        Prefer `claim` for training. `assign` reports each new row only once, so every batch must be
        applied to the table, in the order of these calls, and the vocabulary must be saved at the
        same batch as the table.

        Args:
            ids: As for `claim`.
            where: As for `claim`.

        Returns:
            ``(rows, fresh)``, with ``rows`` as from `claim`. ``fresh`` is an int32 vector of the
            rows that new ids have just taken, padded with -1 to ``ids.size``. Reset those rows
            before the training step.

        Raises:
            TypeError: As for `claim`.
            ValueError: As for `claim`.
            RuntimeError: In a forked worker.

        Example:
            >>> jaxops.Vocabulary(3).assign(["ant", "bee", "ant"])
            (array([0, 1, 0], dtype=int32), array([ 0,  1, -1], dtype=int32))
        """
        op = "Vocabulary.assign"
        batch = Batch(op, ids, where)
        rows, fresh = self._assign(op, as_keys(op, batch.ids), batch.size)
        return batch.shaped(rows), fresh

    def assign_sequences(
        self, sequences: Iterable[HostIds], *, capacity: SupportsIndex | None = None
    ) -> tuple[DenseTensor, np.ndarray]:
        """Make one call of `assign` on lists of ids that differ in length.

        Args:
            sequences: As for `claim_sequences`.
            capacity: As for `claim_sequences`.

        Returns:
            A tensor of rows as from `claim_sequences`, and ``fresh``, padded to ``capacity``.

        Raises:
            TypeError: As for `claim_sequences`.
            ValueError: As for `claim_sequences`.
            RuntimeError: In a forked worker.
        """
        op = "Vocabulary.assign_sequences"
        packed = pack(op, sequences, capacity)
        rows, fresh = self._assign(op, packed.keys, packed.length)
        return unchecked_tensor(*packed.tensor_parts(rows, -1)), fresh

    @overload
    def lookup(self, ids: DenseTensor, *, where: ArrayLike | None = None) -> DenseTensor: ...  # type: ignore[overload-overlap]
    @overload
    def lookup(self, ids: HostIds, *, where: ArrayLike | None = None) -> np.ndarray: ...
    def lookup(
        self, ids: HostIds | DenseTensor, *, where: ArrayLike | None = None
    ) -> np.ndarray | DenseTensor:
        """Map ids to rows for serving or evaluation. This does not count as seeing the ids.

        The vocabulary does not change: no id gets a row, and the order of eviction stays the same.

        Args:
            ids: As for `claim`, but with any number of distinct ids.
            where: As for `claim`.

        Returns:
            int32 rows as from `claim`, with -1 for an id that has no row. `embedding` reads zeros
            for -1, and `embedding_bag` leaves it out of its bag.

        Raises:
            TypeError: As for `claim`.
            ValueError: If an integer does not fit 64 bits.
        """
        op = "Vocabulary.lookup"
        batch = Batch(op, ids, where)
        return batch.shaped(self._lookup(op, as_keys(op, batch.ids)))

    def lookup_sequences(
        self, sequences: Iterable[HostIds], *, capacity: SupportsIndex | None = None
    ) -> DenseTensor:
        """`lookup` for lists of ids that differ in length.

        Args:
            sequences: As for `claim_sequences`.
            capacity: As for `claim_sequences`.

        Returns:
            A tensor of int32 rows with the LoD of the sequences.

        Raises:
            TypeError: As for `claim_sequences`.
            ValueError: If an integer does not fit 64 bits, or the ids do not fit ``capacity``.
        """
        op = "Vocabulary.lookup_sequences"
        packed = pack(op, sequences, capacity)
        return unchecked_tensor(*packed.tensor_parts(self._lookup(op, packed.keys), -1))

    def ids_of(self, rows: IntegerInput, *, fill: object = _NO_FILL) -> np.ndarray:
        """Map rows back to their ids, as for the result of a top-k search.

        Args:
            rows: Integers of any shape.
            fill: The value to return for -1, and for any other row that no id owns. By default such
                a row raises an error.

        Returns:
            An array in the shape of ``rows``. Strings and bytes have dtype ``object``. Integers are
            int64, or uint64 once the vocabulary has held an id of ``2**63`` or more. They have
            dtype ``object`` if neither dtype holds both the vocabulary's ids and ``fill``.

        Raises:
            TypeError: If ``rows`` are not integers, or are traced.
            ValueError: If a row has no owner and there is no ``fill``, or is outside the table.

        Example:
            >>> vocabulary = jaxops.Vocabulary.from_ids(["ant", "bee"])
            >>> vocabulary.ids_of([1, 0, -1], fill=None)
            array(['bee', 'ant', None], dtype=object)
        """
        op = "Vocabulary.ids_of"
        given = host_integers(op, "rows", rows)

        def read(state: State) -> np.ndarray:
            seats = state.seats_of(op, given.ravel())
            has_id = seats >= 0
            ids = state.as_ids(state.owners.keys.take(seats[has_id]))
            if fill is not _NO_FILL:
                return returned_ids.with_fill(ids, has_id, fill)
            if not has_id.all():
                raise ValueError(
                    f"{op}: no id owns row {given.ravel()[~has_id][0]}. Pass fill= for such rows, "
                    "or mask them with Vocabulary.in_use."
                )
            return ids

        return self._guard.read(op, read).reshape(given.shape)

    def remove(self, ids: HostIds | DenseTensor, *, where: ArrayLike | None = None) -> np.ndarray:
        """Forget ids, and free their rows. The table keeps their vectors until the rows are reused.

        Args:
            ids: As for `claim`. They may repeat, and may be unknown.
            where: As for `claim`.

        Returns:
            The freed rows, ascending, in int32. To erase the vectors too, give `optim.reset_rows`
            a `SelectedRows` of these rows.

        Raises:
            TypeError: As for `claim`.
            ValueError: If an integer does not fit 64 bits.
            RuntimeError: In a forked worker.

        Example:
            >>> jaxops.Vocabulary.from_ids([10, 20, 30]).remove([30, 10, 99])
            array([0, 2], dtype=int32)
        """
        op = "Vocabulary.remove"
        keys = as_keys(op, Batch(op, ids, where).ids)

        def choose(state: State) -> np.ndarray:
            seats = state.find(op, keys)
            state.forget_waiting(keys)
            return np.unique(seats[seats >= 0])

        return self._free(op, choose)

    def evict(self, idle_for: SupportsIndex) -> np.ndarray:
        """Free the rows of the ids that were in none of the last ``idle_for`` calls of `claim`.

        `claim` already evicts ids when it needs room, so use this only to forget stale ids. It
        scans every row.

        Args:
            idle_for: A number of calls. 0 frees every row.

        Returns:
            The freed rows, ascending, in int32.

        Raises:
            TypeError: If ``idle_for`` is not an integer.
            ValueError: If it is negative, or ``2**31`` or more.

        Example:
            >>> vocabulary = jaxops.Vocabulary(8)
            >>> _ = vocabulary.claim([10, 20, 30]), vocabulary.claim([20])
            >>> vocabulary.evict(idle_for=1), len(vocabulary)
            (array([0, 2], dtype=int32), 1)
        """
        op = "Vocabulary.evict"
        calls = _as_count(op, "idle_for", idle_for, least=0)
        return self._free(op, lambda state: state.idle_seats(calls))

    def grow_to(self, capacity: SupportsIndex) -> None:
        """Add free rows at the end, as `optim.grow` does to the table. Every id keeps its row.

        Args:
            capacity: The new capacity. Grow the table to the new `height`.

        Raises:
            TypeError: If ``capacity`` is not an integer.
            ValueError: If ``capacity`` is below the current capacity, or is ``2**31`` or more.

        Example:
            >>> vocabulary = jaxops.Vocabulary(2)
            >>> _ = vocabulary.claim([10, 20])
            >>> vocabulary.grow_to(4)
            >>> vocabulary.claim([30, 20])[0]
            array([2, 1], dtype=int32)
        """
        op = "Vocabulary.grow_to"

        def grow(state: State) -> None:
            least, shards = state.layout
            layout = _as_layout(op, _as_count(op, "capacity", capacity, least=least), shards)
            state.become(state.copy(layout, state.owners.seats_in_use()))

        self._guard.change(op, grow)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Take a snapshot that ``np.savez`` or Orbax can store, with x64 on or off.

        Returns:
            A flat dict of new uint32 and uint8 arrays, with a version and a checksum. For integer
            ids, their shapes depend only on the constructor's arguments. For strings and bytes, the
            shapes also depend on the ids, so let Orbax restore them without a target.

        Raises:
            RuntimeError: While another thread that has called `assign` is still running.
        """
        return self._guard.snapshot("Vocabulary.to_arrays", stored.save)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike]) -> "Vocabulary":
        """Restore a vocabulary, which then behaves exactly as the saved one would have.

        Args:
            arrays: What `to_arrays` gave, as NumPy or JAX arrays, or the result of ``np.load``.
                Other entries are ignored.

        Returns:
            A vocabulary that shares no memory with ``arrays``.

        Raises:
            TypeError: If ``arrays`` is not a mapping.
            ValueError: If the version is unknown, or an array is missing, cast, truncated or
                changed.

        Example:
            >>> vocabulary = jaxops.Vocabulary(8)
            >>> _ = vocabulary.claim(["ant", "bee"])
            >>> jaxops.Vocabulary.from_arrays(vocabulary.to_arrays()).lookup("bee")
            array(1, dtype=int32)
        """
        vocabulary = object.__new__(cls)
        vocabulary.__setstate__(arrays)
        return vocabulary

    def __getstate__(self) -> dict[str, np.ndarray]:
        return self.to_arrays()

    def __setstate__(self, arrays: Mapping[str, ArrayLike]) -> None:
        self._start_from(stored.load(arrays))

    def __repr__(self) -> str:
        def text(state: State) -> str:
            capacity, shards = state.layout
            kind = f" ids={state.kind.plural}," if state.kind else ""
            options = ", evict_by='frequency'" if state.owners.frequency else ""
            options += f", shards={shards}" if shards > 1 else ""
            use = f"{state.owners.size:,} of {capacity:,} rows in use"
            return f"Vocabulary({use},{kind} min_count={state.min_count}{options})"

        return self._guard.read("repr(Vocabulary)", text)

    def _start_from(self, state: State) -> None:
        self._guard, self._of_this_thread = Guard(state), threading.local()

    def _lookup(self, op: str, keys: Keys) -> np.ndarray:
        return self._guard.read(op, lambda state: state.layout.rows_of(state.find(op, keys)))

    def _claim(self, op: str, keys: Keys, length: int) -> tuple[np.ndarray, Claims]:
        def change(state: State) -> tuple[np.ndarray, Claims]:
            seats, _, evicted = state.seat(op, keys, inherits=False)
            rows, tags = state.layout.rows_of(seats), state.tags(keys, seats)
            claims = Claims(
                padded(rows.copy(), length, -1), padded(tags, length, 0), state.layout.height
            )
            self._of_this_thread.evicted = evicted
            return rows, claims

        return self._guard.change(op, change)

    def _assign(self, op: str, keys: Keys, length: int) -> tuple[np.ndarray, np.ndarray]:
        def change(state: State) -> tuple[np.ndarray, np.ndarray]:
            seats, taken, self._of_this_thread.evicted = state.seat(op, keys, inherits=True)
            return state.layout.rows_of(seats), padded(state.layout.rows_of(taken), length, -1)

        return self._guard.assign(op, change)

    def _free(self, op: str, choose: Callable[[State], np.ndarray]) -> np.ndarray:
        def change(state: State) -> np.ndarray:
            seats = choose(state)
            rows = state.layout.rows_of(seats)
            self._of_this_thread.evicted = state.owners.free(seats[rows.argsort()], state.journal)
            return np.sort(rows)

        return self._guard.change(op, change)


def with_trained_ids(
    op: str, table: str, vocabulary: Vocabulary, stored_tags: np.ndarray
) -> Vocabulary:
    """Copy ``vocabulary``, keeping only the ids that own their rows by ``stored_tags``.

    Those ids get the flag *inherits*, which `claims` describes.
    """

    def copy(state: State) -> State:
        seats = state.owners.seats_in_use()
        rows = state.layout.rows_of(seats)
        if state.layout.height > len(stored_tags):
            raise too_few_rows(op, table, len(stored_tags), state.layout.height)
        is_trained = owns(state.tags(state.owners.keys.take(seats), seats), stored_tags[rows])
        trained = state.copy(state.layout, seats[is_trained])
        trained.inherits[:] = True
        return trained

    result = object.__new__(Vocabulary)
    result._start_from(vocabulary._guard.snapshot(op, copy))
    return result


def _as_layout(op: str, capacity: int, shards: SupportsIndex) -> Layout:
    layout = Layout(capacity, _as_count(op, "shards", shards, least=1))
    if layout.seats > MAX_HEIGHT:
        raise ValueError(
            f"{op}: capacity and shards need {layout.height} rows, which is past 2**31"
        )
    return layout


def _as_count(op: str, name: str, value: SupportsIndex, *, least: int) -> int:
    count = as_int(op, name, value)
    if not least <= count <= MAX_HEIGHT:
        raise ValueError(f"{op}: {name} must be from {least} to 2**31 - 1, got {count}")
    return count
