import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
import oracles
import recorded
from harness import close, normal
from jaxops import DenseTensor, embedding_bag, sequence_pool

modes = pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn", "max"])
TABLE = np.float32([1, 2, 4, 8])


@pytest.mark.slow
def test_recorded_sequence_pools(backend, x64):
    for case in recorded.load("sequence_pool"):

        def pool(x, lod, case=case):
            t = DenseTensor.from_array(x, lod)
            out = sequence_pool(t, case["pooltype"], pad_value=case["pad_value"])
            return out.to_array(), out.lod

        @jax.jit
        def run(x, lod, ct):
            out, pullback, out_lod = jax.vjp(lambda x: pool(x, lod), x, has_aux=True)
            return out, out_lod, pullback(ct)[0]

        x, ct = recorded.array(case["x"]), recorded.array(case["out_grad"])
        out, lod, grad = run(x, [np.array(level) for level in case["lod"]], ct)
        close(out, recorded.array(case["out"]), 1e-6)
        close(grad, recorded.array(case["x_grad"]), 1e-6)
        assert [level.tolist() for level in lod] == case["out_lod"]


def test_outer_levels_survive_and_new_offsets_do_not_recompile():
    traces = []

    @jax.jit
    def pool(t):
        traces.append(None)
        return sequence_pool(t, "SUM")

    data = [1, 2, 3, 4]
    out = pool(DenseTensor.from_array(data, [[0, 2, 3], [0, 1, 3, 4]]))
    assert (out.data().tolist(), out.lod[0].tolist()) == ([1, 5, 4], [0, 2, 3])
    assert pool(DenseTensor.from_array(data, [[0, 0, 3], [0, 4, 4, 4]])).data().tolist() == [
        10,
        0,
        0,
    ]
    assert len(traces) == 1
    deep = DenseTensor.from_array(data, [[0, 2], [0, 2, 3], [0, 1, 3, 4]])
    assert pool(pool(pool(deep))).data().tolist() == [10]


@modes
@pytest.mark.parametrize(("count", "bags", "row"), [(70, 5, (3,)), (9, 12, ()), (40, 9, (2, 65))])
@pytest.mark.slow
def test_random_bags_agree_with_a_loop(mode, count, bags, row, backend):
    rng = np.random.default_rng(count)

    @jax.jit
    def run(ids, table, offsets, weights):
        def bag(table):
            options = dict(mode=mode, per_sample_weights=weights, padding_idx=3)
            return embedding_bag(ids, table, offsets, **options)

        def loss(table):
            return jnp.sin(bag(table)).sum()

        return bag(table), jaxops.grad(loss)(table).to_dense(), jax.grad(loss)(table)

    for _ in range(5):
        ids, table, weights = rng.integers(-2, 9, count), normal(rng, 9, *row), normal(rng, count)
        offsets = np.array([0, *np.sort(rng.integers(0, count + 1, bags))])
        out, sparse, dense = run(ids, table, offsets, weights)
        close(out, oracles.bag(ids, table, offsets, mode, weights, 3))
        close(sparse, dense)


@modes
def test_bad_traced_ids_and_nan_spoil_only_their_own_bag(mode, backend):
    ids, table = jnp.array([[0, 4], [-1, -1], [2, -1], [3, 0]]), np.float32([1, 2, 4, np.nan])
    close(embedding_bag(ids, table, mode=mode), [np.nan, 0, 4, np.nan])
    weights = np.float32([[1, np.nan]])
    close(embedding_bag([[2, -1]], table, mode=mode, per_sample_weights=weights), [4])


BAD_OFFSETS = [
    ([0, 1, 2, 3, 4], []),
    ([-5, 1, 2, 2, 99], [0, 3]),
    ([0, 3, 1, 3, 4], [1, 2]),
    ([0, 3, 1, 2, 4], [1, 2, 3]),
    ([0, 2, 2, 5, 4], [2, 3]),
    ([3, 1, 2, 2, 1], [0, 1, 2, 3]),
]


@modes
def test_bad_traced_offsets_give_nan_in_the_bags_that_they_spoil(mode, backend):
    bag = jax.jit(lambda offsets: embedding_bag(np.arange(4), TABLE, offsets, mode=mode))
    for offsets, spoiled in BAD_OFFSETS:
        expected = oracles.bag(np.arange(4), TABLE, offsets, mode)
        expected[spoiled] = np.nan
        close(bag(jnp.array(offsets)), expected)


