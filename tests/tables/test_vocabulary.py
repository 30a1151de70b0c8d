"""`Vocabulary`: its histories against a dict, what it takes for an id, and what it refuses."""

import copy
import enum
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from dict_vocabulary import DictVocabulary
from jaxops import DenseTensor, Vocabulary
from jaxops._frontend import raw_ids
from jaxops.tables.ids import index, recency

IDS = {
    "64-bit": lambda n: n * 0x9E3779B97F4A7C15 % 2**64,
    "consecutive": lambda n: n,
    "multiples of 2**32": lambda n: n << 32,
    "same bits": lambda n: -1 - n // 2 + n % 2 * 2**64,
    "strings": lambda n: f"\ud800é{n // 3}" + "\0" * (n % 3),
    "bytes": lambda n: b"\xff%d" % (n // 3) + b"\0" * (n % 3),
}


def listed(result):
    return tuple(each.tolist() for each in result)


def follow_a_history(seed, id_of, capacity, min_count, calls, largest_batch=None, events=0.1):
    rng = np.random.default_rng(seed)
    ours, model = Vocabulary(capacity, min_count=min_count), DictVocabulary(capacity, min_count)
    changes_of_owner, had_owner = 0, set()

    def draw(call):
        size = rng.integers((largest_batch or capacity) + 1)
        hot, cold = (
            rng.zipf(1.3, size) % capacity + call // 4,
            rng.integers(6 * capacity, size=size),
        )
        return [id_of(n) for n in np.where(rng.random(size) < 0.5, hot, cold).tolist()]

    for call in range(calls):
        ids = draw(call)
        rows, fresh = listed(ours.assign(ids))
        assert (rows, fresh) == model.assign(ids)
        changes_of_owner += len(had_owner & set(fresh))
        had_owner |= set(fresh) - {-1}
        ids = draw(call)
        assert ours.lookup(ids).tolist() == model.lookup(ids)
        if rng.random() < events:
            idle_for = rng.integers(12)
            assert ours.evict(idle_for).tolist() == model.evict(idle_for)
        if call == calls // 2 or rng.random() < events:
            ours = Vocabulary.from_arrays(ours.to_arrays())
        if call == 2 * calls // 3:
            ours.grow_to(capacity + capacity // 4)
            model.grow_to(capacity + capacity // 4)
        assert len(ours) == len(model)
    assert changes_of_owner


@pytest.mark.parametrize("kind", IDS)
@pytest.mark.parametrize(("capacity", "min_count"), [(1, 1), (7, 1), (7, 2), (60, 3), (500, 2)])
def test_a_history_matches_a_dict(kind, capacity, min_count):
    follow_a_history(capacity + len(kind), IDS[kind], capacity, min_count, calls=60)


@pytest.mark.parametrize("min_count", [1, 2])
@pytest.mark.parametrize("samples", [4, 256])
def test_scans_that_span_many_calls_find_the_idlest(monkeypatch, min_count, samples):
    monkeypatch.setattr(recency, "_CHUNK", 64)
    monkeypatch.setattr(recency, "_SAMPLES", samples)
    follow_a_history(samples, IDS["64-bit"], 1200, min_count, 300, largest_batch=120, events=0.01)


@pytest.mark.slow
def test_a_history_with_more_rows_than_one_chunk():
    follow_a_history(0, IDS["64-bit"], 140_000, 1, calls=30, largest_batch=30_000, events=0)


@pytest.mark.parametrize("kind", ["same bits", "strings"])
def test_colliding_hashes_change_no_row(monkeypatch, kind):
    monkeypatch.setattr(raw_ids, "hash", len, raising=False)
    monkeypatch.setattr(index, "_buckets", lambda codes, _: (codes % 3).astype(np.int64))
    follow_a_history(0, IDS[kind], 30, 2, calls=40)


@pytest.mark.parametrize("shift", [0, 16, 32, 47])
def test_patterned_ids_make_short_chains(shift):
    codes = np.arange(2**16, dtype=np.uint64) << np.uint64(shift)
    assert np.bincount(index._buckets(codes, 3 * codes.size)).max() < 14


def test_the_idlest_id_makes_way_and_lookup_does_not_count_as_use():
    v = Vocabulary(3)
    for each in (10, 20, 30, 10):
        v.assign(each)
    v.lookup(20)
    assert listed(v.assign([40, 40])) == ([1, 1], [1, -1])
    assert listed(v.assign([50, 30, 60])) == ([0, 2, 1], [0, 1, -1])
    assert v.lookup([10, 20, 40]).tolist() == [-1, -1, -1]


def test_an_id_earns_its_row_and_earns_it_again():
    v = Vocabulary(2, min_count=3)
    assert v.assign(["a", "b", "b"])[0].tolist() == [-1, -1, -1]
    assert listed(v.assign(["a", "b"])) == ([-1, 0], [0, -1])
    assert (len(v), v.evict(0).tolist(), len(v)) == (1, [0], 0)
    assert v.assign(["b", "a", "b"])[0].tolist() == [-1, 0, -1]


@pytest.mark.parametrize("min_count", [1, 2])
def test_memory_follows_the_capacity(min_count):
    capacity, size = 400_000, 10_000
    tracemalloc.start()
    try:
        v = Vocabulary(capacity, min_count=min_count)
        for start in range(0, 3 * capacity, size):
            v.assign(np.arange(start, start + size))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(v) == (capacity if min_count == 1 else 0)
    assert held <= 64 * capacity


def test_an_integer_is_known_by_its_value():
    v = Vocabulary(8)
    assert v.assign([-1, 2**64 - 1, 2**63, -(2**63), 2**63 + 1, 255])[0].tolist() == [*range(6)]
    assert v.lookup(np.array([-1, -(2**63)])).tolist() == [0, 3]
    assert v.lookup(np.array([2**64 - 1, 2**63], np.uint64)).tolist() == [1, 2]
    assert v.lookup([np.int8(-1), np.uint8(255), np.uint64(2**64 - 1)]).tolist() == [0, 5, 1]
    assert v.lookup([np.array([-1]), np.array([2**63 + 1], np.uint64)]).tolist() == [[0], [4]]


class Name(enum.StrEnum):
    A = "a"


SEVENS = [
    [7, 5, 7],
    (np.int16(7), jnp.array(5), np.array(7)),
    *(np.array([7, 5, 7], dtype) for dtype in ("i1", "u2", ">i8", "u8", object)),
    np.array([7, 0, 5, 0, 7])[::2],
    np.ma.array([7, 5, 7]),
    jnp.array([7, 5, 7]),
    *(pd.Series([7, 5, 7], [2, 1, 0], dtype) for dtype in ("int64", "UInt64", "category")),
    pd.Index([7, 5, 7]),
]
LETTERS = [
    ["a", "bé", "a"],
    [Name.A, np.str_("bé"), "a"],
    *(np.array(["a", "bé", "a"], dtype) for dtype in ("U9", "T", object)),
    *(pd.Series(["a", "bé", "a"], dtype=dtype) for dtype in (object, "string", "category")),
]


@pytest.mark.parametrize(
    ("first", "ids"),
    [
        *((5, ids) for ids in SEVENS),
        *(("bé", ids) for ids in LETTERS),
        (b"b", np.array([b"a", b"b", b"a"])),
        (b"b", [np.bytes_(b"a"), b"b", b"a"]),
    ],
)
def test_every_container_gives_the_same_rows(first, ids):
    v = Vocabulary(2)
    v.assign(first)
    rows, fresh = v.assign(ids)
    assert type(rows) is type(fresh) is np.ndarray
    assert rows.dtype == fresh.dtype == np.int32
    assert listed((rows, fresh, v.lookup(ids))) == ([1, 0, 1], [1, -1, -1], [1, 0, 1])


def test_a_jax_array_made_under_x64_keeps_its_bits():
    with jax.enable_x64(True):
        ids = jnp.array([5, 2**32 + 5])
    assert Vocabulary(2).assign(ids)[0].tolist() == [0, 1]
    assert Vocabulary(2).assign([ids])[0].tolist() == [[0, 1]]


@pytest.mark.parametrize("ids", [7, "a", np.ones((2, 3), int).T, [[], []], np.empty((0, 4))])
def test_rows_have_the_shape_of_the_ids(ids):
    v = Vocabulary(1)
    rows, fresh = v.assign(ids)
    assert rows.shape == v.lookup(ids).shape == np.shape(ids)
    assert fresh.shape == (np.size(ids),)


def test_an_empty_batch_is_a_call_of_any_kind_and_lookup_settles_no_kind():
    v = Vocabulary(2)
    v.assign([])
    assert v.lookup([7]).tolist() == [-1]
    assert repr(v) == "Vocabulary(0 of 2 rows in use, min_count=1)"
    v.assign(["a"])
    v.assign(np.array([], int))
    assert (v.evict(2).tolist(), v.evict(1).tolist()) == ([], [0])


def test_the_callers_arrays_are_neither_kept_nor_changed():
    v, ids = Vocabulary(2), np.array([4, 5], np.uint64)
    rows, fresh = v.assign(ids)
    assert ids.tolist() == [4, 5]
    ids[:] = rows[:] = fresh[:] = 9
    assert v.lookup([4, 5, 9]).tolist() == [0, 1, -1]


def test_where_leaves_padding_unread():
    v, ids = Vocabulary(2), np.array([["a", None], ["b", "a"]])
    assert listed(v.assign(ids, where=pd.notna(ids))) == ([[0, -1], [1, 0]], [0, 1, -1, -1])
    assert v.lookup(ids, where=[True, False]).tolist() == [[0, -1], [1, -1]]


@pytest.mark.parametrize("fill", [-1, 0])
def test_the_padding_of_a_tensor_is_no_id(fill):
    v, ids = Vocabulary(3), DenseTensor.from_sequences([[9, -1], [0]], capacity=5, fill=fill)
    assert v.lookup(ids).tolist() == [-1] * 5
    rows, fresh = v.assign(ids)
    assert rows.tolist() == fresh.tolist() == [0, 1, 2, -1, -1]
    assert rows.recursive_sequence_lengths() == [[2, 1]]
    assert v.lookup(ids.reshape(-1, 1)).tolist() == [[0], [1], [2], [-1], [-1]]
    assert v.lookup(ids, where=ids != 9).tolist() == [-1, 1, 2, -1, -1]


def test_sequences_of_raw_ids_are_one_call():
    v = Vocabulary(4)
    sequences = [np.array([2**64 - 1], np.uint64), [], np.array([-1, 2**40]), (-1,)]
    rows, fresh = v.assign_sequences(sequences, capacity=6)
    assert listed((rows, fresh)) == ([0, 1, 2, 1, -1, -1], [0, 1, 2, -1, -1, -1])
    assert rows.recursive_sequence_lengths() == [[1, 0, 2, 1]]
    assert v.evict(1).size == 0
    found = v.lookup_sequences([[2**40, 3], [-1]])
    assert (found.tolist(), found.lod[0].tolist(), len(v)) == ([2, -1, 1], [0, 2, 3], 3)


def assigning(ids, **options):
    return lambda v: v.assign(ids, **options)


@pytest.mark.parametrize("min_count", [1, 2])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (assigning([8, 1.0]), TypeError, "integers or strings, got 1.0"),
        (assigning(np.ones(2)), TypeError, "got float64"),
        (assigning([8, True]), TypeError, "got True"),
        (assigning(np.ones(2, bool)), TypeError, "got bool"),
        (assigning([8, None]), TypeError, "got None"),
        (assigning([np.timedelta64(1, "s")]), TypeError, "integers or strings"),
        (assigning(pd.Series(["a", None])), TypeError, "got (nan|None)"),
        (assigning(pd.Series([8, None], dtype="Int64")), TypeError, "integers or strings"),
        (assigning(np.ma.array([8, 9], mask=[0, 1])), TypeError, "missing"),
        (assigning([8, "a"]), TypeError, "one kind, got integers and strings"),
        (assigning(["a", b"a"]), TypeError, "one kind, got strings and bytes"),
        (assigning(["a"]), TypeError, "got strings for a vocabulary of integers"),
        (lambda v: v.lookup(b"a"), TypeError, "got bytes for a vocabulary of integers"),
        (assigning([[8], [8, 9]]), TypeError, "assign_sequences"),
        (assigning([np.ones((2, 2), int), np.ones((2, 3), int)]), TypeError, "assign_sequences"),
        (assigning([8, 2**64]), ValueError, "fit 64 bits"),
        (assigning([8, -(2**63) - 1]), ValueError, "fit 64 bits"),
        (assigning([1, 2, 2, 8, 9]), ValueError, "4 distinct ids, more than .* capacity of 3"),
        (assigning([8], where=[1]), TypeError, "where must be booleans"),
        (assigning([8], where=[True, True]), ValueError, "where must broadcast"),
        (lambda v: jax.jit(v.assign)(8), TypeError, "before jit"),
        (lambda v: jax.jit(lambda x: v.assign([x]))(8), TypeError, "before jit"),
        (lambda v: jax.jit(v.lookup)(DenseTensor.from_array([8])), TypeError, "before jit"),
        (lambda v: v.assign_sequences([[8, 9]], capacity=1), ValueError, "have 2 ids"),
        (lambda v: v.assign_sequences(["ab", "c"]), TypeError, "each sequence must be a list"),
        (lambda v: v.evict(-1), ValueError, "idle_for must be from 0"),
        (lambda v: v.evict(1.0), TypeError, "idle_for must be an integer"),
        (lambda v: v.grow_to(2), ValueError, "capacity must be from 3"),
    ],
)
def test_a_refused_call_changes_nothing(call, error, message, min_count):
    v = Vocabulary(3, min_count=min_count)
    v.assign([1, 1, 2])
    before = v.to_arrays()
    with pytest.raises(error, match=message):
        call(v)
    np.testing.assert_equal(v.to_arrays(), before)


def test_a_refused_first_batch_settles_no_kind():
    v = Vocabulary(1)
    with pytest.raises(ValueError, match="2 distinct ids"):
        v.assign(["a", "b"])
    assert v.assign([7, 7, 7])[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("capacity", "min_count", "error"),
    [(0, 1, ValueError), (2**31, 1, ValueError), (4, 0, ValueError), (1e3, 1, TypeError)],
)
def test_bad_settings(capacity, min_count, error):
    with pytest.raises(error, match=r"Vocabulary: (capacity|min_count) must be"):
        Vocabulary(capacity, min_count=min_count)


@pytest.mark.parametrize("kind", IDS)
@pytest.mark.parametrize("evict_by", ["idle", "frequency"])
@pytest.mark.parametrize("shards", [1, 4])
def test_ids_come_back_out_and_a_copy_goes_on_alike(kind, evict_by, shards):
    rng, owners = np.random.default_rng(shards), {}
    v = Vocabulary(30, evict_by=evict_by, shards=shards)
    for call in range(80):
        ids = [IDS[kind](n) for n in (rng.zipf(1.1, 12) % 200).tolist()]
        twin = copy.copy(v)
        if call % 9 == 8:
            assert v.remove(ids).tolist() == sorted(owners[x] for x in owners.keys() & ids)
            rows = {}
        else:
            rows = dict(zip(ids, v.claim(ids)[0].tolist()))
            assert rows == dict(zip(ids, twin.claim(ids)[0].tolist()))
            assert all(owners.get(x, row) == row for x, row in rows.items())
        for evicted in v.last_evicted.tolist():
            del owners[evicted]
        owners |= rows
        if call == 40:
            v.grow_to(41)
        assert v.ids_of(list(owners.values())).tolist() == list(owners)
        assert np.flatnonzero(v.in_use).tolist() == sorted(owners.values())
        assert len(v) <= v.capacity < v.height == len(v.in_use) and not v.in_use[-1]


@pytest.mark.parametrize("capacity", [8, 13, 800])
def test_new_ids_go_to_each_shard_in_turn(capacity):
    v = Vocabulary(capacity, shards=4)
    assert v.height % 4 == 0
    for first in (0, capacity):
        rows, _ = v.claim(np.arange(first, first + capacity))
        np.testing.assert_equal(rows // (v.height // 4), np.arange(capacity) % 4)


def test_from_ids_keeps_the_order_of_a_table():
    v = Vocabulary.from_ids(list("abcde"), 6, shards=4, min_count=3)
    assert v.lookup(list("edcba")).tolist() == [4, 3, 2, 1, 0]
    for ids, message in [("aba", "'a' twice"), ("abcd", "capacity of 3"), (["ab"], None)]:
        with pytest.raises(ValueError, match=message or "a vector"):
            Vocabulary.from_ids(list(ids) if message else [ids], 3)


def test_eviction_by_frequency_keeps_common_ids_and_lets_them_go_once_they_are_idle():
    v, rare = Vocabulary(20, evict_by="frequency"), iter(np.arange(1, 10**4).reshape(-1, 9))
    v.claim([0] * 50)
    for _ in range(10):
        v.claim(next(rare))
    assert v.lookup(0) == 0
    for _ in range(100):
        v.claim(next(rare))
    assert v.lookup(0) == -1


@pytest.mark.parametrize(
    ("ids", "fill", "dtypes"),
    [
        ([-5, 7], -1, ("int64", "int64")),
        ([7, 2**63], 0, ("uint64", "uint64")),
        ([7, 2**63], -1, ("uint64", object)),
        ([-1, 2**64 - 1], None, (object, object)),
        (["a", "b"], "", (object, object)),
    ],
)
def test_the_dtype_of_ids_is_that_of_the_whole_vocabulary(ids, fill, dtypes):
    v = Vocabulary.from_ids(ids, 3)
    filled = v.ids_of(jnp.array([[1, 2], [-1, 3]]), fill=fill)
    assert filled.tolist() == [[ids[1], fill], [fill, fill]]
    assert (v.ids_of(0).dtype, filled.dtype) == dtypes
    for row, message in [(2, "no id owns row 2"), (-1, "owns row -1"), (4, "from -1 to 3")]:
        with pytest.raises(ValueError, match=message):
            v.ids_of([0, row])
