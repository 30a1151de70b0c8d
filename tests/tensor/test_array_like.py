"""A `DenseTensor` wherever an array would do."""

import copy
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from harness import close, same_bits
from jaxops import DenseTensor, LogQuantized, SelectedRows

tensor = DenseTensor.from_array
X = np.int32([[1, 2], [3, 4], [5, 6]])
BINARY = ["add", "sub", "mul", "floordiv", "mod", "pow", "and_", "or_", "xor", "lshift", "rshift"]
BINARY += ["lt", "le", "gt", "ge", "eq", "ne"]


def ragged(x=X):
    """The elements of ``x`` as a strided view, in sequences of one and two rows."""
    return tensor(x[..., ::-1])[..., ::-1].reset_lod([[0, 1, 3]])


def has_the_lod(t):
    return t.recursive_sequence_lengths() == [[1, 2]]


def test_operators_agree_with_numpy_and_keep_the_lod():
    def results(x, y):
        unary = [-x, +x, abs(x - 3), ~x]
        pairs = [(x, 3), (3, x), (x, y), (y, x), (x, [2, 3])]
        return unary + [getattr(operator, name)(a, b) for name in BINARY for a, b in pairs]

    y = X[::-1].copy()
    with jax.numpy_rank_promotion("allow"):
        actual = jax.jit(results)(ragged(), tensor(y))
    for result, expected in zip(actual, results(X, y), strict=True):
        close(np.asarray(result), expected, 0)
        assert has_the_lod(result)


def test_python_numbers_do_not_widen_a_tensor():
    t = ragged(X.astype(np.float16))
    same_bits(12 / t / 2 + t**-1 * 0, np.float16(12) / X.astype(np.float16) / np.float16(2))


def test_the_lod_goes_with_the_rows():
    t, square = ragged(), ragged(np.eye(3, dtype=np.int32))
    kept = [t @ X.T, square @ t, t.reshape(3, 1, 2), t.astype("int8"), t[:1] + t]
    lost = [tensor(X.T) @ t, square.reset_lod([]) @ t, t.reshape(2, 3), t[None] + t[None], t.T]
    assert all(map(has_the_lod, kept))
    assert [result.lod for result in lost] == [()] * 5
    close((t @ X.T).data(), X @ X.T)


def test_sizes_conversions_and_reductions():
    t = ragged()
    assert (len(t), t.ndim, t.size, t.T.tolist()) == (3, 2, 6, X.T.tolist())
    assert (int(t[1, 0]), float(t[1, 1]), t[:1, 1].item(), "abc"[t[0, 0]]) == (3, 4.0, 2, "b")
    for name in ["sum", "mean", "min", "max", "any", "all"]:
        close(getattr(t, name)(0), getattr(X, name)(0))
    same_bits(t.astype("float16"), X.astype(np.float16))


def test_reshape_is_a_view_if_it_can_be():
    t = tensor(X)
    assert t[1:].reshape(-1).tolist() == t[1:].reshape([4]).tolist() == [3, 4, 5, 6]
    assert t[1:].reshape(-1).is_shared_with(t)
    assert t.T.reshape(6).tolist() == [1, 3, 5, 2, 4, 6]


@pytest.mark.parametrize("xp", [np, jnp], ids=["numpy", "jax.numpy"])
def test_array_functions_give_their_own_arrays(xp):
    def results(x):
        shaped = [xp.reshape(x, (2, 3)), xp.reshape(x, -1, order="F"), xp.concatenate([x, x])]
        return [*shaped, xp.sum(x, 0), xp.max(x, 1), xp.where(x > 2, x, 0), xp.asarray(X) * x]

    for result, expected in zip(results(ragged()), results(xp.asarray(X))):
        assert type(result) is type(expected)
        same_bits(result, expected)


def test_arithmetic_under_transformations():
    t = ragged(X.astype(np.float32))
    close(jax.grad(lambda t: (t * t).sum(), allow_int=True)(t).data(), 2 * X)
    assert has_the_lod(jax.jit(lambda t: np.ones((3, 2), np.float32) * t)(t))
    batch = jax.vmap(tensor)(jnp.asarray(X))
    close((batch * tensor([1, 10])).to_array(), X * [1, 10])


