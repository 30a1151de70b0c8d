"""Whole training steps: what they compile to for an H100, and that code run against dense optax."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from compile_for_gpu import compile_for_gpu, needs_cuda_compiler
from emulated_route import emulating
from jaxops import optim
from kernel_calls import like

pytestmark = [pytest.mark.exhaustive, pytest.mark.cuda, needs_cuda_compiler]

# The rate is a quarter of the spacing of bfloat16, so rounding to the nearest would lose each step.
RATE, DECAY = 2**-9, 0.75
HEIGHT, WIDTH, COUNT, BATCHES = 48, 64, 64, 4
SCHEDULE = optax.linear_schedule(RATE, RATE / 2, BATCHES)


class Step(NamedTuple):
    """An optimizer, and the dense one that it equals. A lazy one needs the same rows each time."""

    sparse: optax.GradientTransformation
    dense: optax.GradientTransformation = optax.adam(RATE)
    dtype: str = "float32"
    rows_vary: bool = False


STEPS = {
    "adam": Step(optim.adam(RATE)),
    "bfloat16": Step(optim.adam(RATE), dtype="bfloat16"),
    "float16": Step(optim.sgd(RATE / 32), optax.sgd(RATE / 32), "float16", rows_vary=True),
    "stochastic_round": Step(
        optax.chain(optim.lazy(optax.adam(RATE)), optim.stochastic_round(jax.random.key(0))),
        dtype="bfloat16",
    ),
    "catch_up": Step(optim.adamw(SCHEDULE, catch_up=True), optax.adamw(SCHEDULE), rows_vary=True),
    "param_ema": Step(optax.chain(optim.adam(RATE), optim.param_ema(DECAY))),
    "accumulate": Step(
        optim.accumulate(optim.adam(RATE), 2), optax.MultiSteps(optax.adam(RATE), 2)
    ),
}


def loss(table, ids, y):
    return ((jaxops.embedding(ids, table) - y) ** 2).sum()


def compile_step(name, devices=1):
    opt, _, dtype, _ = STEPS[name]
    table, y = like(1_000_000, 128, dtype=dtype), like(1024, 128, dtype=dtype)
    step, ids = jaxops.make_step(loss, opt), like(1024, dtype="int32")
    state = jax.eval_shape(lambda t, *batch: step(t, opt.init(t), *batch)[1], table, ids, y)
    options = dict(donate_argnums=(0, 1), devices=devices)
    if name == "accumulate" and jax.__version_info__ < (0, 11, 1):  # The manual's remedy
        options["xla_gpu_copy_insertion_use_region_analysis"] = True
    with jaxops.backend("pallas"):  # It raises if any call would take XLA's lowering.
        return compile_for_gpu(lambda *a: step(*a)[:2], table, state, ids, y, **options)


@pytest.mark.cuda_sample
@pytest.mark.parametrize(("name", "launches"), [("adam", 5), ("bfloat16", 7)])
def test_the_launches_of_an_adam_step_besides_the_sort_and_the_loss(name, launches):
    build = compile_step(name)
    # Two are the sort and its keys, and two are the lookup and the gradient of the square.
    assert len(build.launches) <= 2 + 2 + launches, build.launches
    # The looked-up rows become their cotangent, and no update is ever stored.
    assert build.temp_bytes < 1.25 * 1024 * 128 * jnp.dtype(STEPS[name].dtype).itemsize


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        *(pytest.param(x, 1, marks=[pytest.mark.cuda_sample] * (x == "accumulate")) for x in STEPS),
        ("bfloat16", 4),
        ("catch_up", 4),
    ],
)
def test_every_step_takes_the_kernels_and_copies_no_table(name, devices):
    build = compile_step(name, devices)
    assert build.kernels["jaxops_update_rows"].spill_bytes <= 8  # `param_ema` spills that many.
    assert not [copy for copy in build.copies if f"[{1_000_000 // devices}" in copy]
    assert build.temp_bytes < 16 * 1024 * 128 * 4
    assert ("all-to-all" in build.hlo) == (devices > 1)


@pytest.mark.parametrize("catch_up", [False, True])
def test_a_stack_of_tables_is_updated_in_place(catch_up):
    opt, stack = optim.adam(RATE, catch_up=catch_up), like(12, 2**19, 2)
    step = jaxops.make_step(lambda s, ids: (jax.vmap(lambda t, i: t[i])(s, ids) ** 2).sum(), opt)
    types = stack, jax.eval_shape(opt.init, stack), like(12, 4096, dtype="int32")
    with jaxops.backend("pallas"):
        build = compile_for_gpu(lambda *a: step(*a)[:2], *types, donate_argnums=(0, 1))
    assert not [copy for copy in build.copies if "524288" in copy or "6291456" in copy]
    assert build.temp_bytes < 2**22


def problem(case):
    """A table between 1 and 2, and batches of ids, with padding, and of targets."""
    rng = np.random.default_rng(0)
    table = rng.uniform(1.25, 1.75, (HEIGHT, WIDTH)).astype(jnp.dtype(case.dtype))
    ids = rng.integers(-1, HEIGHT, (BATCHES if case.rows_vary else 1, COUNT), np.int32)
    y = rng.integers(0, 2, (BATCHES, COUNT, WIDTH)).astype(table.dtype)
    return table, list(zip(np.broadcast_to(ids, (BATCHES, COUNT)), y))


def dense_run(opt, table, batches):
    """The table, and its moving average."""
    table = average = jnp.float32(table)
    state = opt.init(table)
    for ids, y in batches:
        grad = np.zeros(table.shape, np.float32)
        np.add.at(grad, ids[ids >= 0], 2 * (table[ids] - np.float32(y))[ids >= 0])
        updates, state = opt.update(grad, state, table)
        table = table + updates
        average = DECAY * average + (1 - DECAY) * table
    return table, average


def train(name, place):
    """The table, and any moving average, after the emulator has run a step on each batch."""
    opt, (start, batches) = STEPS[name].sparse, problem(STEPS[name])
    with emulating():
        table, step = place(start), jaxops.make_step(loss, opt)
        state = opt.init(table)
        for batch in batches:
            table, state, _ = step(table, state, *place(batch))
        if name == "catch_up":
            table, state = jax.jit(optim.catch_up)(table, state)
        found = [table, optim.averaged(table, state)] if name == "param_ema" else [table]
        return [np.float64(x) for x in found]


def compare(name, found):
    start, batches = problem(STEPS[name])
    tolerance = BATCHES * float(jnp.finfo(start.dtype).eps) + RATE / 500
    for ours, dense in zip(found, dense_run(STEPS[name].dense, start, batches)):
        np.testing.assert_allclose(ours, dense, rtol=0, atol=tolerance)
        moved, wanted = ours - np.float64(start), np.float64(dense) - np.float64(start)
        assert np.vdot(moved, wanted) / np.vdot(wanted, wanted) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.cuda_sample] * (x == "bfloat16")) for x in STEPS]
)
def test_emulated_steps_train_as_optax_does(name):
    compare(name, train(name, jax.device_put))


def test_emulated_steps_on_a_sharded_table():
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu")[:4])):
        found = train("catch_up", lambda x: jax.device_put(x, jax.P("x")))
    compare("catch_up", found)


@pytest.mark.parametrize("name", ["bfloat16", "catch_up"])
def test_reset_rows_takes_the_kernels_and_gives_what_the_cpu_does(name):
    def reset(table, state, rows, values):
        return optim.reset_rows(opt, table, state, jaxops.SelectedRows(rows, len(table), values))

    opt, _, dtype, _ = STEPS[name]
    table, values = like(1_000_000, 128, dtype=dtype), like(1024, 128, dtype=dtype)
    types = table, jax.eval_shape(opt.init, table), like(1024, dtype="int32"), values
    with jaxops.backend("pallas"):
        build = compile_for_gpu(reset, *types, donate_argnums=(0, 1))
    assert not [copy for copy in build.copies if "[1000000" in copy]

    table, [(_, values), *_] = problem(STEPS[name])
    rows = np.int32([7, -1, 40, 0])
    args = table, jax.tree.map(lambda x: x + 3, opt.init(table)), rows, values[: rows.size]
    expected = reset(*args)
    with emulating():
        jax.tree.map(np.testing.assert_array_equal, jax.jit(reset)(*args), expected)
