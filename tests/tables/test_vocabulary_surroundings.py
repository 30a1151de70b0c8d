"""A `Vocabulary` among threads, forks, signals, and the columns that data loaders give."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from jaxops import DenseTensor, Vocabulary, hash_ids
from passes import first_by_default

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@contextlib.contextmanager
def at_line(number, action):
    """Call ``action`` at that line of those that the vocabulary runs, as a signal handler would."""
    lines = itertools.count()

    def trace(frame, event, _):
        if f"tables{os.sep}ids" not in frame.f_code.co_filename:
            return None
        # Python delivers no signal on the way out of a `with` block, where tracing has a line.
        if event == "line" and frame.f_code.co_name != "read" and next(lines) == number:
            action()
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def interrupt():
    raise KeyboardInterrupt


CALLS = {
    "claim": lambda v: v.claim(list("aaxxyyzq")),
    "remove": lambda v: v.remove(list("aq")),
    "grow": lambda v: v.grow_to(9),
    "evict": lambda v: v.evict(1),
}


@pytest.mark.parametrize("evict_by", ["frequency", "idle"])
@pytest.mark.parametrize("call", first_by_default(CALLS))
def test_a_call_that_is_interrupted_at_any_line_changes_nothing_or_finishes(call, evict_by):
    def make():
        v = Vocabulary(5, min_count=2, evict_by=evict_by, shards=2)
        v.claim(list("aabbccq")), v.claim(list("ddee"))
        return v

    def sequel(v):
        rows, claims = v.claim(list("axqqrr"))
        return rows.tolist(), claims.tags[rows >= 0].tolist(), int(v.to_arrays()["checksum"])

    CALLS[call](finished := make())
    outcomes = sequel(make()), sequel(finished)
    for line in itertools.count():
        v = make()
        with contextlib.suppress(KeyboardInterrupt), at_line(line, interrupt):
            CALLS[call](v)
            break
        assert sequel(v) in outcomes, line
    assert line > 20


def test_a_signal_handler_cannot_enter_a_call():
    v = Vocabulary(4)
    with pytest.raises(RuntimeError, match="signal handler"), at_line(40, v.to_arrays):
        v.claim([1, 2])
    assert v.claim([2])[0].tolist() == [0]


def test_threads_never_give_two_ids_one_row_and_every_snapshot_loads():
    v = Vocabulary(3000, evict_by="frequency")

    def work(seed):
        for ids in np.random.default_rng(seed).integers(9000, size=(40, 500)):
            rows, _ = v.claim(ids)
            assert len(set(zip(ids, rows))) == len(set(ids)) == len(set(rows))
            assert not np.isin(v.last_evicted, ids).any()
            Vocabulary.from_arrays(v.to_arrays())

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def test_no_snapshot_is_taken_beside_a_thread_that_assigns():
    v = Vocabulary(4)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(v.assign, [1]).result()
        for snapshot in (Vocabulary.to_arrays, pickle.dumps):
            with pytest.raises(RuntimeError, match=r"Vocabulary\.claim"):
                snapshot(v)
    assert len(Vocabulary.from_arrays(v.to_arrays())) == 1


def in_a_forked_worker(fun):
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def work():
        try:
            results.put(fun())
        except RuntimeError as error:
            results.put(str(error))

    (process := context.Process(target=work)).start()
    try:
        return results.get(timeout=30)
    finally:
        process.kill(), process.join()


@pytest.mark.parametrize("call", CALLS)
def test_a_forked_worker_cannot_change_a_vocabulary(call):
    v = Vocabulary(8)
    assert "forked worker" in in_a_forked_worker(lambda: CALLS[call](v))


def test_a_forked_worker_reads_ids_without_xla_even_if_a_thread_was_in_a_call():
    v, inside, forked = Vocabulary.from_ids([5, 6]), threading.Event(), threading.Event()

    def stop_halfway():
        with at_line(150, lambda: (inside.set(), forked.wait())):
            v.claim([7, 8])

    def read():
        ids = DenseTensor.from_sequences([[6], [5, 7]], capacity=4)
        return v.lookup(ids), v.lookup_sequences([[6], [5, 7]], capacity=4), hash_ids(ids, 9)

    expected = read()
    (thread := threading.Thread(target=stop_halfway)).start()
    assert inside.wait(30)
    found = in_a_forked_worker(read)
    forked.set(), thread.join()
    for ours, theirs in zip(found, expected, strict=True):
        assert type(ours.holder) is np.ndarray
        assert (ours.tolist(), ours.lod[0].tolist()) == (theirs.tolist(), [0, 1, 3])


BIG, WORDS = [2**60 + 1, None, 2**60 + 2], ["ant", None, os.fsdecode(b"caf\xc3\xa9")]
READERS = {
    "claim": lambda ids, **options: Vocabulary(9).claim(ids, **options)[0],
    "hash_ids": lambda ids, **options: hash_ids(ids, 2**31 - 1, **options),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("ids", "column"),
    [
        *((BIG, pd.Series(BIG, dtype=x)) for x in ("Int64", "int64[pyarrow]", object)),
        (BIG, pd.Series(BIG, dtype="Int64").astype("category")),
        (BIG, np.ma.array([BIG[0], 0, BIG[2]], mask=[0, 1, 0])),
        *((WORDS, pd.Series(WORDS, dtype=x)) for x in ("string", "category")),
        *((x, pa.array(x)) for x in (BIG, WORDS)),
        *((x, list(pa.array(x))) for x in (BIG, WORDS)),
        *((x, pa.chunked_array([pa.array(x).dictionary_encode()])) for x in (BIG, WORDS)),
    ],
)
def test_a_null_is_refused_or_masked(ids, column, reader):
    read = READERS[reader]
    with pytest.raises(TypeError, match="missing, pass where="):
        read(column)
    first, last = read(ids[::2])
    assert read(column, where=[True, False, True]).tolist() == [first, -1, last]


@pytest.mark.parametrize("reader", READERS)
def test_odd_texts(reader):
    read, uuids = READERS[reader], [bytes(range(15, -1, -1)), bytes(range(16))]
    assert len(set(read([os.fsdecode(b"caf\xe9"), "café", "caf"]))) == 3
    with pytest.raises(TypeError, match=r"ids\.view\('V16'\)"):
        read(np.array(uuids))
    np.testing.assert_equal(read(np.array(uuids).view("V16")), read(uuids))
    np.testing.assert_equal(read(pa.array(uuids, pa.binary(16))), read(uuids))
