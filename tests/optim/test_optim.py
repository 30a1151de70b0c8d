"""The optimizers against Paddle's recorded trajectories and against optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
import recorded
from harness import close, normal, trees_close
from jaxops import SelectedRows, optim
from losses import densified
from steps import problem, run

SCHEDULE = optax.linear_schedule(0.3, 0.1, 3)
NAMESAKES = [
    ("sgd", {}),
    ("sgd", dict(momentum=0.9, nesterov=True)),
    ("adagrad", {}),
    ("rmsprop", dict(centered=True, momentum=0.5)),
    ("rmsprop", dict(eps_in_sqrt=False, bias_correction=True)),
    ("adam", {}),
    ("adam", dict(nesterov=True, mu_dtype=jnp.bfloat16)),
    ("adamw", dict(weight_decay=0.3, mask={"table": True, "vector": False, "dense": True})),
]


def like_paddle(name, hyper, catch_up=False):
    rate = hyper["learning_rate"]
    if name == "sgd":
        return optim.sgd(rate)
    if name == "adagrad":
        start = hyper["initial_accumulator_value"]
        return optim.adagrad(rate, start, hyper["epsilon"], eps_in_sqrt=False)
    if name == "adam":
        tx = optim.adam(rate, hyper["beta1"], hyper["beta2"], hyper["epsilon"])
    elif name == "momentum":
        tx = optim.sgd(rate, hyper["momentum"], hyper["use_nesterov"], catch_up=catch_up)
    else:
        options = {key: hyper[key] for key in ("centered", "momentum")}
        tx = optim.rmsprop(rate, hyper["rho"], hyper["epsilon"], **options, catch_up=catch_up)
    return tx if catch_up or hyper.get("lazy_mode") else optax.chain(optim.densify(), tx)


def check_trajectory(case, catch_up=False):
    opt = like_paddle(case["optimizer"], case["hyper"], catch_up)
    table = recorded.array(case["table"])
    # Padded with empty slots to one length, so that the trajectory is one scan.
    slots = max(len(step["rows"]) for step in case["steps"])
    rows = np.full((5, slots), -1)
    values = np.zeros((5, slots, *table.shape[1:]), table.dtype)
    for i, step in enumerate(case["steps"]):
        rows[i, : len(step["rows"])] = step["rows"]
        values[i, : len(step["rows"])] = recorded.array(step["value"])

    def advance(carry, g):
        updates, state = opt.update(g, carry[1], carry[0])
        table = optax.apply_updates(carry[0], updates)
        return (table, state), optim.catch_up(table, state)[0] if catch_up else table

    gradients = SelectedRows(rows, len(table), values)
    _, tables = jax.lax.scan(advance, (table, opt.init(table)), gradients)
    expected = [recorded.array(step.get("numpy_table", step["table"])) for step in case["steps"]]
    close(tables, expected, 1e-5 if table.dtype == np.float32 else 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["optimizers", "optimizers_divergent"])
def test_recorded_trajectories(file, backend, x64):
    for case in recorded.load(file):
        check_trajectory(case)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["momentum", "rmsprop"])
def test_catching_up_moves_every_row_as_paddle_does(name, x64):
    cases = [*recorded.load("optimizers"), *recorded.load("optimizers_divergent")]
    cases = [case for case in cases if case["optimizer"] == name]
    assert cases
    for case in cases:
        check_trajectory(case, catch_up=True)


@pytest.mark.parametrize(("name", "options"), NAMESAKES)
def test_with_every_row_touched_it_is_optax(name, options, backend):
    params, gradients = problem()
    expected = run(getattr(optax, name)(SCHEDULE, **options), params, map(densified, gradients))
    ours = run(getattr(optim, name)(SCHEDULE, **options), params, gradients)
    wide = jax.tree.map(np.float32, (ours, expected))
    trees_close(*wide, 2e-2 if "mu_dtype" in options else 2e-5)


def test_adamw_counts_for_each_row():
    """Each row ends where optax takes it on that row's gradients alone."""
    opt = optim.adamw(0.1, weight_decay=0.5, per_row_count=True)
    steps = [(0, 1.0), (0, -3.0), (1, 2.0), (0, 0.5), (1, 0.1)]
    found, _ = run(opt, jnp.ones(3), [SelectedRows([row], 3, [g]) for row, g in steps])
    for row in range(3):
        own = [g for touched, g in steps if touched == row]
        close(found[row], run(optax.adamw(0.1, weight_decay=0.5), jnp.ones(()), own)[0])


