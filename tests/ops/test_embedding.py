import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxops
import oracles
import recorded
from harness import close, normal, same_bits
from jaxops import embedding, embedding_grad_sparse

TABLE = np.arange(1.0, 9.0, dtype=np.float32).reshape(4, 2)
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.mark.bit_exact
def test_recorded_cases(backend, x64):
    for case in recorded.load("embedding"):
        ids, weight, ct = (recorded.array(case[key]) for key in ("ids", "weight", "out_grad"))
        padding = case["padding_idx"]

        @jax.jit
        def run(ids, weight, ct, padding=padding):
            out, pullback = jax.vjp(lambda w: embedding(ids, w, padding_idx=padding), weight)
            sparse = embedding_grad_sparse(ids, weight, ct, padding_idx=padding)
            return out, pullback(ct)[0], sparse

        out, dense, sparse = run(ids, weight, ct)
        same_bits(out, recorded.array(case["out"]))
        expected = recorded.array(case["dense_grad"])
        np.testing.assert_array_equal(dense, expected)
        rows, value = np.asarray(sparse.rows), np.asarray(sparse.value)
        np.testing.assert_array_equal(oracles.to_dense(rows, sparse.height, value), expected)
        if not case["padding_used"]:
            assert rows.tolist() == case["sparse_grad"]["rows"]
            same_bits(value, recorded.array(case["sparse_grad"]["value"]))


def test_traced_bad_ids_read_nothing_else_and_get_no_gradient(backend):
    ids = jnp.array([1, -1, 4, -4, 2**31 - 1, -(2**31)])
    close(embedding(ids, TABLE[:, 0]), [3, 0, np.nan, 0, np.nan, 0])
    close(embedding(ids, TABLE[:, 0].astype(np.int32)), [3, 0, 0, 0, 0, 0])
    close(jax.grad(lambda t: embedding(ids, t).sum())(TABLE[:, 0]), [0, 1, 0, 0])
    close(jax.jvp(lambda t: embedding(ids, t), (TABLE[:, 0],), (TABLE[:, 1],))[1], [4, *[0] * 5])
    g = embedding_grad_sparse(ids, TABLE[:, 0], np.full(6, np.nan, np.float32))
    close(g.rows, [1, 4, 4, 4, 4, 4])
    close(g.value, [np.nan, 0, 0, 0, 0, 0])


def test_wide_ids_do_not_wrap(x64):
    close(embedding(jnp.array([2**32 + 1, 1 - 2**32]), TABLE[:, 0]), [np.nan, 0])
    close(embedding(jnp.array([2**32 - 1], jnp.uint32), TABLE[:, 0]), [np.nan])
    close(embedding(np.array([1 - 2**32]), TABLE[:, 0]), [0])


def test_narrow_ids_are_not_confused_with_a_padding_row_beyond_them():
    close(embedding(jnp.array([44], jnp.uint8), jnp.arange(400.0), padding_idx=300), [44])


@pytest.mark.parametrize("ids", [[4], np.array([2**32 + 1]), [2**70], np.uint64([2**63]), 4])
def test_host_id_past_the_end_raises(ids):
    with pytest.raises(IndexError, match="embedding: ids must be below the height 4"):
        embedding(ids, TABLE)


def test_every_kind_of_ids_gives_the_same_result(x64):
    plain = np.array([3, 0, 2])
    frozen = plain.copy()
    frozen.flags.writeable = False
    kinds = [plain.tolist(), tuple(plain), list(plain), frozen, np.repeat(plain, 2)[::2]]
    kinds += [
        pd.Series(plain, index=[7, 8, 9]),
        pd.Series(plain, dtype="Int64"),
        plain.astype(">i4"),
    ]
    kinds += [pd.Series(plain, dtype="category"), list(jnp.asarray(plain))]
    kinds += [make(plain, dtype) for dtype in INTEGERS for make in (np.array, jnp.array)]
    for ids in kinds:
        same_bits(embedding(ids, TABLE), TABLE[plain])
        close(jaxops.embedding_bag(ids, TABLE, [0, 3]), TABLE[plain].sum(0)[None])
        close(embedding_grad_sparse(ids, TABLE, TABLE[:3]).rows, plain)
    same_bits(embedding(np.uint8(3), TABLE, padding_idx=np.int64(0)), TABLE[3])


