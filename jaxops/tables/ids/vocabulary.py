"""The `Vocabulary`: ids of any size or kind, each with a row of its own while it is in use."""

from collections.abc import Iterable, Mapping
from typing import SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike

from jaxops._base.checks import MAX_HEIGHT
from jaxops._frontend.arguments import as_int
from jaxops._frontend.raw_ids import HostIds
from jaxops.tables.ids import stored
from jaxops.tables.ids.batch import Batch
from jaxops.tables.ids.state import State
from jaxops.tensor.dense_tensor import DenseTensor, unchecked_tensor
from jaxops.tensor.sequences import pack, padded


class Vocabulary:
    """Gives each id a row of a table, and takes it back when the id has long been idle.

    It runs on the host, before ``jit``, and changes in place. Two ids never share a row. A new id
    takes the lowest free row, or else that of the id that has been idle for longest, so the same
    calls give the same rows on every platform. It has no lock: while one thread changes it, no
    other may use it.

    Ids are integers from ``-2**63`` to ``2**64 - 1``, or strings, or bytes. The first batch settles
    which. An integer is known by its value, whatever its dtype, and a negative one is an id like
    any other. Without x64 JAX cuts an int64 to 32 bits, so pass such ids in NumPy arrays or lists.

    It keeps 30 bytes for each row, or 64 with a ``min_count``. Strings add 7 or 14, and the string
    objects themselves. ``len`` gives the number of rows in use. A pickle holds `to_arrays`.

    Args:
        capacity: The number of rows, from 1 to ``2**31 - 1``.
        min_count: How many times an id must be seen to get a row, repeats in one batch included.
            Counts are exact, but are kept only for the ``max(capacity, 1024)`` ids that were most
            recently seen waiting. An id that drops out of those, or loses its row, starts again.

    Raises:
        TypeError: If an argument is not an integer.
        ValueError: If an argument is out of range.

    Example:
        >>> vocabulary = jaxops.Vocabulary(3)
        >>> vocabulary.assign(["ant", "bee", "ant"])
        (array([0, 1, 0], dtype=int32), array([ 0,  1, -1], dtype=int32))
        >>> rows, fresh = vocabulary.assign(["cat", "ant", "dog"])
        >>> vocabulary.lookup(["ant", "bee", "cat", "dog"])
        array([ 0, -1,  2,  1], dtype=int32)
        >>> vocabulary
        Vocabulary(3 of 3 rows in use, ids=strings, min_count=1)
    """

    __slots__ = ("_state",)

    def __init__(self, capacity: SupportsIndex, *, min_count: SupportsIndex = 1) -> None:
        capacity = _as_count("Vocabulary", "capacity", capacity, least=1)
        min_count = _as_count("Vocabulary", "min_count", min_count, least=1)
        self._state = State.empty(capacity, min_count)

    @property
    def capacity(self) -> int:
        """The number of rows, in use or free."""
        return self._state.owners.capacity

    @property
    def min_count(self) -> int:
        """How many times an id must be seen to get a row."""
        return self._state.min_count

    def __len__(self) -> int:
        return self._state.owners.size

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
        """Find the rows of a training batch, and give rows to the ids that have earned one.

        No id of the batch loses its row. But an id of an earlier batch may, so train on batches in
        the order of these calls. A call that raises changes nothing.

        Args:
            ids: A scalar, nested lists, or a NumPy, pandas or JAX array, of any shape. In a
                `DenseTensor`, whatever lies past the end of the LoD is padding.
            where: Booleans that broadcast to the shape of ``ids``, and are False at padding.
                Padding is not read, and gets -1.

        Returns:
            ``rows`` and ``fresh``, in int32. ``rows`` has the shape of ``ids``, with -1 for an id
            that has been seen too seldom. For a `DenseTensor` it is one too, with the same LoD.
            ``fresh`` lists each row that an id has just taken, whether or not it had an owner
            before, and is padded with -1 to ``ids.size``. Reset those rows before the step.

        Raises:
            TypeError: If an id is a float, a bool, missing or traced, or is not of the same kind as
                the others in the batch and the vocabulary.
            ValueError: If an integer does not fit 64 bits, or the batch has more distinct ids than
                the capacity.

        Example:
            >>> ids = np.array([[2**40, 7], [2**40, -1]])
            >>> rows, fresh = jaxops.Vocabulary(8, min_count=2).assign(ids, where=ids != -1)
            >>> rows.tolist(), fresh.tolist()
            ([[0, -1], [0, -1]], [0, -1, -1, -1])
        """
        op = "Vocabulary.assign"
        batch = Batch(op, ids, where)
        rows, taken = self._state.assign(op, batch.keys)
        return batch.shaped(rows), padded(taken, batch.size, -1)

    @overload
    def lookup(self, ids: DenseTensor, *, where: ArrayLike | None = None) -> DenseTensor: ...  # type: ignore[overload-overlap]
    @overload
    def lookup(self, ids: HostIds, *, where: ArrayLike | None = None) -> np.ndarray: ...
    def lookup(
        self, ids: HostIds | DenseTensor, *, where: ArrayLike | None = None
    ) -> np.ndarray | DenseTensor:
        """Find rows for serving or evaluation. Nothing changes, not even how long an id is idle.

        Args:
            ids: As for `assign`, but with any number of distinct ids.
            where: As for `assign`.

        Returns:
            int32 rows as from `assign`, with -1 for an id that has none. `embedding` reads zeros
            for it, and `embedding_bag` leaves it out.

        Raises:
            TypeError: As for `assign`.
            ValueError: If an integer does not fit 64 bits.
        """
        op = "Vocabulary.lookup"
        batch = Batch(op, ids, where)
        return batch.shaped(self._state.lookup(op, batch.keys))

    def assign_sequences(
        self, sequences: Iterable[HostIds], *, capacity: SupportsIndex | None = None
    ) -> tuple[DenseTensor, np.ndarray]:
        """Make one call of `assign` on lists of ids that differ in length.

        Args:
            sequences: Lists or vectors of ids.
            capacity: The length to pad to, as in `DenseTensor.from_sequences`.

        Returns:
            A tensor of int32 rows with the LoD of the sequences, and ``fresh``. Both are padded
            with -1 to ``capacity``, so a step that takes them compiles once.

        Raises:
            TypeError: As for `assign`, or if a sequence is not one.
            ValueError: As for `assign`, or if the ids do not fit ``capacity``.

        Example:
            >>> vocabulary = jaxops.Vocabulary(100)
            >>> rows, fresh = vocabulary.assign_sequences([["a", "b"], [], ["a"]], capacity=4)
            >>> rows.tolist(), rows.recursive_sequence_lengths(), fresh.tolist()
            ([0, 1, 0, -1], [[2, 0, 1]], [0, 1, -1, -1])
        """
        op = "Vocabulary.assign_sequences"
        packed = pack(op, sequences, capacity)
        rows, taken = self._state.assign(op, packed.keys)
        return unchecked_tensor(*packed.tensor_parts(rows, -1)), padded(taken, packed.length, -1)

    def lookup_sequences(
        self, sequences: Iterable[HostIds], *, capacity: SupportsIndex | None = None
    ) -> DenseTensor:
        """`lookup` for lists of ids that differ in length.

        Args:
            sequences: As for `assign_sequences`.
            capacity: As for `assign_sequences`.

        Returns:
            A tensor of int32 rows with the LoD of the sequences.

        Raises:
            TypeError: As for `assign_sequences`.
            ValueError: If an integer does not fit 64 bits, or the ids do not fit ``capacity``.
        """
        op = "Vocabulary.lookup_sequences"
        packed = pack(op, sequences, capacity)
        return unchecked_tensor(*packed.tensor_parts(self._state.lookup(op, packed.keys), -1))

    def evict(self, idle_for: SupportsIndex) -> np.ndarray:
        """Free the rows of the ids that the last ``idle_for`` calls of `assign` did not have.

        `assign` makes room by itself, so this is for forgetting. It passes over all the rows.

        Args:
            idle_for: A number of calls. 0 frees every row.

        Returns:
            The freed rows, ascending, in int32. Each is in ``fresh`` when it is taken again.

        Raises:
            TypeError: If ``idle_for`` is not an integer.
            ValueError: If it is negative, or ``2**31`` or more.

        Example:
            >>> vocabulary = jaxops.Vocabulary(8)
            >>> _ = vocabulary.assign([10, 20, 30]), vocabulary.assign([20])
            >>> vocabulary.evict(idle_for=1), len(vocabulary)
            (array([0, 2], dtype=int32), 1)
        """
        calls = _as_count("Vocabulary.evict", "idle_for", idle_for, least=0)
        return self._state.owners.evict(max(self._state.clock - calls, 0)).astype(np.int32)

    def grow_to(self, capacity: SupportsIndex) -> None:
        """Add free rows at the end, as `optim.grow` does to the table. Every id keeps its row.

        Args:
            capacity: The new number of rows.

        Raises:
            TypeError: If ``capacity`` is not an integer.
            ValueError: If it is below the present one, or ``2**31`` or more.

        Example:
            >>> vocabulary = jaxops.Vocabulary(2)
            >>> _ = vocabulary.assign([10, 20])
            >>> vocabulary.grow_to(4)
            >>> vocabulary.assign([30, 20])[0]
            array([2, 1], dtype=int32)
        """
        capacity = _as_count("Vocabulary.grow_to", "capacity", capacity, least=self.capacity)
        self._state = self._state.grown(capacity)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Take a snapshot that ``np.savez`` or Orbax can store, with x64 on or off.

        Returns:
            A flat dict of new uint32 and uint8 arrays, with a version and a checksum. For integer
            ids their shapes depend only on ``capacity`` and ``min_count``. The size of the text
            of strings varies, so let Orbax restore those without a target.
        """
        return stored.save(self._state)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike]) -> "Vocabulary":
        """Rebuild a vocabulary, which goes on exactly as the saved one would have.

        Args:
            arrays: What `to_arrays` gave, as NumPy or JAX arrays, or the result of ``np.load``.
                Other entries are ignored.

        Returns:
            A vocabulary that shares no memory with ``arrays``.

        Raises:
            TypeError: If ``arrays`` is not a mapping.
            ValueError: If the version is unknown, or an array is missing, cast, cut or changed.

        Example:
            >>> vocabulary = jaxops.Vocabulary(8)
            >>> _ = vocabulary.assign(["ant", "bee"])
            >>> jaxops.Vocabulary.from_arrays(vocabulary.to_arrays()).lookup("bee")
            array(1, dtype=int32)
        """
        vocabulary = object.__new__(cls)
        vocabulary.__setstate__(arrays)
        return vocabulary

    def __getstate__(self) -> dict[str, np.ndarray]:
        return self.to_arrays()

    def __setstate__(self, arrays: Mapping[str, ArrayLike]) -> None:
        self._state = stored.load(arrays)

    def __repr__(self) -> str:
        kind = f" ids={self._state.kind.plural}," if self._state.kind else ""
        use = f"{len(self):,} of {self.capacity:,} rows in use"
        return f"Vocabulary({use},{kind} min_count={self.min_count})"


def _as_count(op: str, name: str, value: SupportsIndex, *, least: int) -> int:
    count = as_int(op, name, value)
    if not least <= count <= MAX_HEIGHT:
        raise ValueError(f"{op}: {name} must be from {least} to 2**31 - 1, got {count}")
    return count