def test_rowwise_adagrad_decays_the_touched_rows_and_keeps_its_state():
    table, g = normal(np.random.default_rng(0), 3, 2), SelectedRows([2, 0], 3, [[1.0, 2], [0, 0]])
    plain, plain_state = run(optim.rowwise_adagrad(0.1), table, [g])
    found, state = run(optim.rowwise_adagrad(0.1, weight_decay=0.5), table, [g])
    close(found, plain - 0.05 * table * [[1], [0], [1]])
    trees_close(state, plain_state, 0)


def test_ftrl_minimises_its_objective(backend):
    """Against a search for the minimum that McMahan et al. (2013) define each step by."""
    rate, l1, l2, beta = 0.5, 0.8, 0.3, 0.7
    rng, grid = np.random.default_rng(0), np.linspace(-2, 2, 40_001)[:, None]
    table, values = normal(rng, 2, 6), normal(rng, 5, 6)
    w, squares = table[0], 0
    objective = l1 * abs(grid) + (l2 + beta / rate) * grid**2 / 2
    for g in values:
        growth = (np.sqrt(squares + g**2) - np.sqrt(squares)) / rate
        objective, squares = objective + g * grid + growth * (grid - w) ** 2 / 2, squares + g**2
        w = grid[objective.argmin(0), 0]
    halves = [SelectedRows([0, 0], 2, [g / 2, g / 2]) for g in values]
    found, _ = run(optim.ftrl(rate, l1, l2, beta), table, halves)
    close(found, [w, table[1]], 3e-4)
    assert 0 < (found[0] == 0).sum() == (abs(w) < 1e-9).sum() < 6


@pytest.mark.parametrize("nesterov", [False, True])
def test_per_row_counts_with_every_row_touched_are_optax(nesterov):
    params, gradients = problem()
    expected, _ = run(optax.adam(0.1, nesterov=nesterov), params, map(densified, gradients))
    trees_close(
        run(optim.adam(0.1, nesterov=nesterov, per_row_count=True), params, gradients)[0], expected
    )


@pytest.mark.parametrize(
    "name", ["lion", "adabelief", "adamax", "amsgrad", "radam", "yogi", "rprop"]
)
def test_lazy_runs_other_optax_optimizers(name, backend):
    (params, gradients), tx = problem(), getattr(optax, name)(0.1)
    trees_close(run(optim.lazy(tx), params, gradients), run(tx, params, map(densified, gradients)))


def test_rowwise_adagrad(backend):
    params, gradients = problem(rows=(3, 0, 3))
    result, state = run(optim.rowwise_adagrad(0.5), params, gradients)
    for name, p in params.items():
        p, total = p.reshape(len(p), -1), 0.1
        for g in gradients:
            g = np.asarray(densified(g[name])).reshape(p.shape)
            total = total + (g**2).mean(1)
            p = p - 0.5 * g / np.sqrt(total + 1e-7)[:, None]
        close(result[name], p.reshape(params[name].shape))
        close(state[0].sum_of_squares[name], total)


