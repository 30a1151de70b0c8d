"""Optimizers with catch_up=True, against dense optax itself."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from dense_runs import (
    HEIGHT,
    WARM_COSINE,
    batches,
    dense_run,
    distance,
    loss,
    plain_step,
    run,
    sparse_run,
    start,
)
from harness import close, same_bits, trees_close
from jaxops import SelectedRows, optim
from passes import first_by_default

caught_up = jax.jit(optim.catch_up)
TABLE_ONLY = {"table": True, "bias": False, "shift": True, "offset": False}
STAIRS = optax.piecewise_constant_schedule(0.02, {40: 0.1, 90: 5.0})
SETTINGS = {
    "adamw, masked": ("adamw", WARM_COSINE, dict(weight_decay=0.5, mask=TABLE_ONLY, nesterov=True)),
    "adam": ("adam", 0.01, {}),
    "adam, short memory": ("adam", STAIRS, dict(b1=0.5, b2=0.9, eps_root=1e-9)),
    "adam, long memory": ("adam", 0.01, dict(b1=0.99)),
    "adam, no momentum": ("adam", 0.01, dict(b1=0.0)),
    "adamw, scheduled decay": ("adamw", 0.01, dict(weight_decay=optax.linear_schedule(1, 0, 99))),
    "adamw, mask function": (
        "adamw",
        STAIRS,
        dict(weight_decay=0.3, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
    ),
    "sgd": ("sgd", STAIRS, dict(momentum=0.9)),
    "sgd, Nesterov": ("sgd", WARM_COSINE, dict(momentum=0.95, nesterov=True)),
    "rmsprop": ("rmsprop", STAIRS, dict(initial_scale=1.0)),
    "rmsprop, momentum": ("rmsprop", WARM_COSINE, dict(centered=True, momentum=0.8)),
    "rmsprop, Nesterov": ("rmsprop", 1e-3, dict(momentum=0.9, nesterov=True, bias_correction=True)),
}


def both(name):
    """The optimizer with catch_up=True, and optax's."""
    kind, rate, options = SETTINGS[name]
    ours = getattr(optim, kind)(rate, **options, catch_up=True)
    return ours, getattr(optax, kind)(rate, **options)


def check_against(dense, ours, data, tolerance=1e-4):
    expected, _, expected_losses = dense_run(dense, data)
    params, state, losses = sparse_run(ours, data)
    assert distance(caught_up(params, state)[0], expected) < tolerance
    close(losses, expected_losses, tolerance)


def test_600_steps_end_where_dense_adamw_does_at_any_size_of_gradient():
    def scaled(params, ids, y, size):
        return size * 16 * loss(params, ids, y)

    def train(run, opt):
        return jax.jit(lambda size: run(opt, (*batches(600), jnp.full(600, size)), scaled)[:2])

    make = functools.partial(optim.adamw, WARM_COSINE, weight_decay=0.1)
    dense = train(dense_run, optax.adamw(WARM_COSINE, weight_decay=0.1))
    ours, lazy = train(sparse_run, make(catch_up=True)), train(sparse_run, make())
    for size in (1.0, 1e-4, 1e-7):
        expected, _ = dense(size)
        assert distance(caught_up(*ours(size))[0], expected) < 1e-3
        assert distance(lazy(size)[0], expected) > 0.3


@pytest.mark.parametrize(
    ("b2", "bound"),
    [
        (0.999, 0.003),
        *(pytest.param(*x, marks=pytest.mark.exhaustive) for x in [(0.95, 0.004), (0.9, 0.006)]),
    ],
)
def test_gradients_near_eps_stay_within_the_documented_bound(b2, bound):
    def linear(table, ids, y):
        return jnp.sum(table[ids] * y)

    @jax.jit
    def tables(size):
        data = ids, size * y
        ours = sparse_run(optim.adam(0.01, b2=b2, catch_up=True), data, linear, first)
        return optim.catch_up(*ours[:2])[0], dense_run(
            optax.adam(0.01, b2=b2), data, linear, first
        )[0]

    (ids, y), first = batches(30), jnp.zeros_like(start()["table"])
    assert max(distance(*tables(size), first) for size in np.logspace(-11, -4, 29)) < bound


