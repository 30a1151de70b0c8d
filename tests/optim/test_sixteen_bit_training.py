"""With no option set, a 16-bit table moves as a float32 one does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

import jaxops
from harness import same_bits
from jaxops import SelectedRows, optim
from jaxops._base import rounding
from passes import first_by_default, slow

HEIGHT, WIDTH, STEPS = 24, 128, 150
DTYPES = ["bfloat16", "float16"]
# At these rates, most steps are below half the spacing of either dtype around 1.
RATE = 2e-4
NAMED = {
    "adam": optim.adam(RATE),
    "caught-up adamw": optim.adamw(RATE, weight_decay=0.1, catch_up=True),
    "sgd": optim.sgd(10 * RATE),
    "momentum": optim.sgd(RATE, 0.9),
    "caught-up momentum": optim.sgd(RATE, 0.9, catch_up=True),
    "caught-up adam": optim.adam(RATE, catch_up=True),
    "adam per row": optim.adam(RATE, per_row_count=True),
    "adam, 16-bit mu": optim.adam(RATE, mu_dtype=jnp.bfloat16),
    "adamw": optim.adamw(RATE, weight_decay=0.1),
    "rmsprop": optim.rmsprop(RATE),
    "caught-up rmsprop": optim.rmsprop(RATE, momentum=0.5, catch_up=True),
    "adagrad": optim.adagrad(5 * RATE),
    "rowwise_adagrad": optim.rowwise_adagrad(5 * RATE),
    "ftrl": optim.ftrl(5 * RATE, beta=0.0),
    "accumulated": optim.accumulate(optim.adam(RATE), 2),
    "guarded": optax.apply_if_finite(optim.adam(RATE, catch_up=True), 3),
    "scaled afterwards": optax.chain(optim.adam(1e-2), optim.lazy(optax.scale(0.02))),
}
QUICK = ["adam", "caught-up adamw"]


def loss(table, ids, weights):
    return (table[ids].astype("float32") * weights).sum()


def batches(steps=STEPS):
    rng = np.random.default_rng(0)
    ids = rng.zipf(1.2, (steps, 16)) % HEIGHT
    return np.int32(ids), np.float32(0.1 + 0.05 * rng.normal(size=(steps, 16, WIDTH)))


def train(opt, table, data, state=None, sparse="auto"):
    step = jaxops.make_step(loss, opt, sparse=sparse)

    def advance(carry, batch):
        return step(*carry, *batch)[:2], None

    # `accumulate` gives its state a shape at the first step.
    carry, _ = advance((table, opt.init(table) if state is None else state), [x[0] for x in data])
    return jax.lax.scan(advance, carry, [x[1:] for x in data])[0]


def mean_movement(name, dtype, **options):
    table, state = train(NAMED[name], jnp.ones((HEIGHT, WIDTH), dtype), batches(), **options)
    if "caught-up" in name or name == "guarded":
        table, _ = optim.catch_up(table, state)
    assert table.dtype == dtype
    return np.float64(table).mean() - 1


@pytest.mark.parametrize("dtype", first_by_default(DTYPES))
@pytest.mark.parametrize("name", QUICK)
def test_every_back_end_trains(name, dtype, backend):
    np.testing.assert_allclose(mean_movement(name, dtype), mean_movement(name, "float32"), 0.03)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in NAMED if name not in QUICK])
def test_every_optimizer_trains(name):
    expected = mean_movement(name, "float32")
    np.testing.assert_allclose([mean_movement(name, x) for x in DTYPES], expected, 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_a_table_with_a_dense_gradient_trains(name):
    found, expected = (mean_movement(name, x, sparse=False) for x in ("bfloat16", "float32"))
    np.testing.assert_allclose(found, expected, 0.03)


def constant(steps, ids, weight=1.0):
    return np.tile(np.int32(ids), (steps, 1)), np.full(steps, weight, np.float32)


@pytest.mark.parametrize("opt", [optim.adam(1e-3), optim.sgd(1e-3)], ids=["adam", "sgd"])
def test_a_gradient_that_never_changes_moves_every_element(opt):
    table, _ = train(opt, jnp.ones((9, 256), "bfloat16"), constant(200, [1]))
    # 200 draws of a step of 2**-8 have a deviation of 0.024.
    assert abs(np.float32(table[1]) - 0.8).max() < 0.12
    np.testing.assert_allclose(np.float32(table[1]).mean(), 0.8, atol=0.005)
    assert (np.delete(table, 1, 0) == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adam", "sgd", "rmsprop"])
def test_few_distinct_ids_in_a_large_batch_whose_first_row_is_masked(name):
    ids = np.random.default_rng(0).integers(0, 20, (100, 1024), np.int32)
    data = ids, np.float32(ids != 0)[..., None] / 50
    opt = getattr(optim, name)(5e-4)
    found, expected = (train(opt, jnp.ones((2000, 8), x), data)[0] for x in ("bfloat16", "float32"))
    # 100 draws of a step of 2**-8 have a deviation of 0.014.
    assert abs(np.float32(found) - expected).max() < 0.06
    np.testing.assert_allclose(1 - np.float32(found[:20]).mean(), 1 - expected[:20].mean(), 0.08)


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("opt", [optim.adam(1e-4), optim.adagrad(2e-3)], ids=["adam", "adagrad"])
def test_a_few_elements_go_on_moving_after_a_step_that_changed_none(opt, sparse):
    data = constant(1500, [0])
    found, expected = (
        train(opt, jnp.ones((1, 8), x), data, sparse=sparse)[0] for x in ("bfloat16", "float32")
    )
    np.testing.assert_allclose(1 - np.float32(found).mean(), 1 - expected.mean(), 0.2)


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
def test_adagrad_goes_on_slowing_down_whatever_its_state_is_stored_in(stored):
    opt, table = optim.adagrad(0.01, 0.0), jnp.zeros((4, 256), "bfloat16")
    state = optax.tree.cast(opt.init(table), stored)
    table, state = train(opt, table, constant(2000, range(4)), state)
    assert state[0].sum_of_squares.dtype == stored
    expected = -0.01 * (np.arange(1, 2001) ** -0.5).sum()
    np.testing.assert_allclose(np.float32(table).mean(), expected, rtol=0.03)


def test_float16_adam_with_squares_that_float16_cannot_hold(backend):
    table, _ = train(
        optim.adam(0.1, eps=1e-4), jnp.ones((4, 64), "float16"), constant(3, [0], 1e-3)
    )
    np.testing.assert_allclose(np.float32(table[0]).mean(), 1 - 0.3 / 1.1, atol=0.002)


@pytest.mark.parametrize("sparse", [True, slow(False)])
@pytest.mark.parametrize(
    "opt",
    [optim.sgd(2e-5), slow(optim.sgd(1e-5, 0.5)), slow(optax.apply_if_finite(optim.sgd(2e-5), 3))],
    ids=["sgd", "momentum", "guarded"],
)
def test_full_batch_steps_give_each_element_a_binomial_movement(opt, sparse):
    """A step is 1/1562 of the spacing, so many steps leave a sample of elements as it was."""
    start = (1 + np.random.default_rng(0).random((500, 32)) * 0.5).astype(jnp.bfloat16)
    table, _ = train(opt, jnp.array(start), constant(1000, range(500), -0.25), sparse=sparse)
    moves = np.int32((np.float32(table) - np.float32(start)).ravel() * 128)
    expected = scipy.stats.binom.pmf(range(4), 1000, 5e-6 * 128)
    np.testing.assert_allclose(np.bincount(moves)[:4] / moves.size, expected, atol=0.02)
    assert moves.max() < 10


@pytest.mark.slow
def test_a_small_regression_converges_under_plain_sgd():
    opt, table = optim.sgd(0.05), jnp.ones((100, 1), jnp.bfloat16)
    step = jaxops.make_step(lambda t, i: jnp.mean((t[i].astype("float32") - 1.2) ** 2), opt)
    state = opt.init(table)
    for _ in range(3000):
        table, state, _ = step(table, state, np.arange(100, dtype=np.int32))
    assert np.float32(table).mean() > 1.15


@pytest.mark.parametrize("spec", [jax.P("x"), slow(jax.P(None, "x"))], ids=["rows", "columns"])
@pytest.mark.parametrize("id_spec", [jax.P("x"), slow(jax.P())], ids=["split ids", "shared ids"])
def test_shards_round_independently(spec, id_spec):
    opt = optim.adam(2.0**-9)  # Half the spacing below 1.
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
        table = jax.device_put(jnp.ones((512, 32), jnp.bfloat16), spec)
        ids = jax.device_put(np.arange(512, dtype=np.int32), id_spec)
        step = jaxops.make_step(lambda t, i: jaxops.embedding(i, t).astype("float32").sum(), opt)
        table, *_ = step(table, opt.init(table), ids)
    shards = [np.float32(shard.data).ravel() for shard in table.addressable_shards]
    assert abs(np.corrcoef(shards) - np.eye(4)).max() < 0.2


@pytest.mark.parametrize(
    "opt",
    [
        optim.lazy(optax.adam(1e-3), last=True),
        optax.chain(optim.adam(0.1), optim.lazy(optax.scale(0.01), last=True)),
        optax.chain(optim.lazy(optax.clip(1e-4), last=False), optim.adam(1e-3)),
        optax.chain(
            optim.lazy(optax.adam(1e-3), last=False), optim.stochastic_round(jax.random.key(0))
        ),
    ],
    ids=["last", "scaled", "clipped", "stochastic_round"],
)
def test_a_dense_parameter_moves_under_lazy(opt):
    w = jnp.ones(2**14, jnp.bfloat16)
    updates, _ = jax.jit(opt.update)(jnp.ones_like(w), opt.init(w), w)
    np.testing.assert_allclose(1 - np.float32(optax.apply_updates(w, updates)).mean(), 1e-3, 0.05)


def test_a_dense_parameter_that_could_not_be_rounded_is_refused():
    params, lazy, adam = (
        {"w": jnp.ones(4, jnp.bfloat16)},
        optim.lazy(optax.adam(0.1)),
        optim.adam(0.1),
    )
    with pytest.raises(ValueError, match=r"params\['w'\].*last=True"):
        lazy.update(params, lazy.init(params), params)
    with pytest.raises(ValueError, match=r"params\['w'\].*params=None"):
        adam.update(params, adam.init(params))


def test_the_same_inputs_give_the_same_bits():
    runs = [
        train(optim.adam(RATE), jnp.ones((HEIGHT, WIDTH), "bfloat16"), batches(9)) for _ in "ab"
    ]
    jax.tree.map(same_bits, *runs)


def test_an_update_is_still_rounded_stochastically_after_it_crosses_a_jit():
    opt, table = optim.sgd(2.0**-10), jnp.ones((2, 4096), "bfloat16")
    g, apply = SelectedRows([1], 2, table[:1]), jax.jit(optax.apply_updates)
    updates, _ = jax.jit(opt.update)(g, opt.init(table))
    same_bits(apply(table, jax.tree.map(jnp.zeros_like, g)), table)
    same_bits(apply(table, g * -(2.0**-10)), table)  # A sum of the user's own goes to the nearest.
    np.testing.assert_allclose(1 - np.float32(apply(table, updates)[1]).mean(), 2.0**-10, 0.02)


def test_hyperparameters_that_optax_would_round_are_refused():
    table = jnp.ones((4, 64), "bfloat16")
    with pytest.raises(TypeError, match=r"b1 must be in float32.*hyperparam_dtype"):
        optax.inject_hyperparams(optim.adam)(0.1).init(table)
    with pytest.raises(TypeError, match=r"learning_rate must be in float32.*hyperparam_dtype"):
        optax.inject_hyperparams(optim.adagrad)(0.1).init(table.astype("float16"))
    opt = optax.inject_hyperparams(optim.adam, hyperparam_dtype=jnp.float32)(0.1)
    table, _ = train(opt, table, constant(2, [1]))
    np.testing.assert_allclose(np.float32(table[1]).mean(), 0.8, atol=0.003)


@pytest.mark.parametrize("dtype", [*DTYPES, "float8_e4m3fn"])
def test_rounding_picks_a_neighbour_and_keeps_the_mean(dtype):
    info = jnp.finfo(dtype)
    values = np.float32([1.001, -3.1416, 200.7, 0.3 * float(info.tiny), -float(info.tiny) / 3000])
    values = values[:3] if dtype == "bfloat16" else values  # XLA flushes float32's subnormals.
    x = jnp.broadcast_to(values[:, None], (len(values), 2**15))
    found = np.float64(rounding.round_array(x, dtype, jnp.int32(7)))
    spacing = 2.0 ** np.floor(np.log2(np.maximum(abs(values), float(info.tiny)))) * float(info.eps)
    assert (abs(found - values[:, None]) < spacing[:, None]).all()
    assert (abs(found.mean(1) - values) < 1e-3 * spacing).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_rounding_leaves_what_needs_none_and_has_the_derivative_of_a_cast(dtype):
    x = jnp.array([0, -1.5, 2.0**-20, np.inf, -np.inf, np.nan, jnp.finfo(dtype).max], "float32")
    found, dot = jax.jvp(lambda x: rounding.round_array(x, dtype, jnp.int32(7)), [x], [x * 0 + 2])
    np.testing.assert_array_equal(np.float32(found), x)
    assert dot[:3].tolist() == [2, 2, 2]