@pytest.mark.slow
@pytest.mark.parametrize("slots", [4096, 4097, 33_000])
@pytest.mark.parametrize("height", [300, 100_000])
def test_batches_large_enough_to_be_chunked(slots, height):
    rng = np.random.default_rng(0)
    rows = rng.permutation(max(height, slots))[:slots] % height
    table, g = normal(rng, height, 64), SelectedRows(rows, height, normal(rng, slots, 64))
    expected = run(optax.adagrad(0.1), table, [g.to_dense()] * 2)
    trees_close(run(optim.adagrad(0.1), table, [g] * 2), expected)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_sixteen_bit_tables(dtype, backend):
    table, g = jnp.ones((4, 2), dtype), SelectedRows([1, 1], 4, jnp.ones((2, 2), dtype))
    for opt in (optim.sgd(0.125), optim.adam(0.25, eps=1e-4), optim.adagrad(0.25, 0.0, 1e-4)):
        result, state = run(opt, table, [g])
        assert result.dtype == dtype
        assert jax.tree.map(jnp.result_type, state) == jax.tree.map(
            jnp.result_type, opt.init(table)
        )
        close(np.float32(result[:, 0]), [1, 0.75, 1, 1], 1e-2)


def test_chain_partition_and_injected_hyperparameters():
    def build(module):
        labels = {"table": "adam", "vector": "frozen", "dense": "sgd"}
        adam = optax.inject_hyperparams(module.adam)(SCHEDULE, b1=0.8)
        parts = {"adam": adam, "frozen": optax.set_to_zero(), "sgd": optax.sgd(0.1)}
        return optax.chain(module.clip_by_global_norm(1.0), optax.partition(parts, labels))

    params, gradients = problem()
    trees_close(
        run(build(optim), params, gradients), run(build(optax), params, map(densified, gradients))
    )


@pytest.mark.parametrize("every", [1, 3])
def test_accumulate_is_multi_steps(every):
    params, gradients = problem(7)
    tx = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(SCHEDULE))
    expected, _ = run(optax.MultiSteps(tx, every), params, map(densified, gradients))
    ours = optax.chain(optim.clip_by_global_norm(0.5), optim.adamw(SCHEDULE))
    trees_close(run(optim.accumulate(ours, every), params, gradients)[0], expected)


def test_accumulate_takes_micro_batches_of_any_size():
    gradients = [SelectedRows(rows, 4, np.ones(len(rows))) for rows in ([0], [1, 2, 1], [3, 3], [])]
    close(run(optim.accumulate(optim.sgd(2.0), 2), jnp.zeros(4), gradients)[0], [-1, -2, -1, -2])


def test_accumulate_with_an_example_keeps_its_shape_through_scan():
    params, gradients = problem()
    opt = optim.accumulate(optim.adam(0.1), 2, like=jax.eval_shape(lambda: gradients[0]))
    stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *gradients)
    state, _ = jax.lax.scan(lambda s, g: (opt.update(g, s)[1], None), opt.init(params), stacked)
    trees_close(state, run(opt, params, gradients)[1])


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.adafactor(0.1, min_dim_size_to_factor=2), "cannot map state.*to rows"),
        (
            optax.clip_by_global_norm(1.0),
            r"not row-local: for params\['table'\] it applies reduce_sum",
        ),
        (optax.lamb(0.1), "not row-local"),
    ],
)
def test_lazy_refuses_what_is_not_row_local(tx, message):
    params, gradients = problem(1, width=8)
    with pytest.raises(ValueError, match=message):
        run(optim.lazy(tx), params, gradients)


MIXING = np.arange(9, dtype=np.float32).reshape(3, 3)


