"""The native kernels against NumPy and optax, on batches that are shared among threads.

The tables of cases in the other files run on these kernels too, under `pytest -m exhaustive`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
import oracles
from cases import CASES
from harness import close, kernels_in, normal, same_bits, trees_close
from jaxops import DenseTensor, LogQuantized, SelectedRows, optim

pytestmark = pytest.mark.usefixtures("native")
exhaustive = pytest.mark.exhaustive
on_arm64 = [exhaustive, pytest.mark.arm64_sample]

TOLERANCE = {"float32": 1e-4, "float64": 1e-11, "bfloat16": 2e-2, "float16": 2e-3}
# Several bands and a short last vector; then other dtypes, and other ways of cutting a row.
ROWS = [
    (131, "float32"),
    pytest.param(33, "float16", marks=on_arm64),
    *(
        pytest.param(*row, marks=exhaustive)
        for row in [
            (64, "bfloat16"),
            (1, "float64"),
            (70, "float64"),
            (7, "float32"),
            (12, "float16"),
            (47, "bfloat16"),
            (815, "float32"),
        ]
    ),
]
HEIGHT = 500


def bad_ids(rng, count):
    """A hot row, ordinary rows, and the ids most likely to reach outside a buffer."""
    worst = [-1, HEIGHT, -(2**31), 2**31 - 1, 2**30, -HEIGHT]
    ids = np.where(rng.random(count) < 0.3, 7, rng.integers(0, HEIGHT, count))
    ids[rng.choice(count, 12, replace=False)] = worst * 2
    return ids.astype(np.int32)


def inputs(width, dtype):
    rng = np.random.default_rng(width)
    count = max(1500, 70_000 // width)
    table, value = (normal(rng, n, width).astype(jnp.dtype(dtype)) for n in (HEIGHT, count))
    return rng, table, bad_ids(rng, count), value


@pytest.mark.parametrize(("width", "dtype"), ROWS)
def test_lookups_and_decoding_copy_bits(width, dtype, x64):
    rng, table, ids, _ = inputs(width, dtype)
    same_bits(
        jaxops.embedding(jnp.array(ids), table, padding_idx=3), oracles.embedding(ids, table, 3)
    )
    codes = rng.integers(-128, 128, table.shape, np.int8)
    dictionary = normal(rng, 128).astype(table.dtype)
    decoded = oracles.dequantize(codes, dictionary)
    same_bits(jaxops.dequantize_log(codes, dictionary), decoded)
    found = jaxops.embedding(jnp.array(ids), LogQuantized(codes, dictionary))
    same_bits(found, oracles.embedding(ids, decoded))


@pytest.mark.parametrize(
    "mode", ["mean", *(pytest.param(m, marks=exhaustive) for m in ("sum", "sqrtn", "max"))]
)
@pytest.mark.parametrize(("width", "dtype"), ROWS)
def test_bags_with_bad_ids_and_offsets(width, dtype, mode, x64):
    rng, table, ids, value = inputs(width, dtype)
    offsets = np.sort(rng.integers(0, ids.size, 200)).astype(np.int32)
    offsets[[0, 20, 90, 150, 190, 195]] = [-5, 0, -(2**31), 3, ids.size + 1, 2**31 - 1]
    clean = np.maximum.accumulate(offsets.clip(0, ids.size))

    @jax.jit
    def pool(ids, offsets, weights):
        return jaxops.embedding_bag(ids, table, offsets, mode=mode, per_sample_weights=weights)

    expected = oracles.bag(ids, np.float64(table), clean, mode, np.float64(value[:, 0]))
    assert 0 < np.isnan(expected).mean() < 0.1
    expected[(clean != offsets)[:-1] | (clean != offsets)[1:]] = np.nan
    close(np.float64(pool(ids, offsets, value[:, 0])), expected, TOLERANCE[dtype])


@pytest.mark.parametrize(("width", "dtype"), ROWS)
def test_merging_and_adding_sum_before_they_round(width, dtype, x64):
    _, table, ids, value = inputs(width, dtype)
    value[(ids < 0) | (ids >= HEIGHT)] = np.nan
    sparse = SelectedRows(ids, HEIGHT, value)
    rows, sums = oracles.merge(ids, HEIGHT, np.float64(value))
    same_bits(sparse.merge().rows, rows)
    close(np.float64(sparse.merge().value), sums, TOLERANCE[dtype])
    expected = np.float64(table) + oracles.to_dense(ids, HEIGHT, np.float64(value))
    for addend in (sparse, sparse.merge()):
        close(np.float64(table + addend), expected, 2 * TOLERANCE[dtype])


@pytest.mark.parametrize("height", [1, 2047, 2048, 2**22, 2**31 - 1])
def test_sorting_takes_one_two_or_three_passes(height):
    rng = np.random.default_rng(0)
    rows = rng.choice([-1, 0, height - 1, height, *rng.integers(0, height + 1, 900)], 1500)
    merged = SelectedRows(rows, height, np.ones((rows.size, 131), np.float32)).merge()
    distinct, counts = np.unique(rows[(rows >= 0) & (rows < height)], return_counts=True)
    assert merged.rows.tolist() == [*distinct, *[height] * (rows.size - distinct.size)]
    assert merged.value[: distinct.size, -1].tolist() == counts.tolist()


@exhaustive
@pytest.mark.arm64_sample
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_to_sixteen_bits_is_numpys(dtype):
    """Every value of the dtype, plus a quarter, a half and three quarters of its spacing."""
    dtype = jnp.dtype(dtype)
    table = np.tile(np.arange(2**16, dtype=np.uint16).view(dtype), 4).reshape(-1, 64)
    with np.errstate(all="ignore"):
        wide = np.float32(table)
        fraction = np.repeat(np.float32([0, 0.25, 0.5, 0.75]), 2**16).reshape(table.shape)
        step = np.nan_to_num(np.float32(np.spacing(table)) * fraction, posinf=0, neginf=0)
        expected = np.float32((wide + step).astype(dtype))
    found = np.float32(table + SelectedRows(np.arange(len(table)), len(table), step))
    is_flushed = np.abs(wide) < 2.0**-110  # XLA's threads flush float32's subnormals to zero
    np.testing.assert_array_equal(found[~is_flushed], expected[~is_flushed])


def _odd_arithmetic(g, p):
    size = jnp.abs(g).max(tuple(range(1, g.ndim)), keepdims=True)
    steps = jnp.where(jnp.isfinite(g), jnp.floor(p + 9).astype(int) * 0.1 + jnp.tanh(p), 0)
    steps += (
        jnp.sin(g) * jax.lax.logistic(p) + jnp.arctan2(p, 2) + jnp.log1p(p**2) - jnp.expm1(-(p**2))
    )
    return jnp.exp(-size) * steps + jnp.log(1 + p**2) ** 1.5 + (2 + g**2) ** -3 + jnp.minimum(g, p)


OPTIMIZERS = {
    "adamw": optim.adamw(0.1, eps=1e-3),
    "rowwise_adagrad": optim.rowwise_adagrad(0.1),
    "sgd": optim.sgd(0.1),
    "nesterov": optim.sgd(optax.linear_schedule(0.1, 0.01, 3), 0.9, nesterov=True),
    "adagrad": optim.adagrad(0.1, eps=1e-3),
    "rmsprop": optim.rmsprop(0.1, eps=1e-3, centered=True, momentum=0.5),
    "adam per row": optim.adam(0.1, eps=1e-3, per_row_count=True),
    "lion": optim.lazy(optax.lion(0.1)),
    "adamax": optim.lazy(optax.adamax(0.1)),
    "adabelief": optim.lazy(optax.adabelief(0.1)),
    "clipped": optim.lazy(optax.chain(optax.clip(0.5), optax.sgd(0.1))),
    "odd": optim.lazy(optax.stateless_with_tree_map(_odd_arithmetic)),
}


def check_updates(opt, width, dtype, tolerance=2e-4):
    """Each batch touches every row but the last, so the others move as in the dense optimizer."""
    rng = np.random.default_rng(0)
    start = jnp.asarray(normal(rng, 300, width), dtype)
    rows = np.concatenate([rng.permutation(299), [-1, 300, 2**31 - 1], rng.integers(0, 299, 300)])

    @jax.jit
    def step(table, state, grad):
        updates, state = opt.update(grad, state, table)
        return optax.apply_updates(table, updates), state

    ours, theirs = ((x, opt.init(x)) for x in (start, start.astype(jnp.float32)))
    for _ in range(3):
        value = normal(rng, rows.size, width).astype(start.dtype)
        ours = step(*ours, SelectedRows(rows, 300, value))
        theirs = step(*theirs, oracles.to_dense(rows, 300, np.float32(value)))
    same_bits(ours[0][-1], start[-1])
    # Only a 16-bit table has a count for its rounding.
    compared = [
        [x for path, x in jax.tree.leaves_with_path(run) if "rounding_count" not in str(path)]
        for run in (ours, theirs)
    ]
    touched = jax.tree.map(lambda x: np.float64(x[:-1] if x.ndim else x), compared)
    trees_close(*touched, max(2 * TOLERANCE[dtype], tolerance))


@pytest.mark.parametrize(
    "name", [x if i < 2 else pytest.param(x, marks=exhaustive) for i, x in enumerate(OPTIMIZERS)]
)
def test_every_optimizer_equals_its_dense_form(name):
    check_updates(OPTIMIZERS[name], 131, "float32")


@exhaustive
@pytest.mark.parametrize(("width", "dtype"), [(64, "bfloat16"), (12, "float16"), (1, "float64")])
@pytest.mark.parametrize("name", ["adamw", "rowwise_adagrad", "adam per row"])
def test_updates_in_every_dtype(name, width, dtype, x64):
    check_updates(OPTIMIZERS[name], width, dtype)


@exhaustive
@pytest.mark.arm64_sample
def test_a_float16_moment_beside_a_float32_table():
    """It widens one float16 lane even at this width, which arm64 needs done as a scalar."""
    check_updates(optim.adam(0.1, eps=1e-3, mu_dtype="float16"), 64, "float32", tolerance=4e-3)


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("rowwise_adagrad", 3),
        *(
            pytest.param(*x, marks=exhaustive)
            for x in [("adamw", 8300), ("rowwise_adagrad", 4096), ("adam per row", 23), ("odd", 15)]
        ),
    ],
)
def test_updates_of_narrow_and_wide_rows(name, width):
    check_updates(OPTIMIZERS[name], width, "float32")


@pytest.mark.parametrize("name", ["exp", "expm1"])
def test_exponentials_are_within_two_units_in_the_last_place(name):
    magnitudes = np.concatenate([np.geomspace(1e-30, 200, 30_000), np.linspace(0, 89, 30_000)])
    x = np.float32(
        [*magnitudes, *-magnitudes, np.inf, -np.inf, np.nan, 88.72, 88.73, 3e38, -3e38, 0]
    )
    x = x.reshape(-1, 8)
    opt = optim.lazy(optax.stateless_with_tree_map(lambda g, _: getattr(jnp, name)(g)))
    grad = SelectedRows(np.arange(len(x)), len(x), x)
    found = np.asarray(opt.update(grad, optax.EmptyState())[0].value)
    with np.errstate(all="ignore"):
        expected = np.float32(getattr(np, name)(np.float64(x)))
    np.testing.assert_allclose(found, expected, rtol=2**-22, atol=np.finfo(np.float32).tiny)


@pytest.mark.parametrize("size", [1, 5, 64, 127, 100_001])
def test_decoding_reaches_the_last_code(size):
    rng = np.random.default_rng(size)
    codes, dictionary = rng.integers(-128, 128, size, np.int8), normal(rng, 128)
    same_bits(jaxops.dequantize_log(codes, dictionary), oracles.dequantize(codes, dictionary))


@pytest.mark.parametrize("weighted", [False, pytest.param(True, marks=exhaustive)])
def test_the_backward_pass_of_a_bag_has_no_row_for_each_id(weighted):
    rng, opt = np.random.default_rng(0), optim.sgd(0.5)
    table, ids, y = normal(rng, 50, 131), rng.integers(-1, 50, (40, 100)), normal(rng, 40, 131)
    weights = normal(rng, *ids.shape) if weighted else None

    def step(grad, table, ids):
        def loss(table):
            pooled = jaxops.embedding_bag(ids, table, mode="mean", per_sample_weights=weights)
            return ((pooled - y) ** 2).sum() + jaxops.embedding_bag(ids[:9], table).sum() / 100

        return table + opt.update(grad(loss)(table), opt.init(table))[0]

    compiled = jax.jit(lambda *args: step(jaxops.grad, *args)).lower(table, ids).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < ids.size * table[0].nbytes / 4
    with jaxops.backend("xla"):
        expected = step(jax.grad, table, ids)
    close(compiled(table, ids), expected, 1e-4)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=exhaustive) for n in range(1, 5))])
def test_random_assignments(seed):
    rng = np.random.default_rng(seed)
    for shape in [(200_003,), (401, 397), (3, 47, 29, 53), (70_001, 3)]:
        x = normal(rng, *shape)
        steps = rng.choice([1, 1, -1, 2, -3], len(shape))
        index = tuple(slice(rng.choice([None, 1, -2]) if s > 0 else None, None, s) for s in steps)
        value = normal(rng, *(n if rng.random() < 0.7 else 1 for n in x[index].shape))
        expected = oracles.assign(x, index, value)
        same_bits(jaxops.setitem(x, index, value), expected)
        written = DenseTensor.from_array(x).transpose().set(index[::-1], value.T)
        same_bits(written.holder, expected.ravel())


@pytest.mark.parametrize(
    ("channels", "dtype"),
    [(3, "float32"), *(pytest.param(*x, marks=exhaustive) for x in [(2, "int16"), (4, "uint8")])],
)
def test_assignments_with_a_short_innermost_axis(channels, dtype):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 100, (40, 61, 67, channels)).astype(dtype)
    for index in np.s_[:, ::2, ::2], np.s_[..., ::-1], np.s_[..., 1:], np.s_[:, :, 3:5, ::2]:
        for shape in x[index].shape, x[index].shape[-1:], ():
            value = rng.integers(100, 200, shape).astype(dtype)
            same_bits(jaxops.setitem(x, index, value), oracles.assign(x, index, value))


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("step", [1, 2])
def test_a_traced_start_may_be_anywhere(axis, step):
    rng = np.random.default_rng(0)
    x, value = normal(rng, 41, 42, 43), normal(rng, 41, 42, 43).take(range(9), axis)
    write = jax.jit(
        lambda at: jaxops.setitem(x, (*[slice(None)] * axis, jax.ds(at, 9, step)), value)
    )
    for start in [-(2**31), -17, -16, -9, -8, -1, 0, 5, 40, 41, 42, 43, 2**31 - 1]:
        expected = oracles.assign_window(x.swapaxes(0, axis), start, step, value.swapaxes(0, axis))
        same_bits(write(np.int32(start)), expected.swapaxes(0, axis))


def test_an_array_assigned_to_itself_is_read_before_it_is_written():
    x = np.arange(100_000, dtype=np.float32)
    reverse = jax.jit(lambda x: jaxops.setitem(x, np.s_[::-1], x), donate_argnums=0)
    same_bits(reverse(jnp.array(x)), x[::-1])


def test_vmap_copies_no_shared_table():
    rng = np.random.default_rng(0)
    tables, ids = normal(rng, 2, 3000, 131), rng.integers(0, 3000, (3, 4, 5))
    pool = jax.vmap(jax.vmap(jaxops.embedding_bag, (None, 0)), (0, None))
    compiled = jax.jit(pool).lower(ids, tables).compile()
    close(compiled(ids, tables), tables[:, ids].sum(3).swapaxes(0, 1))
    assert compiled.memory_analysis().temp_size_in_bytes < tables[0].nbytes / 10


@exhaustive
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_table_of_cases_reaches_the_kernels(case):
    moves_no_data = case.primitive in ("share_data", "get_tensor_from_selected_rows")
    expected = not moves_no_data and case.primitive != "read_view"
    assert bool(kernels_in(case.fun, *case.args())) == expected


@pytest.mark.parametrize("split", [P("x"), pytest.param(P(None, "x"), marks=exhaustive)], ids=str)
def test_a_step_runs_on_each_shard_of_an_explicit_mesh(split):
    rng, opt = np.random.default_rng(0), optim.adagrad(0.1)
    table, ids = normal(rng, 40, 524), rng.integers(0, 40, (8, 3))

    def step(grad, table, ids):
        def loss(table):
            return jnp.sin(jaxops.embedding_bag(ids, table)).sum()

        return table + opt.update(grad(loss)(table), opt.init(table))[0]

    with jaxops.backend("xla"):
        expected = step(jax.grad, table, ids)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
        sharded = jax.jit(lambda *args: step(jaxops.grad, *args))
        args = jax.device_put(table, split), jax.device_put(ids, P())
        assert kernels_in(sharded, *args) == 4
        close(sharded(*args), expected, 1e-4)


@exhaustive
def test_a_table_past_two_to_the_31_elements():
    height = 2**25 + 2
    ids, value = jnp.array([height - 1, 1, height - 1]), jnp.ones((3, 64), jnp.bfloat16)

    @jax.jit
    def use(ids):
        table = jnp.zeros((height, 64), jnp.bfloat16) + SelectedRows(ids, height, value)
        table = jaxops.setitem(table, (ids[0] - 1, slice(None, None, 2)), 5)
        rows = jaxops.embedding(jnp.array([0, 1, height - 2, height - 1]), table)
        return rows[:, :2], jaxops.embedding_bag(ids[None], table)[0, -1]

    rows, pooled = use(ids)
    assert (rows.tolist(), pooled) == ([[0, 0], [1, 1], [5, 0], [2, 2]], 5)