@pytest.mark.parametrize("name", first_by_default(SETTINGS))
def test_every_setting_follows_optax(name):
    ours, dense = both(name)
    check_against(dense, ours, batches(150), 2e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["adamw, masked", "sgd", "rmsprop, momentum"])
def test_the_kernels_follow_optax(name, backend):
    ours, dense = both(name)
    check_against(dense, ours, batches(60))


@pytest.mark.exhaustive
def test_the_native_kernels_take_every_row_program(native):
    ours, dense = both("adamw, masked")
    check_against(dense, ours, batches(60))


def spike(usual, peaks):
    def schedule(count):
        return jnp.select([count == step for step in peaks], list(peaks.values()), usual)

    return schedule


RESTARTS = [dict(init_value=0, peak_value=x, decay_steps=20, warmup_steps=2) for x in (1e-5, 0.1)]
# The rate, and the weight decay.
HARD_SCHEDULES = {
    "a range test": (optax.exponential_decay(1e-7, 100, 1e8), 0.1),
    "overflow after the run": (optax.exponential_decay(1e-9, 10, 20.0), 1e-4),
    "a jump just after the run": (optax.piecewise_constant_schedule(1e-3, {61: 1e9}), 0.1),
    "jumps": (optax.piecewise_constant_schedule(1e-8, {15: 1e6, 30: 1e-5, 55: 1e4}), 0.1),
    "warming up from zero": (optax.polynomial_schedule(0, 1e3, 1, 10**6), 0.1),
    "restarts": (optax.sgdr_schedule(RESTARTS * 2), 0.5),
    "zero at every other step": (lambda count: 0.01 * (count % 2), 0.5),
    "negative": (optax.exponential_decay(-1e-7, 100, 1e8), 0.5),
    "changing sign": (lambda count: 0.01 * jnp.cos(count / 3), 0.5),
    "undefined after the run": (lambda count: 1e-3 * jnp.sqrt(60.0 - count), 0.5),
    "strong decay": (0.1, 2.0),
    "nearly total decay": (0.1, 9.9),
    "total decay": (0.125, spike(0.01, {20: 8.0, 57: 8.0})),
    "decay that changes the sign": (0.125, spike(0.01, {20: 15.0, 40: 12.0, 50: 16.0})),
    "decay that always changes the sign": (0.125, 15.5),
    "decay that grows": (0.01, optax.exponential_decay(1e-3, 10, 6.0)),
    "negative decay": (0.1, -0.6),
}
HARD_CASES = [
    (kind, name) if kind == "adamw" else pytest.param(kind, name, marks=pytest.mark.exhaustive)
    for kind in ("adamw", "masked", "adam", "sgd")
    for name in HARD_SCHEDULES
    if kind in ("adamw", "masked") or "decay" not in name
]


@functools.cache
def scheduled_runs(kind):
    """From the values of two schedules, to our parameters and optax's after 60 steps."""

    def linear(params, ids, y):
        return jnp.sum((params["table"][ids] + params["bias"][ids][:, None]) * y)

    def train(rates, decays):
        options = {
            "adamw": dict(weight_decay=lambda count: decays[count]),
            "masked": dict(weight_decay=lambda count: decays[count], mask=mask, nesterov=True),
            "sgd": dict(momentum=0.9),
        }.get(kind, {})
        name = "adamw" if kind == "masked" else kind
        ours = getattr(optim, name)(lambda count: rates[count], **options, catch_up=True)
        dense = getattr(optax, name)(lambda count: rates[count], **options)
        found, _ = optim.catch_up(*sparse_run(ours, batches(60), linear, first)[:2])
        return found, dense_run(dense, batches(60), linear, first)[0], first

    mask = {"table": True, "bias": False}
    first = {name: start()[name] for name in mask}
    return jax.jit(train)


