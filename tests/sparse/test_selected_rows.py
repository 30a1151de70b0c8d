import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO

import jaxops
import oracles
import recorded
from harness import close, same_bits
from jaxops import SelectedRows
from samples import example


@pytest.mark.bit_exact
def test_recorded_merges(backend, x64):
    for case in recorded.load("merge_selected_rows"):
        x, out = recorded.sparse(case["x"]), case["out"]
        merged, order = jaxops.merge_selected_rows(x), np.argsort(out["rows"])
        assert merged.rows.tolist() == sorted(out["rows"]) + [x.height] * (x.rows.size - order.size)
        value = np.asarray(merged.value)
        np.testing.assert_array_equal(value[: order.size], recorded.array(out["value"])[order])
        assert not value[order.size :].any()


@pytest.mark.parametrize("row", [(), (3,), (2, 2)])
def test_arithmetic(row, backend):
    (a, x), (b, y) = example(0, row), example(1, row)
    assert (a.shape, a.dtype) == (x.shape, x.dtype)
    sparse = [(a + b, x + y), (a - b, x - y), (-a, -x), (a * 2, 2 * x), (np.float32(2) * a, 2 * x)]
    sparse += [(a / 4, x / 4), (sum([a, b]), x + y), (a.merge(), x), (jnp.float32(3) * a, 3 * x)]
    for result, expected in sparse:
        close(result.to_dense(), expected)
    for dense in (y, jnp.asarray(y)):
        for result, expected in [(dense + a, x + y), (a + dense, x + y), (dense - a, y - x)]:
            close(result, expected)
        close(a - dense, x - y)


def test_unsigned_values_are_promoted_before_they_are_subtracted():
    close(jnp.full(2, 5.0) - SelectedRows([1], 2, np.uint8([2])), [5, 3])
    close(SelectedRows([1], 2, [5.0]) - jnp.ones(2, "uint8"), [-1, 4])


def test_empty_slots_have_no_derivative():
    a, x = example()
    close(jax.grad(lambda s: (a * s).to_dense().sum())(2.0), x.sum())
    for use in (SelectedRows.to_dense, lambda a: a.merge().value):
        g = jax.grad(lambda v, use=use: (use(SelectedRows(a.rows, 5, v)) ** 2).sum())(a.value)
        close(g, oracles.embedding(np.array([4, -1, 0, 4, -1, -1]), 2 * x))


def test_conversions():
    a, x = example()
    close(a.to_bcoo().todense(), x)
    for matrix in (a.to_bcoo(), BCOO.fromdense(x), BCOO.fromdense(x, nse=20)):
        close(SelectedRows.from_bcoo(matrix).to_dense(), x)
    close(
        SelectedRows.from_dense(x + 1, [4, 1, 4, -1]).to_dense(), (x + 1) * np.c_[[0, 1, 0, 0, 1]]
    )


def test_batch_axes_are_carried():
    (a, x), (b, y) = example(0), example(1)
    batch = jax.vmap(lambda v: SelectedRows(a.rows, 5, v))(jnp.stack([a.value, b.value]))
    assert batch.shape == (2, 5, 3)
    close(batch.to_dense(), [x, y])
    close(batch.merge().rows, [[0, 4, 5, 5, 5, 5]] * 2)
    close(SelectedRows.from_bcoo((batch + batch).to_bcoo()).to_dense(), [2 * x, 2 * y])


@pytest.mark.parametrize(("dtype", "count"), [(jnp.bfloat16, 1024), (jnp.float16, 4096)])
def test_sixteen_bit_duplicates_are_summed_in_float32(dtype, count, backend):
    table, ids = jnp.zeros((4, 1), dtype), np.ones(count, int)

    def loss(table):
        return jaxops.embedding(ids, table).sum()

    g = jaxops.grad(loss)(table)
    for result in (g.to_dense(), g.merge().to_dense(), table + g, jax.grad(loss)(table)):
        same_bits(result, np.array([[0], [count], [0], [0]], dtype))


def test_a_float32_update_leaves_a_table_its_dtype(backend):
    result = jnp.ones(2, jnp.bfloat16) + SelectedRows([1], 2, np.float32([2]))
    same_bits(result, np.array([1, 3], jnp.bfloat16))


@pytest.mark.parametrize("kind", ["equal", "sorted", "zipf", "uniform"])
def test_counts_are_exact(kind, backend):
    rng = np.random.default_rng(0)
    uniform = rng.integers(0, 512, 16384)
    zipf = rng.zipf(1.05, 16384) % 512
    ids = {"equal": uniform * 0 + 7, "sorted": np.sort(uniform), "zipf": zipf}.get(kind, uniform)
    g = SelectedRows(ids, 512, np.ones(16384, np.float32))
    close(g.merge().to_dense(), np.bincount(ids, minlength=512), 0)


@pytest.mark.parametrize("height", [0, 1, 4096, 10**6, 2**31 - 1])
def test_merging_enough_rows_for_a_radix_sort(height, x64):
    rng = np.random.default_rng(0)
    rows = rng.choice([-1, 0, height - 1, height, *rng.integers(0, height + 1, 5000)], 8193)
    value = rng.integers(1, 9, rows.size).astype(np.float32)
    merged = SelectedRows(rows, height, value).merge()
    live = (rows >= 0) & (rows < height)
    distinct, run = np.unique(rows[live], return_inverse=True)
    assert merged.rows.tolist() == [*distinct, *[height] * (rows.size - distinct.size)]
    close(merged.value, np.bincount(run, value[live], rows.size), 0)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about XLA:CPU")
def test_the_loop_of_the_radix_sort_is_one_native_function():
    def steps(batches):
        return jax.lax.map(lambda rows: SelectedRows(rows, 10**6, rows).merge().rows, batches)

    with jaxops.backend("xla"):
        text = jax.jit(steps).lower(np.zeros((2, 16_384), np.int32)).compile().as_text()
    assert re.search(r"s32\[16384\].* call\(.*xla_cpu_small_call", text)


def test_a_pickled_gradient_holds_its_values_once():
    g = jaxops.grad(lambda t: jaxops.embedding(jnp.arange(1000), t).sum())(jnp.ones((1000, 64)))
    assert g.value.nbytes < len(pickle.dumps(g)) < 1.2 * g.value.nbytes


def test_rows_beyond_int32_become_empty_slots():
    close(SelectedRows(np.array([2**32 + 1, 1 - 2**32, 2]), 3, [1.0, 1, 1]).to_dense(), [0, 0, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: SelectedRows([0.0], 2, [1.0]), TypeError, "rows must be integers"),
        (lambda a: SelectedRows([0, 1], 2, [1.0]), ValueError, r"got \(2,\) and \(1,\)"),
        (lambda a: SelectedRows([0], -1, [1.0]), ValueError, "height must be from 0"),
        (lambda a: SelectedRows([0], 2.0, [1.0]), TypeError, "height must be an integer"),
        (lambda a: a + SelectedRows([0], 6, np.ones((1, 3))), ValueError, "one shape"),
        (lambda a: a + 1.0, ValueError, "must have its shape"),
        (lambda a: a * np.ones(3), TypeError, "scaled by a scalar"),
        (lambda a: np.asarray(a), TypeError, "to_dense"),
        (lambda a: jaxops.merge_selected_rows(a.value), TypeError, "expected a SelectedRows"),
        (
            lambda a: jax.tree.structure(a).unflatten([a.rows * 0.5, a.value]).to_dense(),
            TypeError,
            "jax.tree.map.*is_leaf",
        ),
        (lambda a: SelectedRows.from_dense(np.ones(3), [3]), IndexError, "below the height"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(example()[0])
