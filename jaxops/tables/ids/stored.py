"""The saved form of a vocabulary: a flat dict of arrays.

No array is empty, because Orbax refuses those, and none has a 64-bit dtype, which JAX would
truncate. The hash tables are rebuilt on loading. Version 2 has these arrays, which are uint32
unless stated otherwise:

- ``version``, and ``checksum``: a CRC-32 of the others, with their shapes.
- ``settings``: the capacity, ``min_count``, the kind of id or 0, the calls so far, and ``shards``
  unless that is 1.
- ``last_seen``: for each seat, the last call that had its id, or 0 if it is free.
- ``ids``: for each seat, an integer's low and high word, or the length in bytes of a string and a
  zero. Then flags: 1 for a negative integer, and 2 for an id that does not inherit its row.
- ``text`` and ``text_overflow``, in uint8: the heads and the pages of `stored_texts`, in UTF-8.
  For integers each is one row of zeros.
- The previous four again, prefixed with ``waiting_``, for the ids that have no row yet, and the
  ``counts`` of those ids.
- Only for eviction by frequency, ``frequency``: each seat's uses, with its credit in the top byte.

Version 1 lays out the tails of its texts in another way, and has neither the flag 2, nor shards,
nor frequency. For integer ids its names and shapes are the same, so one Orbax target fits both.
"""

import zlib
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from jaxops._base.checks import MAX_HEIGHT
from jaxops._frontend.raw_ids import Keys, Kind, as_bytes
from jaxops.tables.ids import stored_texts
from jaxops.tables.ids.frequency import MOST_USES, Frequency
from jaxops.tables.ids.index import distinct
from jaxops.tables.ids.layout import Layout, Move
from jaxops.tables.ids.recency import FREE
from jaxops.tables.ids.roster import Roster
from jaxops.tables.ids.state import State, waiting_capacity

VERSION = 2
_TAIL_PLACES = {1: stored_texts.joined_places, 2: stored_texts.hashed_places}
_OP = "Vocabulary.from_arrays"
_ROSTER = ("last_seen", "ids", "text", "text_overflow")
_CONTENTS = ("version", "settings", *_ROSTER, *(f"waiting_{name}" for name in _ROSTER), "counts")
_IS_NEGATIVE, _WAS_CLAIMED = 1, 2


def save(state: State) -> dict[str, np.ndarray]:
    (capacity, shards), in_use = state.layout, state.owners.last_seen != FREE
    settings = [capacity, state.min_count, state.kind or 0, state.clock]
    arrays = {
        "version": np.array(VERSION, np.uint32),
        "settings": np.array(settings if shards == 1 else [*settings, shards], np.uint32),
        **_save_roster(state.owners, ""),
        **_save_roster(state.waiting, "waiting_"),
        "counts": state.counts.copy(),
    }
    arrays["ids"][:, 2] |= (in_use & ~state.inherits) * np.uint32(_WAS_CLAIMED)
    if frequency := state.owners.frequency:
        arrays["frequency"] = (frequency.uses | frequency.credits.astype(np.uint32) << 24) * in_use
    return arrays | {"checksum": np.array(checksum(arrays), np.uint32)}


def load(given: Mapping[str, ArrayLike]) -> State:
    if not isinstance(given, Mapping):
        raise TypeError(f"{_OP}: expected the dict from to_arrays, got {type(given).__name__}")
    if (version := _read(given, "version").tolist()) not in list(_TAIL_PLACES):
        raise ValueError(f"{_OP}: this release reads versions 1 and 2, got version {version}")
    arrays = {name: _read(given, name) for name in _CONTENTS}
    # If the checksum matches without "frequency", then an entry of that name is the user's own
    # data.
    if (crc := _read(given, "checksum").tolist()) != checksum(arrays) and "frequency" in given:
        arrays["frequency"] = _read(given, "frequency")
    _require(crc == checksum(arrays), "its checksum differs")

    _require(arrays["settings"].shape in ((4,), (5,)), "'settings' has the wrong shape")
    capacity, min_count, kind_number, clock, shards = [*arrays["settings"].tolist(), 1][:5]
    is_valid = min(capacity, min_count, shards) >= 1 and capacity <= MAX_HEIGHT
    _require(is_valid and kind_number <= max(Kind), "a setting is out of range")
    kind, room = Kind(kind_number) if kind_number else None, waiting_capacity(capacity, min_count)
    layout = Layout(capacity, shards)
    frequency = _load_frequency(arrays["frequency"], layout) if "frequency" in arrays else None
    owners = Roster(capacity, *_load_ids(arrays, "", kind, layout.seats, clock), frequency)
    _require(owners.size <= capacity, "it has more ids than its capacity")
    waiting = Roster(room, *_load_ids(arrays, "waiting_", kind, room, clock))
    counts = arrays["counts"].copy()
    _require(counts.shape == (room,) and counts.max() < min_count, "'counts' does not fit")
    inherits = arrays["ids"][:, 2] & _WAS_CLAIMED == 0
    return State(layout, min_count, kind, clock, owners, inherits, waiting, counts)