@pytest.mark.parametrize(("kind", "name"), HARD_CASES)
def test_any_schedule_follows_optax(kind, name):
    schedules = (x if callable(x) else optax.constant_schedule(x) for x in HARD_SCHEDULES[name])
    values = (jax.vmap(x)(jnp.arange(500)).astype(jnp.float32) for x in schedules)
    found, expected, first = scheduled_runs(kind)(*values)
    assert distance(found, expected, first) < 2e-5
    # After strong decay, the table is much smaller than its movement.
    assert distance(found, expected, optax.tree.zeros_like(first)) < 1e-4


@pytest.mark.slow
def test_a_constant_decay_that_is_stronger_than_the_fading_of_momentum(backend):
    options = dict(learning_rate=0.1, weight_decay=12.0)
    check_against(optax.adamw(**options), optim.adamw(**options, catch_up=True), batches(60))


def test_few_steps_of_a_usual_schedule_revise_the_marks():
    """Row 0 is touched first. Its mark changes later only in a pass over all the marks."""
    opt, table = optim.adamw(WARM_COSINE, weight_decay=0.1, catch_up=True), jnp.ones(2)

    def step(state, row):
        _, new = opt.update(SelectedRows(row[None], 2, jnp.ones(1)), state, table)
        return new, new.row_marks.tails[0][0] != state.row_marks.tails[0][0]

    def revisions(first_step):
        state = optax.tree.set(opt.init(table), count=first_step)
        return jax.lax.scan(step, state, jnp.minimum(jnp.arange(30), 1))[1][1:].sum()

    assert jax.vmap(revisions)(jnp.arange(0, 600, 30)).sum() <= 4


LABELS = {"table": "rows", "bias": "plain", "shift": "rows", "offset": "plain"}
WRAPPINGS = {
    "clipped, in a partition": lambda m, tx: optax.chain(
        m.clip_by_global_norm(0.5), optax.partition({"rows": tx, "plain": m.sgd(0.1)}, LABELS)
    ),
    "accumulated": lambda m, tx: (
        optax.MultiSteps(tx, 3)
        if m is optax
        else m.accumulate(tx, 3, like=jaxops.grad(loss)(start(), *(x[0] for x in batches(1))))
    ),
    "if finite": lambda m, tx: optax.apply_if_finite(tx, 5),
    "beside another": lambda m, tx: optax.partition(
        {"rows": tx, "plain": m.sgd(0.01, 0.9, **({} if m is optax else dict(catch_up=True)))},
        LABELS,
    ),
}


@pytest.mark.parametrize("name", first_by_default(WRAPPINGS))
def test_wrappers_follow_optax(name):
    ours = WRAPPINGS[name](optim, optim.adamw(STAIRS, weight_decay=0.2, catch_up=True))
    dense = WRAPPINGS[name](optax, optax.adamw(STAIRS, weight_decay=0.2))
    check_against(dense, ours, batches(150))


def test_nothing_is_lost_if_rows_are_not_caught_up_before_they_are_read():
    """The gradient of a linear loss is the same at a stale row."""

    def linear(params, ids, y):
        return jnp.sum(params["table"][ids] * y)

    (ours, dense), data, first = both("adam"), batches(100), {"table": start()["table"]}
    step = plain_step(linear, ours, jaxops.value_and_grad)
    params, state, _ = run(step, first, ours.init(first), data)
    expected, _, _ = dense_run(dense, data, linear, first)
    assert distance(caught_up(params, state)[0], expected, first) < 1e-4
    last = data[0][-1]
    close(params["table"][last], expected["table"][last])


