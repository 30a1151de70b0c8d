"""Many tables of bags, as in a recommender."""

import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import measure, oracle, peers
from benchmarks.measure import target
from benchmarks.sizes import sized
from benchmarks.workload import (
    Workload,
    optimizer,
    random_table,
    squared_error,
    trainer,
)

TABLES, BAGS, LENGTH, WIDTH = sized((26, 2048, 5, 32), tiny=(2, 256, 5, 32))


def many_tables(count):
    """Tables of 10^3 to 10^6 rows, no two of one height."""
    rng, heights = (
        np.random.default_rng(0),
        np.geomspace(1e3, sized(1e6, tiny=2e3), count).astype(int),
    )
    batches = np.stack([measure.zipf_ids(rng, n, (8, BAGS, LENGTH)) for n in heights], 1)
    y = rng.standard_normal((BAGS, count * WIDTH), np.float32)
    return Workload([random_table(rng, n, WIDTH) for n in heights], batches, y)


def loss(tables, ids, y):
    pooled = [jaxops.embedding_bag(bags, table) for bags, table in zip(ids, tables)]
    return squared_error(jnp.concatenate(pooled, 1), y)


def our_step(data):
    """Each table's ids are an array of their own, as FBGEMM's are one flat array."""
    return trainer(optimizer("adagrad"), data._replace(batches=map(list, data.batches)), loss)


def race():
    data = many_tables(TABLES)
    ours = our_step(data)
    contenders = {"jaxops": (ours, lambda number: ours.state[0][number])}
    offsets = np.arange(0, TABLES * BAGS * LENGTH + 1, LENGTH)
    flat = data._replace(batches=data.batches.reshape(len(data.batches), -1), offsets=offsets)
    if found := peers.fbgemm("adagrad", flat):
        contenders["FBGEMM"] = found
    n = TABLES // 2
    columns = data.y[:, n * WIDTH : (n + 1) * WIDTH]
    one = Workload(data.table[n], data.batches[:, n], columns, offsets[: BAGS + 1])
    for who, (step, read) in contenders.items():
        expected = oracle.expected_rows("adagrad", one)
        oracle.check(who, step, lambda read=read: read(n), one.table, expected)
    return measure.race({who: step for who, (step, _) in contenders.items()})


def main():
    times, goals = race(), []
    measure.table(f"{TABLES} tables of bags, Adagrad (ms)", list(times), [times.values()])
    if "FBGEMM" in times:
        goals.append(target("speed over FBGEMM", times["FBGEMM"] / times["jaxops"], at_least=2))
    measure.targets(goals)