def checksum(arrays: Mapping[str, np.ndarray]) -> int:
    crc = 0
    for name in (*_CONTENTS, "frequency"):
        if (array := arrays.get(name)) is not None:
            crc = zlib.crc32(f"{name}{array.shape}".encode(), crc)
            crc = zlib.crc32(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data, crc)
    return crc


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(f"{_OP}: the saved vocabulary is damaged: {fault}")


def _read(given: Mapping[str, ArrayLike], name: str) -> np.ndarray:
    _require(name in given, f"it has no {name!r}")
    array, dtype = np.asarray(given[name]), np.dtype("uint8" if "text" in name else "uint32")
    _require(array.dtype.name == dtype.name, f"{name!r} must be {dtype}, got {array.dtype}")
    return array.astype(dtype, copy=False)


def _save_roster(roster: Roster, prefix: str) -> dict[str, np.ndarray]:
    seats = roster.seats_in_use()
    keys, ids = roster.keys.take(seats), np.zeros((len(roster.keys), 3), np.uint32)
    text: tuple[np.ndarray, np.ndarray]
    if keys.kind is Kind.INTEGERS:
        for column, words in enumerate([keys.codes, keys.codes >> np.uint64(32), keys.details]):
            ids[seats, column] = words.astype(np.uint32)
        text = np.zeros((1, 8), np.uint8), np.zeros((1, 256), np.uint8)
    else:
        texts = list(map(as_bytes, keys.details.tolist()))
        ids[seats, 0] = list(map(len, texts))
        text = stored_texts.spread(texts, seats, len(ids))
    arrays: list[np.ndarray] = [roster.last_seen.copy(), ids, *text]
    return {prefix + name: x for name, x in zip(_ROSTER, arrays)}


def _load_frequency(words: np.ndarray, layout: Layout) -> Frequency:
    uses = words & (2**24 - 1)
    _require(uses.shape == (layout.seats,) and uses.max() <= MOST_USES, "'frequency' does not fit")
    return Frequency(uses, (words >> 24).astype(np.int8))


def _load_ids(
    arrays: Mapping[str, np.ndarray], prefix: str, kind: Kind | None, count: int, clock: int
) -> tuple[Keys, np.ndarray]:
    """The id in each of ``count`` seats, and when it was last seen."""
    last_seen, ids, heads, pages = (arrays[prefix + name] for name in _ROSTER)
    fits = last_seen.shape == (count,) and ids.shape == (count, 3)
    _require(fits, "its arrays do not fit its capacity")
    _require(last_seen.max() <= clock, "an id was seen after the last call")
    seats = np.flatnonzero(last_seen)
    _require(kind or not seats.size, "it has ids of no kind")
    low, high, flags = ids.take(seats, axis=0).T
    if kind in (None, Kind.INTEGERS):
        negative = flags & _IS_NEGATIVE
        _require((negative <= high >> 31).all(), "an id does not fit 64 bits")
        _require(not (heads.any() or pages.any()), "its text belongs to no id")
        keys = Keys(Kind.INTEGERS, high.astype(np.uint64) << np.uint64(32) | low, negative != 0)
    else:
        fits = heads.ndim == 2 and len(heads) == count and heads.size > 0
        _require(fits, "its text does not fit its capacity")
        tails = stored_texts.tail_lengths(low, heads.shape[1])
        starts, shape = _TAIL_PLACES[int(arrays["version"])](seats, tails)
        _require(pages.shape == shape, "its text does not fit the lengths of its ids")
        keys = _decoded(kind, stored_texts.gather(heads.take(seats, axis=0), pages, starts, low))
    _require(len(distinct(keys)[0]) == len(keys), "an id has two rows")
    move = Move(np.arange(seats.size), seats, count)
    return Keys(keys.kind, move(keys.codes), move(keys.details)), last_seen.copy()


def _decoded(kind: Kind, texts: list[bytes]) -> Keys:
    if kind is Kind.BYTES:
        return Keys.of_texts(kind, texts)
    try:
        return Keys.of_texts(kind, [each.decode("utf-8", "surrogatepass") for each in texts])
    except UnicodeDecodeError as error:
        raise ValueError(f"{_OP}: the saved vocabulary is damaged: {error}") from None