@pytest.mark.parametrize("kind", first_by_default(["adamw", "sgd"]))
def test_a_rate_that_is_changed_from_outside_is_followed(kind):
    rates = np.repeat(np.float32([0.01, 0.001, 0.0, 0.03]), 25)
    options = dict(momentum=0.9) if kind == "sgd" else dict(weight_decay=0.5)
    fixed = ["momentum"] if kind == "sgd" else ["b1", "b2", "eps", "eps_root"]

    def train(module, make_step, **more):
        make = optax.inject_hyperparams(getattr(module, kind), static_args=fixed)
        opt = make(learning_rate=0.01, **options, **more)

        def step(params, state, ids, y, rate):
            state = optax.tree.set(state, learning_rate=rate)
            return make_step(loss, opt)(params, state, ids, y)

        return run(step, start(), opt.init(start()), (*batches(100), rates))[:2]

    found, _ = caught_up(*train(optim, jaxops.make_step, catch_up=True))
    assert distance(found, train(optax, plain_step)[0]) < 1e-4


def test_ids_that_depend_on_a_table_are_right_anyway():
    def nearest(params, ids, y):
        return loss(params, (ids + (params["bias"][ids] > 0.2)) % HEIGHT, y)

    (ours, dense), data = both("adam"), batches(60)
    found, _ = caught_up(*sparse_run(ours, data, nearest)[:2])
    assert distance(found, dense_run(dense, data, nearest)[0]) < 1e-4


LONG_RUNS = [
    (2**24 + 1, 5_000),
    pytest.param(2**31 - 10_000, 5_000, marks=pytest.mark.exhaustive),
    pytest.param(2**24 - 500_000, 1_000_000, marks=pytest.mark.exhaustive),
]


