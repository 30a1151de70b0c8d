"""`Vocabulary.claim` in a full vocabulary, beside the reference Adam step, a dict and pandas."""

import itertools
import statistics
import time
import tracemalloc
from collections import OrderedDict

import numpy as np

import jaxops
from benchmarks import measure
from benchmarks.measure import target
from benchmarks.sizes import sized
from benchmarks.workload import COUNT, HEIGHT, optimizer, trainer, workload

ROUNDS, CALLS, PEER_CALLS = sized((5, 100, 5), tiny=(1, 4, 1))
# The id that has each rank in popularity.
PATTERNS = {
    "64-bit": lambda ranks: ranks.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15),
    "consecutive": lambda ranks: ranks,
    "multiples of 2^32": lambda ranks: ranks.astype(np.uint64) << np.uint64(32),
    "strings": lambda ranks: [f"user-{rank:016x}" for rank in ranks.tolist()],
}


def batches(pattern, capacity):
    """Batches that fill a vocabulary, and then Zipf(1.05) ones. No batch comes twice."""
    rng, ids_of = np.random.default_rng(0), PATTERNS[pattern]
    filling = np.array_split(rng.permutation(capacity) + 1, capacity // COUNT + 1)
    zipf = (rng.zipf(1.05, COUNT) for _ in itertools.count())
    return map(ids_of, filling), map(ids_of, zipf)


class WithDict:
    """The same policy in an ``OrderedDict``, but for the order of ids within a batch."""

    def __init__(self, capacity):
        self.capacity, self.rows = capacity, OrderedDict()

    def assign(self, ids):
        ids = ids if isinstance(ids, list) else ids.tolist()
        rows, batch, new = self.rows, dict.fromkeys(ids), []
        for each in batch:
            if each in rows:
                rows.move_to_end(each)
                batch[each] = rows[each]
            else:
                new.append(each)
        for each in new:
            is_full = len(rows) == self.capacity
            batch[each] = rows[each] = rows.popitem(last=False)[1] if is_full else len(rows)
        fresh = np.full(len(ids), -1, np.int32)
        fresh[: len(new)] = list(map(batch.get, new))
        return np.fromiter(map(batch.get, ids), np.int32, len(ids)), fresh


class WithPandas:
    """The same in a ``pandas.Index``. That cannot change, so a batch with new ids rebuilds it."""

    def __init__(self, pandas, ids):
        self.pandas, self.index = pandas, pandas.Index(ids)
        self.last_seen, self.clock = np.arange(len(ids), dtype=np.int32), len(ids)

    def assign(self, ids):
        self.clock += 1
        places, distinct = self.pandas.Index(ids).factorize()
        rows = self.index.get_indexer(distinct)
        is_new = rows < 0
        self.last_seen[rows[~is_new]] = self.clock
        rows[is_new] = taken = np.argpartition(self.last_seen, is_new.sum())[: is_new.sum()]
        self.last_seen[taken] = self.clock
        owners = self.index.to_numpy(copy=True)
        owners[taken] = distinct[is_new]
        self.index = self.pandas.Index(owners, self.index.dtype, copy=False)
        return rows[places], np.pad(taken, (0, len(ids) - taken.size), constant_values=-1)


def settled(vocabulary, pattern, turnovers=1.5):
    """A full vocabulary's call and its stream, after about so many evictions for each row."""
    filling, stream = batches(pattern, vocabulary.capacity)
    for ids in filling:
        for _ in range(getattr(vocabulary, "min_count", 1)):
            vocabulary.assign(ids)
    for ids in itertools.islice(stream, round(2 * turnovers * vocabulary.capacity / COUNT)):
        vocabulary.assign(ids)
    return getattr(vocabulary, "claim", vocabulary.assign), stream


def timed(assign, stream, calls):
    """Milliseconds for each call."""
    times = []
    for ids in list(itertools.islice(stream, calls)):
        start = time.perf_counter()
        rows, _ = assign(ids)
        times.append(1000 * (time.perf_counter() - start))
    has_row = rows >= 0
    pairs = set(zip(np.asarray(ids)[has_row].tolist(), rows[has_row].tolist()))
    assert len(pairs) == len(dict(pairs)) == len(np.unique(rows[has_row])), "ids share a row"
    return times


def bytes_for_each_row(pattern, **options):
    tracemalloc.start()
    vocabulary = jaxops.Vocabulary(HEIGHT, **options)
    settled(vocabulary, pattern, turnovers=0.1)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held / vocabulary.capacity


def contenders():
    """Each one's `assign`, its stream of batches, and the calls in a round."""
    for pattern in PATTERNS:
        calls = CALLS // 4 if pattern == "strings" else CALLS
        yield ("jaxops", pattern), (*settled(jaxops.Vocabulary(HEIGHT), pattern), calls)
    tall, counting = jaxops.Vocabulary(10 * HEIGHT), jaxops.Vocabulary(HEIGHT, min_count=2)
    yield ("jaxops, ten million rows", "64-bit"), (*settled(tall, "64-bit"), CALLS)
    yield ("jaxops, `min_count=2`", "64-bit"), (*settled(counting, "64-bit"), CALLS)
    by_frequency = jaxops.Vocabulary(HEIGHT, evict_by="frequency")
    yield ("jaxops, by frequency", "64-bit"), (*settled(by_frequency, "64-bit"), CALLS)
    for pattern in ("64-bit", "strings"):
        assign, stream = settled(with_dict := WithDict(HEIGHT), pattern)
        yield ("dict", pattern), (assign, stream, PEER_CALLS)
        if pandas := measure.peer("pandas"):
            yield ("pandas", pattern), (WithPandas(pandas, list(with_dict.rows)).assign, stream, 2)


def main():
    entrants, step = dict(contenders()), trainer(optimizer("adam"), workload())
    rounds, adam = {name: [] for name in entrants}, float("inf")
    for _ in range(ROUNDS):
        adam = min(adam, measure.race({"adam": step}, rounds=1)["adam"])
        time.sleep(0.03)  # lets XLA's threads stop spinning
        for name, entrant in entrants.items():
            rounds[name].append(timed(*entrant))

    means, rows = {}, [["The reference Adam step", "", adam, None]]
    for name, times in rounds.items():
        means[name] = min(map(statistics.mean, times))
        rows.append([*name, means[name], max(map(max, times))])
    header = ["", "Ids", "Mean (ms)", "Worst (ms)"]
    measure.table(f"Claiming {COUNT:,} ids", header, rows)

    memory = {
        "64-bit": bytes_for_each_row("64-bit"),
        "64-bit, `min_count=2`": bytes_for_each_row("64-bit", min_count=2),
        "strings of 21 characters": bytes_for_each_row("strings"),
    }
    measure.table("Bytes for each row", list(memory), [memory.values()])
    million, ten_million = means["jaxops", "64-bit"], means["jaxops, ten million rows", "64-bit"]
    measure.targets(
        [
            target("a million rows, time over the Adam step's", million / adam, at_most=1),
            target("ten million rows, time over a million's", ten_million / million, at_most=1.5),
            target("bytes for each row", memory["64-bit"], at_most=64),
            target("  with `min_count=2`", memory["64-bit, `min_count=2`"], at_most=64),
        ]
    )