@pytest.mark.parametrize(
    ("ids", "name"),
    [
        ([1.0], "float64"),
        (jnp.ones(1), "float32"),
        ([True], "bool"),
        (pd.Series([1, None]), "float"),
    ],
)
def test_ids_that_are_not_integers_are_refused_by_name(ids, name):
    with pytest.raises(TypeError, match=f"ids must be integers, got {name}"):
        embedding(ids, TABLE)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: embedding([0], TABLE, padding_idx=-2), ValueError, "add the height: 2"),
        (lambda: embedding([0], TABLE, padding_idx=4), IndexError, "padding_idx must be below"),
        (lambda: embedding([0], TABLE, padding_idx=1.0), TypeError, "must be an integer"),
        (lambda: embedding([0], 1.0), ValueError, "row axis"),
        (lambda: embedding([0], jax.new_ref(jnp.ones(2))), TypeError, "got a Ref"),
        (lambda: embedding([0], {"a": 1}), TypeError, "weight must be an array, got dict"),
        (lambda: embedding_grad_sparse([0], TABLE, [1.0]), ValueError, r"shape \(1, 2\)"),
        (lambda: embedding_grad_sparse([0], [1, 2], [1]), TypeError, "floating"),
        (lambda: jaxops.backend("cuda"), ValueError, "must be one of"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_table_too_high_for_int32_is_refused():
    with pytest.raises(ValueError, match="height must be from 0"):
        jax.eval_shape(embedding, np.zeros(1, int), jax.ShapeDtypeStruct((2**31, 1), "int8"))


@pytest.mark.slow
@pytest.mark.parametrize("row", [(), (0,), (3,), (2, 3)])
@pytest.mark.parametrize("shape", [(), (0,), (2, 1)])
def test_ranks_and_empty_arrays(shape, row, backend):
    table = np.arange(4 * np.prod(row), dtype=np.float32).reshape(4, *row)
    ids = np.full(shape, 2)
    same_bits(embedding(ids, table), table[ids])
    g = jaxops.grad(lambda t: embedding(ids, t).sum())(table)
    close(g.to_dense(), jax.grad(lambda t: t[ids].sum())(table))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "bfloat16", "complex64"])
def test_table_dtypes(dtype, backend):
    table = (TABLE - 1).astype(jnp.dtype(dtype))
    same_bits(embedding([3, 0], table), table[[3, 0]])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("width", [8, 33, 80, 82])
def test_large_batches_of_narrow_rows(width, dtype):
    rng = np.random.default_rng(width)
    ids, table = rng.integers(-2, 52, (3, 200)), normal(rng, 50, width).astype(jnp.dtype(dtype))
    look_up = jax.jit(lambda ids, table: embedding(ids, table, padding_idx=7))
    expected = oracles.embedding(ids, table, 7)
    close(look_up(ids, table), expected, 0)
    close(jax.vmap(look_up, (1, None), 1)(ids, table), expected, 0)
    codes = rng.integers(-128, 128, table.shape, np.int8)
    dictionary = normal(rng, 128).astype(table.dtype)
    expected = oracles.embedding(ids, oracles.dequantize(codes, dictionary), 7)
    close(look_up(ids, jaxops.LogQuantized(codes, dictionary)), expected, 0)


def test_derivatives_of_repeated_rows(backend):
    w, ids = np.float32([1, 2, 3, 4]), [3, 3, 0]
    close(jax.jvp(lambda w: embedding(ids, w), (w,), (w,))[1], [4, 4, 1])
    close(jax.hessian(lambda w: (embedding(ids, w) ** 2).sum())(w), np.diag([2, 0, 0, 4]))


@pytest.mark.slow
def test_last_row_of_a_table_past_two_gibibytes():
    height = 2**24 + 1
    table = jax.jit(lambda: jaxops.setitem(jnp.zeros((height, 128), jnp.int8), -1, 5))()
    close(embedding([height - 1, height - 2], table), [[5] * 128, [0] * 128])