@pytest.mark.parametrize(("first_step", "steps"), LONG_RUNS)
def test_a_row_that_waits_long(first_step, steps):
    """Row 0 has a gradient in the first three steps, and row 1 in the last."""
    make = dict(learning_rate=optax.constant_schedule(0.01), weight_decay=1e-4)

    def train(opt, as_gradient):
        def step(i, carry):
            row = jnp.where(i < 3, 0, jnp.where(i == steps - 1, 1, -1))
            g = as_gradient(SelectedRows(row[None], 3, jnp.ones(1, table.dtype)))
            updates, state = opt.update(g, carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        def started_late(x):
            return jnp.full_like(x, first_step) if x.dtype == jnp.int32 else x

        return jax.lax.fori_loop(
            0, steps, step, (table, jax.tree.map(started_late, opt.init(table)))
        )

    # In float32, dense optax itself rounds away much of so small a decay.
    with jax.enable_x64(True):
        table = jnp.ones(3)
        expected = np.asarray(train(optax.adamw(**make), SelectedRows.to_dense)[0])
    table = jnp.ones(3)
    with jaxops.backend("xla"):
        found, _ = caught_up(*train(optim.adamw(**make, catch_up=True), lambda g: g))
    assert distance(found, expected, table) < 1e-4


def test_catch_up_moves_only_the_rows_that_it_is_given():
    (ours, dense), data = both("adam"), batches(20)
    params, state, _ = sparse_run(ours, data)
    expected, _, _ = dense_run(dense, data)
    lagging = np.flatnonzero(abs(params["bias"] - expected["bias"]) > 1e-3)
    asked, left = lagging[:2], lagging[2:]
    rows = {"bias": [[*asked, asked[0]], [-1, HEIGHT, asked[1]]], "table": None}
    rows["bias"] = jnp.array(rows["bias"])
    found, state = caught_up(params, state, rows)
    close(found["table"], expected["table"])
    close(found["bias"][asked], expected["bias"][asked])
    same_bits(found["bias"][left], params["bias"][left])
    jax.tree.map(same_bits, caught_up(found, state, rows), (found, state))


def test_two_states_of_one_table_both_count():
    """Each optimizer takes ten of the steps. The gradient does not depend on the table."""

    def linear(table, ids, y):
        return jnp.sum(table[ids] * y)

    def train(opt, make_step):
        table, states = first, []
        for seed in (1, 2):
            table, state, _ = run(make_step(linear, opt), table, opt.init(table), batches(10, seed))
            states.append(state)
        return table, states

    (ours, dense), first = both("sgd"), start()["table"]
    found, _ = caught_up(*train(ours, jaxops.make_step))
    assert distance(found, train(dense, plain_step)[0], first) < 1e-5


@pytest.mark.bit_exact
def test_a_checkpoint_resumes_bit_for_bit():
    opt = both("adamw, masked")[0]
    step, data = jaxops.make_step(loss, opt), list(zip(*batches(12)))
    carry, saved = (start(), opt.init(start())), []
    for batch in data:
        saved.append(pickle.dumps(carry))
        carry = step(*carry, *batch)[:2]
    for i in (0, 1, 7):
        resumed = pickle.loads(saved[i])
        for batch in data[i:]:
            resumed = step(*resumed, *batch)[:2]
        jax.tree.map(same_bits, resumed, carry)


@pytest.mark.parametrize("name", first_by_default(["adamw, scheduled decay", "sgd", "rmsprop"]))
def test_a_run_starts_from_a_dense_state_and_hands_one_back(name):
    ours, dense = (
        optax.chain(m.clip_by_global_norm(1), x) for m, x in zip((optim, optax), both(name))
    )
    data, dense_step = batches(90), jax.jit(plain_step(loss, dense))
    first, second, third = ([x[i : i + 30] for x in data] for i in (0, 30, 60))
    params, state, _ = dense_run(dense, first)
    state = optim.from_dense_state(ours, params, state)
    params, state, _ = run(jaxops.make_step(loss, ours), params, state, second)
    params, state, _ = run(dense_step, *jax.jit(optim.to_dense_state)(params, state), third)
    expected, expected_state, _ = dense_run(dense, data)
    assert distance(params, expected) < 1e-4
    trees_close(state, expected_state, 1e-4)


@pytest.mark.exhaustive
def test_an_ensemble_under_vmap():
    ours, dense = both("adam")
    data = jax.tree.map(lambda *xs: np.stack(xs), batches(40, 1), batches(40, 2))
    found = jax.vmap(lambda data: optim.catch_up(*sparse_run(ours, data)[:2])[0])(data)
    trees_close(found, jax.vmap(lambda data: dense_run(dense, data)[0])(data))


@pytest.mark.exhaustive
def test_float64_with_strict_promotion(x64):
    (ours, dense), data = (optim.sgd(0.01, 0.9, catch_up=True), optax.sgd(0.01, 0.9)), batches(100)
    data, first = (data[0], np.float64(data[1])), start(jnp.float64)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found, _ = caught_up(*sparse_run(ours, data, params=first)[:2])
    assert distance(found, dense_run(dense, data, params=first)[0], first) < 1e-12


@pytest.mark.exhaustive
def test_a_bfloat16_table_is_about_as_near_to_float32_as_dense_optax_in_bfloat16():
    (ours, dense), data, first = both("adam"), batches(100), start(jnp.bfloat16)
    found, _ = caught_up(*sparse_run(ours, data, params=first)[:2])
    narrow, wide = dense_run(dense, data, params=first)[0], dense_run(dense, data)[0]
    assert found["table"].dtype == jnp.bfloat16
    ours, theirs = (distance(x["table"], wide["table"], first["table"]) for x in (found, narrow))
    # At this rate no step is lost to the nearest value, so unbiased rounding only adds noise. It
    # has twice the variance, and a row is rounded both when it catches up and when it steps.
    assert ours < 2 * theirs


def test_map_params_reaches_the_marks_of_the_rows():
    opt = both("adamw, masked")[0]
    names = {name: name for name in start()}
    mapped = optax.tree.map_params(
        opt, lambda _, name: name, opt.init(start()), names, transform_non_params=lambda _: None
    )
    assert jax.tree.leaves(mapped).count("table") == 2 + 5