@pytest.mark.parametrize(("pooltype", "pool"), [("SUM", sum), ("MAX", max), ("LAST", max)])
def test_a_bad_traced_lod_gives_nan_and_no_padding(pooltype, pool, backend):
    @jax.jit
    def pooled(offsets):
        x = DenseTensor.from_array(TABLE, [offsets])
        return sequence_pool(x, pooltype, pad_value=-1).to_array()

    for offsets, spoiled in BAD_OFFSETS:
        parts = [TABLE[start:end] for start, end in itertools.pairwise(offsets)]
        expected = np.float32([pool(x) if x.size else -1 for x in parts])
        expected[spoiled] = np.nan
        close(pooled(jnp.array(offsets)), expected)


@pytest.mark.parametrize(("mode", "dtype"), [("max", "float32"), ("mean", "bfloat16")])
def test_bad_traced_offsets_into_a_sharded_table(mode, dtype):
    mesh = jax.make_mesh((2,), "x", (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        table = jax.device_put(jnp.asarray(TABLE, dtype), jax.P("x"))
        bag = jax.jit(embedding_bag, static_argnames="mode")
        found = bag(np.arange(4), table, np.array([0, 1, 3, 2]), mode=mode)
    close(np.float32(found), [1, 4 if mode == "max" else 3, np.nan])


def test_traced_starts_past_the_ids_and_offsets_that_begin_late():
    bag = jax.jit(embedding_bag, static_argnames="include_last_offset")
    found = bag(np.arange(4), TABLE, np.array([0, 1, 5]), include_last_offset=False)
    close(found, [1, np.nan, np.nan])
    close(bag(np.arange(4), TABLE, np.array([1, 3])), [6])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_integers_do_not_wrap(dtype):
    top, ids = np.iinfo(dtype).max, jnp.array([[0, 1, -1], [0, 0, 2], [0, 3, 1]])
    table, weights = np.array([top, 20, 5], dtype), np.tile([-300, 2, 1], (3, 1))
    assert embedding_bag(ids, table, padding_idx=2).tolist() == [top + 20, 2 * top, 0]
    weighed = embedding_bag(ids, table, per_sample_weights=weights)
    assert weighed.tolist() == [40 - 300 * top, 5 - 298 * top, 0]
    weighed = embedding_bag(ids, table, per_sample_weights=weights, mode="max")
    assert weighed.tolist() == [40, 2 * top, 0]
    assert embedding_bag(ids, table, mode="max").dtype == dtype
    assert embedding_bag([], table, [0, 0]).tolist() == [0]
    x = DenseTensor.from_array(table, [[0, 2, 2, 3]])
    assert sequence_pool(x, "SUM", pad_value=7).data().tolist() == [top + 20, 7, 5]


def test_32_bit_integers_are_summed_in_64_where_jax_has_them(x64):
    assert embedding_bag([[0, 0]], np.int32([2**31 - 1])).item() == 2**32 - 2


def test_ids_outside_any_bag_touch_no_row():
    with pytest.warns(UserWarning, match="leaves out 1 of the 3 ids"):
        g = jaxops.grad(lambda t: embedding_bag([1, 0, 2], t, [0, 2], padding_idx=0).sum())(TABLE)
    assert g.rows.tolist() == [1, 4, 4]


def test_sixteen_bit_rows_are_summed_in_float32(backend):
    out = embedding_bag(np.zeros((1, 1024), int), jnp.ones(2, jnp.bfloat16))
    assert (out.dtype, out.tolist()) == (jnp.bfloat16, [1024])


@modes
def test_empty_inputs(mode, backend):
    close(embedding_bag([], TABLE, [0, 0], mode=mode), [0])
    close(embedding_bag(np.zeros((2, 0), int), TABLE, mode=mode), [0, 0])
    assert embedding_bag([-1], TABLE, [0], mode=mode).shape == (0,)


def test_a_dense_tensor_brings_its_offsets():
    close(embedding_bag(DenseTensor.from_array([0, 1, 3], [[0, 2, 3]]), TABLE), [3, 8])


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_ids_may_be_a_column_as_in_paddle(jit):
    ids, weights = DenseTensor.from_array([[0], [1], [3]], [[0, 2, 3]]), np.float32([1, 2, 3])
    bag = jit(lambda *args, w=None: embedding_bag(*args, per_sample_weights=w))
    close(bag(ids, TABLE[:, None]), [[3], [8]])
    close(bag(ids, TABLE, w=weights), [5, 24])
    close(bag(ids.data(), TABLE, ids.lod[0], w=weights[:, None]), [5, 24])
    close(bag(ids.reset_lod([]), TABLE), [1, 2, 8])


def test_a_lod_may_have_no_sequence():
    x = DenseTensor.from_array(np.zeros((0, 1), int), [[0], [0]])
    assert x.recursive_sequence_lengths() == [[], []]
    pooled = jax.jit(lambda x: sequence_pool(x, "MAX"))(x)
    assert (pooled.shape, pooled.lod[0].tolist()) == ((0, 1), [0])
    assert embedding_bag(x, TABLE).shape == (0,)


@modes
def test_offsets_may_be_the_start_of_each_bag(mode, backend):
    def bag(table, ids, starts):
        return embedding_bag(ids, table, starts, mode=mode, include_last_offset=False)

    ids, starts = np.array([3, 0, 1, 1, 2]), np.int8([[0, 2, 3], [0, 0, 5]])
    expected = [oracles.bag(ids, TABLE, [*row, 5], mode) for row in starts]
    close(bag(TABLE, ids, starts[0].tolist()), expected[0])
    close(jax.jit(jax.vmap(bag, (None, None, 0)))(TABLE, ids, starts), expected)


def test_starts_of_bags_at_their_limits():
    def bag(ids, starts=None, table=TABLE):
        return embedding_bag(ids, table, starts, include_last_offset=False)

    close(bag(np.zeros(300, int), jnp.int8([0, 100])), [100, 200])
    close(bag([], [0]), [0])
    assert bag([], []).shape == (0,)
    close(bag(DenseTensor.from_array([0, 1, 3], [[0, 2, 3]])), [3, 8])
    close(jaxops.grad(lambda t: bag([3, 1, 3], [0, 1], t)[1])(TABLE).to_dense(), [0, 1, 0, 1])
    any_ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.int32)
    exported = jax.export.export(jax.jit(bag))(any_ids, jnp.array([0, 1]))
    close(exported.call(jnp.arange(4), jnp.array([0, 1])), [1, 14])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_starts_of_bags_agree_with_pytorch(mode, torch):
    args = np.array([3, 0, 1, 1, 2]), normal(np.random.default_rng(0), 4, 2), np.array([0, 2, 2, 3])
    expected = torch.nn.functional.embedding_bag(*map(torch.tensor, args), mode=mode)
    close(embedding_bag(*args, mode=mode, include_last_offset=False), expected.numpy())


def test_offsets_that_leave_ids_out_warn_unless_those_are_filler():
    with pytest.warns(UserWarning, match="include_last_offset=False") as caught:
        close(embedding_bag([0, 1, 2, 3], TABLE, [0, 2, 3]), [3, 4])
    assert caught[0].filename == __file__
    close(embedding_bag([0, 1, -1, 3], TABLE, [0, 2], padding_idx=3), [3])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: embedding_bag([0], TABLE), ValueError, "without offsets"),
        (lambda t: embedding_bag([[0]], TABLE, mode="min"), ValueError, "mode must be"),
        (lambda t: embedding_bag([0], TABLE, [0, 2]), ValueError, "must end at or before 1"),
        (lambda t: embedding_bag([0], TABLE, [0.0, 1.0]), TypeError, "offsets must be integers"),
        (lambda t: embedding_bag(t, TABLE, [1], include_last_offset=False), ValueError, "at 0"),
        (lambda t: embedding_bag(t, TABLE, [0, 3], include_last_offset=False), ValueError, "got 3"),
        (lambda t: embedding_bag(t, TABLE, [[0]], include_last_offset=False), ValueError, "vector"),
        (lambda t: embedding_bag([[4]], TABLE), IndexError, "below the height"),
        (
            lambda t: embedding_bag([[0]], TABLE, per_sample_weights=[1.0]),
            ValueError,
            "shape of ids",
        ),
        (lambda t: sequence_pool(t, "MIN"), ValueError, "pooltype must be"),
        (lambda t: sequence_pool(t, "AVERAGE"), TypeError, "inexact, got int32"),
        (lambda t: sequence_pool(t.reset_lod([]), "SUM"), ValueError, "must have a LoD"),
        (lambda t: sequence_pool(t.data(), "SUM"), TypeError, "must be a DenseTensor"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(DenseTensor.from_array([1, 2], [[0, 2]]))
