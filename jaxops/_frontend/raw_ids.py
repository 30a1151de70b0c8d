"""Reading ids of any size or kind on the host, so that no two of them become one."""

import contextlib
import dataclasses
import enum
from collections.abc import Sequence
from typing import TypeAlias

import jax
import numpy as np

from jaxops._frontend.input_types import HostArray

HostIds: TypeAlias = int | np.integer | str | bytes | HostArray | Sequence["HostIds"]

_FOR_SEQUENCES = (
    "Vocabulary.assign_sequences, lookup_sequences and DenseTensor.from_sequences take one list "
    "of lists that differ in length."
)


class Kind(enum.IntEnum):
    """What ids are. A saved vocabulary holds these numbers."""

    INTEGERS = 1
    STRINGS = 2
    BYTES = 3

    @property
    def plural(self) -> str:
        return self.name.lower()


@dataclasses.dataclass(frozen=True, slots=True)
class Keys:
    """A vector of ids. Two are the same id if both their codes and their details are equal.

    An integer's code is its low 64 bits, and its detail whether it is negative. The code of a
    string or of bytes is its hash in this process, and its detail is the object itself.
    """

    kind: Kind
    codes: np.ndarray
    details: np.ndarray

    @classmethod
    def blank(cls, kind: Kind, count: int) -> "Keys":
        details = np.zeros(count, bool) if kind is Kind.INTEGERS else np.empty(count, object)
        return cls(kind, np.zeros(count, np.uint64), details)

    @classmethod
    def of_texts(cls, kind: Kind, texts: Sequence[str | bytes]) -> "Keys":
        codes = np.fromiter(map(hash, texts), np.int64, len(texts))
        return cls(kind, codes.view(np.uint64), np.fromiter(texts, object, len(texts)))

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, positions: np.ndarray) -> "Keys":
        return Keys(self.kind, self.codes.take(positions), self.details.take(positions))

    def put(self, positions: np.ndarray, keys: "Keys") -> None:
        self.codes[positions] = keys.codes
        self.details[positions] = keys.details

    def equals(self, other: "Keys") -> np.ndarray:
        return (self.codes == other.codes) & (self.details == other.details)


def as_id_array(op: str, ids: object) -> np.ndarray:
    """``ids`` as a NumPy array, not yet checked. A list gives objects."""
    if np.ma.is_masked(ids):
        raise TypeError(f"{op}: ids must not be missing, got a masked array")
    try:
        # Left to itself, NumPy makes floats of `[-1, 2**63]` and strings of `[7, "a"]`.
        return np.asarray(ids) if hasattr(ids, "__array__") else np.array(ids, object)
    except jax.errors.TracerArrayConversionError:
        raise TypeError(
            f"{op}: ids must be known on the host, got a traced value. Call it before jit."
        ) from None
    except ValueError as error:
        raise TypeError(f"{op}: ids must have one shape. {_FOR_SEQUENCES}") from error


def as_keys(op: str, ids: np.ndarray) -> Keys:
    """The keys of a vector of ids. An empty one counts as integers."""
    if not ids.size:
        return Keys.blank(Kind.INTEGERS, 0)
    if ids.dtype.kind in "iu":
        return Keys(Kind.INTEGERS, ids.astype(np.uint64), ids < 0)
    if ids.dtype.kind not in "OSUT":
        raise TypeError(f"{op}: ids must be integers or strings, got {ids.dtype}")
    items = ids.tolist()
    types = set(map(type, items))
    if not types <= _KINDS.keys():
        items = [_plain(op, item) for item in items]
        types = set(map(type, items))
    kind, *others = sorted(_KINDS[each] for each in types)
    if others:
        raise TypeError(f"{op}: ids must be of one kind, got {kind.plural} and {others[0].plural}")
    return _integer_keys(op, items) if kind is Kind.INTEGERS else Keys.of_texts(kind, items)


_KINDS = {int: Kind.INTEGERS, str: Kind.STRINGS, bytes: Kind.BYTES}


def _plain(op: str, item: object) -> int | str | bytes:
    """An id as a built-in type itself, since a subclass may hash and compare in its own way."""
    if isinstance(item, str):
        return str.__str__(item)
    if isinstance(item, bytes):
        return bytes(memoryview(item))
    if isinstance(item, int | np.integer) and not isinstance(item, bool | np.timedelta64):
        return int(item)
    if isinstance(item, np.ndarray | jax.Array) and item.ndim == 0:
        return _plain(op, as_id_array(op, item)[()])
    if isinstance(item, list | tuple | np.ndarray | jax.Array):
        raise TypeError(f"{op}: expected an id, got a sequence. {_FOR_SEQUENCES}")
    raise TypeError(f"{op}: ids must be integers or strings, got {item!r}")


def _integer_keys(op: str, numbers: list[int]) -> Keys:
    for dtype in (np.int64, np.uint64):
        with contextlib.suppress(OverflowError):
            return as_keys(op, np.array(numbers, dtype))
    for extreme in (min(numbers), max(numbers)):
        if not -(2**63) <= extreme < 2**64:
            raise ValueError(f"{op}: ids must fit 64 bits, got {extreme}")
    exact = np.array(numbers, object)
    return Keys(Kind.INTEGERS, (exact % 2**64).astype(np.uint64), exact < 0)