@pytest.mark.parametrize("backend", ["auto", "xla", "interpret"])
@pytest.mark.parametrize(
    "within_rows",
    [
        lambda g: g @ MIXING,
        lambda g: g[:, ::-1],
        lambda g: g * jnp.broadcast_to(MIXING[1], g.shape),
        lambda g: jnp.concatenate([g, g * g], axis=1).reshape(-1, 2, 3).sum(1),
    ],
    ids=["product", "reversal", "broadcast", "concatenation"],
)
def test_lazy_takes_what_is_row_local_to_sparse_gradients(within_rows, backend):
    gradient = SelectedRows([5, 1, 5], 7, MIXING - 4)
    opt = optim.lazy(optax.stateless(lambda g, _: within_rows(g)))
    with jaxops.backend(backend):
        update, _ = jax.jit(opt.update)(gradient, opt.init(jnp.ones((7, 3))))
    close(update.to_dense(), within_rows(gradient.to_dense()))


@pytest.mark.parametrize(
    "across_rows",
    [
        lambda g: MIXING @ g,
        lambda g: g + (MIXING[:2] @ g).sum(0),
        lambda g: g[::-1],
        jnp.transpose,
    ],
    ids=["product", "shorter product", "reversal", "transpose"],
)
def test_lazy_tells_rows_from_columns_in_a_square_table(across_rows):
    opt = optim.lazy(optax.stateless(lambda g, _: across_rows(g)))
    with pytest.raises(ValueError, match="not row-local"):
        opt.update(SelectedRows([1], 3, MIXING[:1]), opt.init(MIXING))


@pytest.mark.parametrize(
    "tx",
    [
        optax.sgd(0.1),
        optax.sgd(SCHEDULE),
        optax.adam(0.1),
        optax.clip(1),
        optax.adafactor(0.1),
        optax.adagrad(0.1),
    ],
)
def test_plain_optax_names_the_remedy(tx):
    with pytest.raises((TypeError, ValueError), match=r"jaxops\.optim\.lazy"):
        run(tx, *problem(1))


def test_parameters_may_have_leaves_that_the_gradient_lacks():
    params = {"activation": jnp.tanh, "frozen": jnp.ones(3), "table": jnp.ones(2)}
    trained = params | {"activation": None, "frozen": None}
    opt = optax.chain(optim.adamw(0.1, weight_decay=0.5), optim.stochastic_round(jax.random.key(0)))
    grads = trained | {"table": SelectedRows([1], 2, [1.0])}
    close(opt.update(grads, opt.init(trained), params)[0]["table"].to_dense(), [0, -0.15])


@pytest.mark.parametrize(
    "zeroing", [optax.set_to_zero(), optax.apply_if_finite(optax.identity(), 3)]
)
def test_a_gradient_that_optax_zeroed_touches_no_row(zeroing):
    opt = optax.chain(zeroing, optim.adamw(0.1, weight_decay=0.5))
    close(run(opt, jnp.ones(3), [SelectedRows([2], 3, [np.nan])])[0], [1, 1, 1])


def test_sixteen_bit_extremes():
    table, g = jnp.array([-jnp.inf, 1], jnp.float16), jnp.zeros(2, jnp.float16)
    close(run(optim.stochastic_round(jax.random.key(0)), table, [g])[0], table)
    close(run(optim.adam(0.1, per_row_count=True), table, [g])[0], table)  # eps is 0 in float16


def test_an_eager_update_compiles_only_once(caplog):
    (params, gradients), opt = problem(), optim.adam(0.1, b1=0.123)  # a program new to the process
    state = opt.init(params)
    compiles = []
    for g in gradients[:3]:
        caplog.clear()
        with jax.log_compiles():
            _, state = opt.update(g, state)
        compiles.append(sum("Compiling" in record.getMessage() for record in caplog.records))
    assert compiles[0] > 0
    assert compiles[2] == 0


@pytest.mark.parametrize("order", [1, -1])
def test_accumulate_takes_a_leaf_that_is_dense_in_some_micro_batches(order):
    gradients = [SelectedRows([2, 2], 3, [1.0, 2.0]), jnp.ones(3), SelectedRows([0], 3, [5.0])]
    table, _ = run(optim.accumulate(optim.sgd(3.0), 3), jnp.zeros(3), gradients[::order])
    close(table, np.array([-6, -1, -4]))