def test_containers_find_a_tensor_by_identity():
    t, twin, donated = tensor(X), tensor(X), tensor(X)
    donated.holder.delete()
    here, there = (t.set_storage_properties(device) for device in jax.devices("cpu")[:2])
    items = [None, "x", ["x"], (), 1, [1, 2, 3], twin, twin.T, twin[:0], donated, there]
    items += [jax.eval_shape(lambda: t), SelectedRows([0], 3, X[:1]), here]
    assert items.index(here) == len(items) - 1
    assert t not in items
    assert t[:0] not in [1]
    assert {t: 1, twin: 2}[twin] == 2
    assert (bool(t == t), bool(t != t), bool(t == twin), bool(t != twin)) == (1, 0, 0, 1)
    assert (t == twin).all()


def test_truth():
    t = tensor([0, 1])
    assert all([t, t[:0], t[:1], tensor([False, False])])
    assert [bool(x) for x in (t[0], t[1], t[0] == t[0], t[0] < t[1], t[1:] > 1)] == [0, 1, 1, 1, 0]
    assert [bool(x) for x in (t == [0, 1], t == 1, t != [0, 1], t != 1)] == [1, 0, 0, 1]


def test_copies_and_pickles_are_whole():
    for t in (ragged(), ragged() > 2):
        for other in (copy.deepcopy(t), pickle.loads(pickle.dumps(t))):
            same_bits(other, t)
            assert has_the_lod(other)


IDS, CODES, ROWS = np.int32([2, 0]), np.int8([1, -128]), np.float32([0.5, 2, 4])
CALLS = {
    "embedding": (jaxops.embedding, IDS, ROWS),
    "quantized": (
        lambda i, *table: jaxops.embedding(i // 2, LogQuantized(*table)),
        IDS,
        CODES,
        ROWS,
    ),
    "embedding_bag": (
        lambda *args: jaxops.embedding_bag(*args[:3], per_sample_weights=args[3]),
        *(IDS, ROWS, np.int32([0, 2]), ROWS[:2]),
    ),
    "embedding_grad_sparse": (jaxops.embedding_grad_sparse, IDS, ROWS, ROWS[:2]),
    "dequantize_log": (jaxops.dequantize_log, CODES, ROWS),
    "share_data": (jaxops.share_data, ROWS),
    "setitem": (jaxops.setitem, ROWS, IDS, ROWS[:2]),
    "mask": (jaxops.setitem, ROWS, ROWS > 1, ROWS[0]),
    "window": (lambda x, i: jaxops.setitem(x, jax.ds(i, 2), [x[2], x[0]]), ROWS, np.int32(1)),
    "set_value": (lambda x, v, a: jaxops.set_value(x, v, starts=a, ends=[2]), ROWS, 7.0, IDS[1:]),
    "set_value_with_tensor": (jaxops.set_value_with_tensor, ROWS, ROWS[:1]),
    "SelectedRows": (lambda i, v, x: x + SelectedRows(i, 3, v) * x[1], IDS, ROWS[:2], ROWS),
    "from_dense": (SelectedRows.from_dense, ROWS, IDS),
    "sequence_pool": (
        lambda x, lod, pad: jaxops.sequence_pool(tensor(x, [lod]), "MAX", pad_value=pad),
        *(ROWS, np.int32([0, 0, 3]), ROWS[0]),
    ),
}


@pytest.mark.parametrize("jit", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", CALLS)
def test_every_operator_takes_tensors(name, jit):
    fun, *args = CALLS[name]

    def both(tensors, arrays):
        results = fun(*tensors), fun(*arrays)
        return [x.to_dense() if isinstance(x, SelectedRows) else x for x in results]

    run = jax.jit(both) if jit else both
    same_bits(*run(list(map(tensor, args)), list(map(jnp.asarray, args))))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: bool(t > 1), ValueError, r"\.any\(\) or \.all\(\)"),
        (lambda t: bool((t == 1) | (t == 2)), ValueError, "neither true nor false"),
        (lambda t: len(t[0, 0]), TypeError, "scalar has no len"),
        (lambda t: range(t[0]), TypeError, "only a scalar"),
        (lambda t: t + "1", TypeError, "unsupported operand"),
        (lambda t: t.reshape(4, -1), ValueError, r"\(3, 2\) to \(4, -1\)"),
        (lambda t: t.reshape(-2, -3), ValueError, "cannot reshape"),
        (lambda t: t.reshape(6, order="F"), TypeError, "jnp.reshape"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(tensor(X))
