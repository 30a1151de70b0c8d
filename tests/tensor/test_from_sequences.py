"""`DenseTensor.from_sequences`, and what the operators make of its padding."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxops
from jaxops import DenseTensor

TABLE = np.random.default_rng(0).standard_normal((6, 3), np.float32)
BATCHES = [[[1, 2, 1], [], [5]], [[], [], []], [[4], [0, 3], [2, 2, 5, 1]]]
POOLS = {
    "SUM": lambda rows: rows.sum(0),
    "AVERAGE": lambda rows: rows.mean(0),
    "SQRT": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "MAX": lambda rows: rows.max(0),
    "FIRST": lambda rows: rows[0],
    "LAST": lambda rows: rows[-1],
}
MODES = dict(SUM="sum", AVERAGE="mean", SQRT="sqrtn", MAX="max")


@pytest.mark.parametrize(
    "sequences",
    [
        [[4, 5], [], [6]],
        (range(4, 6), (), iter([np.uint8(6)])),
        [np.array([4, 5]), np.array([]), np.array([6])],
        [np.array([4, 5], np.uint64), [], np.array([6], np.int64)],
        [jnp.array([4, 5]), pd.Series([]), pd.Series([6], [3])],
        pd.Series([[4, 5], [], [6]], [2, 1, 0]),
    ],
)
def test_it_packs_any_sequences(sequences):
    t = DenseTensor.from_sequences(sequences)
    assert (t.dtype, t.tolist(), t.lod[0].tolist()) == (np.int32, [4, 5, 6], [0, 2, 2, 3])


def test_no_sequences_and_the_rows_of_a_matrix():
    assert DenseTensor.from_sequences([]).lod[0].tolist() == [0]
    assert DenseTensor.from_sequences([], capacity=2, fill=7).tolist() == [7, 7]
    assert DenseTensor.from_sequences(jnp.ones((2, 3), int)).lod[0].tolist() == [0, 3, 6]


def test_ids_keep_their_bits(x64):
    assert DenseTensor.from_sequences([[-(2**63)], [2**40]]).tolist() == [-(2**63), 2**40]
    assert DenseTensor.from_sequences([[1], [2**64 - 1]]).tolist() == [1, 2**64 - 1]
    assert DenseTensor.from_sequences([[]]).dtype == np.int64
    with pytest.raises(ValueError, match="int64 cannot hold"):
        DenseTensor.from_sequences([[2**64 - 1]], capacity=2)


@pytest.mark.parametrize(
    ("sequences", "options", "error", "message"),
    [
        ([[1, 2], [3]], dict(capacity=2), ValueError, "have 3 ids, but capacity is 2"),
        ([[]], dict(capacity=-1), ValueError, "capacity must be from 0"),
        ([[1]], dict(capacity=2.0), TypeError, "capacity must be an integer"),
        ([[1]], dict(capacity=2, fill=0.5), TypeError, "fill must be an integer"),
        ([[1]], dict(capacity=2, fill=2**40), ValueError, "int32 cannot hold"),
        ([[2**32 + 5]], {}, ValueError, "int32 cannot hold.*assign_sequences.*x64"),
        ([np.array([-(2**40)])], {}, ValueError, "int32 cannot hold"),
        ([[2**31]], dict(capacity=2), ValueError, "int32 cannot hold"),
        ([[1, 2.0]], {}, TypeError, "got 2.0"),
        ([np.array([1]), np.array([True])], {}, TypeError, "True"),
        ([["a"]], {}, TypeError, "got strings.*assign_sequences"),
        ([1, 2], {}, TypeError, "each sequence must be a list or a vector of ids, got int"),
        ([[1], None], {}, TypeError, "got NoneType"),
        ([{1, 2}], {}, TypeError, "got set"),
        ([[[1], [2]]], {}, TypeError, "expected an id, got a sequence"),
        ([np.ones((2, 2), int)], {}, ValueError, "must be a vector"),
        (7, {}, TypeError, "a list of sequences, got int"),
    ],
)
def test_refusals(sequences, options, error, message):
    with pytest.raises(error, match=f"from_sequences: .*{message}"):
        DenseTensor.from_sequences(sequences, **options)


def check_against_slices(pool, pooltype, fill):
    """One trace serves every batch, with the values and gradients of a plain loop."""
    traces = []

    def scored(pooled):
        return jnp.sin(pooled + 1).sum(), pooled

    def plain(table, sequences):
        pools = [POOLS[pooltype](table[np.array(s)]) if s else jnp.zeros(3) for s in sequences]
        return scored(jnp.stack(pools))

    @jax.jit
    def ours(table, ids):
        traces.append(ids)
        return jaxops.grad(lambda table: scored(pool(table, ids)), has_aux=True)(table)

    for sequences in BATCHES:
        grad, pooled = ours(TABLE, DenseTensor.from_sequences(sequences, capacity=7, fill=fill))
        dense_grad, expected = jax.grad(plain, has_aux=True)(TABLE, sequences)
        np.testing.assert_allclose(pooled, expected, atol=1e-5)
        np.testing.assert_allclose(grad.to_dense(), dense_grad, atol=1e-5)
    assert len(traces) == 1


@pytest.mark.parametrize("pooltype", MODES)
@pytest.mark.parametrize("fill", [-1, 0])
def test_bags_leave_out_the_padding(backend, pooltype, fill):
    def pool(table, ids):
        return jaxops.embedding_bag(ids, table, mode=MODES[pooltype])

    check_against_slices(pool, pooltype, fill)


@pytest.mark.parametrize("pooltype", POOLS)
def test_sequence_pool_leaves_out_the_padding(backend, pooltype):
    def pool(table, ids):
        return jaxops.sequence_pool(jaxops.embedding(ids, table), pooltype).to_array()

    check_against_slices(pool, pooltype, fill=0)


def test_a_padded_tensor_works_outside_jit():
    ids = pickle.loads(pickle.dumps(DenseTensor.from_sequences([[1, 2], [3]], capacity=5)))
    rows = jaxops.embedding(DenseTensor.from_array(ids), TABLE)
    np.testing.assert_array_equal(rows, [*TABLE[1:4], [0, 0, 0], [0, 0, 0]])
    means = jaxops.embedding_bag(ids, TABLE, mode="mean")
    np.testing.assert_allclose(means, [TABLE[1:3].mean(0), TABLE[3]], atol=1e-6)
    for raised in (DenseTensor.from_array(jnp.exp(rows), rows.lod), (rows + 1).reset_lod(ids.lod)):
        x = np.asarray(raised)
        sums = jaxops.sequence_pool(raised, "SUM")
        np.testing.assert_allclose(sums, [x[0] + x[1], x[2]], atol=1e-6)
    with pytest.raises(ValueError, match="must end at or before 2"):
        DenseTensor.from_array([1, 2], ids.lod)


def test_paddles_files_have_no_place_for_padding(tmp_path):
    ids, path = DenseTensor.from_sequences([[1, 2], [3]], capacity=5), tmp_path / "ids.pdtensor"
    with pytest.raises(ValueError, match="must end at 5, got 3"):
        jaxops.save_paddle(ids, path)
    jaxops.save_paddle(ids[:3].reset_lod(ids.lod), path)
    assert jaxops.load_paddle(path).recursive_sequence_lengths() == [[2, 1]]


def test_raw_sequences_train_as_under_dense_adam():
    def loss(table, rows):
        return jnp.sin(jaxops.embedding_bag(rows, table, mode="mean") + 1).sum()

    def dense_loss(table, sequences):
        means = [table[vocabulary.lookup(ids)].mean(0) for ids in sequences if ids]
        return jnp.sin(jnp.stack(means) + 1).sum()

    vocabulary, opt, dense_opt = (
        jaxops.Vocabulary(6),
        jaxops.optim.adam(0.1, catch_up=True),
        optax.adam(0.1),
    )
    step, table, expected = jaxops.make_step(loss, opt), jnp.array(TABLE), jnp.array(TABLE)
    state, dense_state = opt.init(table), dense_opt.init(expected)
    for sequences in ([["a", "b", "a"], []], [["c"], ["d"]], [["b"], ["e", "c"]]):
        rows, _ = vocabulary.assign_sequences(sequences, capacity=4)
        table, state, _ = step(table, state, rows)
        updates, dense_state = dense_opt.update(
            jax.grad(dense_loss)(expected, sequences), dense_state
        )
        expected += updates
    np.testing.assert_allclose(jaxops.optim.catch_up(table, state)[0], expected, atol=1e-4)
