"""Reading ids of any size or kind on the host, so that no two of them become one."""

import contextlib
import dataclasses
import enum
import hashlib
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxops._frontend.input_types import HostArray

HostIds: TypeAlias = int | np.integer | str | bytes | HostArray | Sequence["HostIds"]

# A vector of ids that has been checked: an array of integers, or a list of built-in values.
PlainIds: TypeAlias = np.ndarray | list[Any]

_FOR_SEQUENCES = (
    "Pass lists of equal length. Vocabulary.claim_sequences, assign_sequences, lookup_sequences "
    "and DenseTensor.from_sequences take one list of lists that differ in length."
)
_FOR_MISSING = "If an id is missing, pass where= with False in its place."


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

    def equals(self, other: "Keys") -> np.ndarray:
        return (self.codes == other.codes) & (self.details == other.details)


def as_id_array(op: str, ids: Any) -> np.ndarray:
    """``ids`` as a NumPy array, not yet checked. A list gives objects, and so does a null."""
    if type(ids) is np.ndarray:
        return ids
    if np.ma.is_masked(ids):
        return np.where(ids.mask, np.array(None), ids.data.astype(object))
    # With a null, Arrow and pandas give NumPy floats for integers, or another id in its place.
    if hasattr(ids, "to_pylist") and getattr(ids, "null_count", False):
        ids = ids.to_pylist()
    elif hasattr(ids, "isna") and np.asarray(ids.isna()).any():
        ids = ids.astype(object)
    try:
        # Left to itself, NumPy makes floats of `[-1, 2**63]` and strings of `[7, "a"]`.
        return np.asarray(ids) if hasattr(ids, "__array__") else np.array(ids, object)
    except jax.errors.TracerArrayConversionError:
        raise TypeError(
            f"{op}: ids must be known on the host, got a traced value. Call it before jit."
        ) from None
    except ValueError as error:
        raise TypeError(f"{op}: ids must have one shape. {_FOR_SEQUENCES}") from error


def plain_ids(op: str, ids: np.ndarray) -> PlainIds:
    """Check that each entry of a vector is an id."""
    if ids.dtype.kind in "iu":
        return ids
    if not ids.size:
        return np.empty(0, np.int64)
    if ids.dtype.kind == "f":
        raise TypeError(
            f"{op}: ids that are numbers must be integers, got {ids.dtype}. If pandas made floats "
            "of a column with a missing value, read that column with dtype='Int64'."
        )
    if ids.dtype.kind not in "OSUTV" or ids.dtype.names or ids.dtype.isbuiltin == 2:
        raise TypeError(f"{op}: ids must be integers or strings, got {ids.dtype}")
    items = ids.tolist()
    if ids.dtype.kind == "S":
        _check_nothing_is_cut(op, items, ids.itemsize)
    return items if set(map(type, items)) <= _KINDS.keys() else [_plain(op, x) for x in items]


def as_keys(op: str, ids: PlainIds) -> Keys:
    """The keys of ids that are all of one kind."""
    if isinstance(ids, np.ndarray):
        return Keys(Kind.INTEGERS, ids.astype(np.uint64), ids < 0)
    kind, *others = sorted(_KINDS[each] for each in set(map(type, ids)))
    if others:
        raise TypeError(f"{op}: ids must be of one kind, got {kind.plural} and {others[0].plural}")
    return _integer_keys(op, ids) if kind is Kind.INTEGERS else Keys.of_texts(kind, ids)


def as_bytes(text: str | bytes) -> bytes:
    """UTF-8, in which the lone surrogates of undecodable file names are kept."""
    return text.encode("utf-8", "surrogatepass") if isinstance(text, str) else text


def digest(text: str | bytes) -> int:
    """A 64-bit hash that is the same in every process. Stored tables depend on it."""
    return int.from_bytes(hashlib.blake2b(as_bytes(text), digest_size=8).digest(), "little")


def _check_nothing_is_cut(op: str, items: list[bytes], size: int) -> None:
    """NumPy drops the zeros at the end of bytes. That is right for text, which it pads so."""
    if min(map(len, items)) < size and _NOT_TEXT.search(b" ".join(items).decode(errors="replace")):
        raise TypeError(
            f"{op}: an array of dtype S{size} cannot tell the zero bytes at the end of a binary id "
            f"from padding. Pass ids.view('V{size}') if every id has {size} bytes, or "
            "ids.tolist() if the zeros are padding."
        )


_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f\ufffd]")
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
    if hasattr(item, "as_py"):  # a scalar of Arrow's
        return _plain(op, item.as_py())
    if isinstance(item, list | tuple | np.ndarray | jax.Array):
        raise TypeError(f"{op}: expected an id, got a sequence. {_FOR_SEQUENCES}")
    raise TypeError(f"{op}: ids must be integers or strings, got {item!r}. {_FOR_MISSING}")


def _integer_keys(op: str, numbers: list[int]) -> Keys:
    for dtype in (np.int64, np.uint64):
        with contextlib.suppress(OverflowError):
            return as_keys(op, np.array(numbers, dtype))
    for extreme in (min(numbers), max(numbers)):
        if not -(2**63) <= extreme < 2**64:
            raise ValueError(f"{op}: ids must fit 64 bits, got {extreme}")
    exact = np.array(numbers, object)
    return Keys(Kind.INTEGERS, (exact % 2**64).astype(np.uint64), exact < 0)
