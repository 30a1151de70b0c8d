"""The saved form of a vocabulary: a flat dict of arrays.

None is empty, which Orbax refuses, and none has 64 bits, which JAX would cut. Hash tables are
rebuilt. Version 1 has these, in uint32 unless they say otherwise:

- ``version``, and ``checksum``: a CRC-32 of the others, with their shapes.
- ``settings``: the capacity, ``min_count``, the kind of id or 0, and the calls so far.
- ``last_seen``: for each row, the last call that had its id, or 0 if it is free.
- ``ids``: for each row, an integer's low word, its high word and whether it is negative, or the
  length in bytes of a string and two zeros.
- ``text`` and ``text_overflow``, in uint8: the strings in UTF-8, as `stored_texts` lays them out.
  For integers, ``text`` has one row.
- The last four again for the ids that have no row yet, after ``waiting_``, and their ``counts``.
"""

import zlib
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from jaxops._base.checks import MAX_HEIGHT
from jaxops._frontend.raw_ids import Keys, Kind
from jaxops.tables.ids import stored_texts
from jaxops.tables.ids.index import distinct
from jaxops.tables.ids.roster import Entries, Roster
from jaxops.tables.ids.state import State, waiting_capacity

VERSION = 1
_OP = "Vocabulary.from_arrays"
_ROSTER = ("last_seen", "ids", "text", "text_overflow")
_CONTENTS = ("version", "settings", *_ROSTER, *(f"waiting_{name}" for name in _ROSTER), "counts")


def save(state: State) -> dict[str, np.ndarray]:
    settings = [state.owners.capacity, state.min_count, state.kind or 0, state.clock]
    arrays = {
        "version": np.array(VERSION, np.uint32),
        "settings": np.array(settings, np.uint32),
        **_save_roster(state.owners, ""),
        **_save_roster(state.waiting, "waiting_"),
        "counts": state.counts.copy(),
    }
    return arrays | {"checksum": np.array(checksum(arrays), np.uint32)}


def load(given: Mapping[str, ArrayLike]) -> State:
    if not isinstance(given, Mapping):
        raise TypeError(f"{_OP}: expected the dict from to_arrays, got {type(given).__name__}")
    if (version := _read(given, "version").tolist()) != VERSION:
        raise ValueError(f"{_OP}: this release reads version {VERSION}, got version {version}")
    arrays = {name: _read(given, name) for name in _CONTENTS}
    _require(_read(given, "checksum").tolist() == checksum(arrays), "its checksum differs")

    _require(arrays["settings"].shape == (4,), "'settings' has the wrong shape")
    capacity, min_count, kind_number, clock = arrays["settings"].tolist()
    is_valid = 1 <= capacity <= MAX_HEIGHT and min_count >= 1 and kind_number <= max(Kind)
    _require(is_valid, "a setting is out of range")
    kind, room = Kind(kind_number) if kind_number else None, waiting_capacity(capacity, min_count)
    owners = _load_roster(arrays, "", kind, capacity, clock)
    waiting = _load_roster(arrays, "waiting_", kind, room, clock)
    counts = arrays["counts"].copy()
    _require(counts.shape == (room,) and counts.max() < min_count, "'counts' does not fit")
    return State(min_count, kind, clock, owners, waiting, counts)


def checksum(arrays: Mapping[str, np.ndarray]) -> int:
    crc = 0
    for name in _CONTENTS:
        array = arrays[name]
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
    rows, keys, times = roster.entries()
    last_seen = np.zeros(roster.capacity, np.uint32)
    last_seen[rows] = times
    ids = np.zeros((roster.capacity, 3), np.uint32)
    if keys.kind is Kind.INTEGERS:
        for column, words in enumerate([keys.codes, keys.codes >> np.uint64(32), keys.details]):
            ids[rows, column] = words.astype(np.uint32)
        text = stored_texts.spread([], rows[:0], height=1)
    else:
        texts = keys.details.tolist()
        if keys.kind is Kind.STRINGS:
            texts = [text.encode("utf-8", "surrogatepass") for text in texts]
        ids[rows, 0] = list(map(len, texts))
        text = stored_texts.spread(texts, rows, roster.capacity)
    return {prefix + name: x for name, x in zip(_ROSTER, (last_seen, ids, *text))}


def _load_roster(
    arrays: Mapping[str, np.ndarray], prefix: str, kind: Kind | None, capacity: int, clock: int
) -> Roster:
    last_seen, ids, text, overflow = (arrays[prefix + name] for name in _ROSTER)
    fits = last_seen.shape == (capacity,) and ids.shape == (capacity, 3)
    _require(fits, "its arrays do not fit its capacity")
    _require(last_seen.max() <= clock, "an id was seen after the last call")
    rows = np.flatnonzero(last_seen)
    _require(kind or not rows.size, "it has ids of no kind")
    low, high, negative = ids.take(rows, axis=0).T
    if kind in (None, Kind.INTEGERS):
        _require((negative <= high >> 31).all(), "an id does not fit 64 bits")
        _require(not (text.any() or overflow.any()), "its text belongs to no id")
        keys = Keys(Kind.INTEGERS, high.astype(np.uint64) << np.uint64(32) | low, negative != 0)
    else:
        _require(text.ndim == 2 and len(text) == capacity, "its text does not fit its capacity")
        keys = _load_texts(kind, low, text.take(rows, axis=0), overflow)
    _require(len(distinct(keys)[0]) == len(keys), "an id has two rows")
    return Roster.of(Entries(rows, keys, last_seen.take(rows)), capacity)


def _load_texts(kind: Kind, lengths: np.ndarray, starts: np.ndarray, overflow: np.ndarray) -> Keys:
    fits = starts.shape[1] and stored_texts.fits(overflow, lengths, starts.shape[1])
    _require(fits, "its text does not fit the lengths of its ids")
    texts = stored_texts.gather(starts, overflow, lengths)
    if kind is Kind.BYTES:
        return Keys.of_texts(kind, texts)
    try:
        return Keys.of_texts(kind, [each.decode("utf-8", "surrogatepass") for each in texts])
    except UnicodeDecodeError as error:
        raise ValueError(f"{_OP}: the saved vocabulary is damaged: {error}") from None
