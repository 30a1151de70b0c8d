"""Tables that are much smaller than their batch, whose duplicates a CPU sums with no sort."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import oracles
from harness import close, normal
from jaxops import SelectedRows, optim

RNG = np.random.default_rng(0)
ROWS, VALUE = RNG.choice([-1, 0, 2, 3, 7, 8], 100), normal(RNG, 100, 3)
VALUE[ROWS == 8] = np.nan


def step(table, rows, value):
    opt = optim.adamw(0.5, weight_decay=1.0)
    return table + opt.update(SelectedRows(rows, 8, value), opt.init(table), table)[0]


@pytest.mark.parametrize("sharded", [False, True])
def test_only_touched_rows_move(sharded, backend):
    table, sums = np.ones((8, 3), np.float32), oracles.to_dense(ROWS, 8, VALUE)
    expected = np.where(sums == 0, 1, 0.5 - 0.5 * np.sign(sums))
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    table = jax.device_put(table, jax.NamedSharding(mesh, P("x"))) if sharded else table
    close(jax.jit(step)(table, ROWS, VALUE), expected)


def test_merging(backend):
    merged, (rows, sums) = SelectedRows(ROWS, 8, VALUE).merge(), oracles.merge(ROWS, 8, VALUE)
    assert merged.rows.tolist() == rows.tolist()
    close(merged.value, sums)


@pytest.mark.parametrize(("slots", "sorted_batch"), [(100, False), (60, True)])
def test_the_batch_is_not_sorted(slots, sorted_batch):
    args = jax.device_put(
        (np.ones((8, 3), "f"), ROWS[:slots], VALUE[:slots]), jax.devices("cpu")[0]
    )
    lines = jax.jit(step).lower(*args).compile().as_text().splitlines()
    assert any(" sort(" in line and f"[{slots}]" in line for line in lines) == sorted_batch
