"""A lazy optimizer leaves alone what a step does not read."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from harness import close, trees_close
from jaxops import SelectedRows, optim
from passes import first_by_default
from steps import step_of


def task(name):
    """Each task has a table and a dense layer of its own."""
    return lambda params, ids: (params[name]["table"][ids] * params[name]["scale"]).sum()


def two_tasks(height=4):
    return {name: {"table": jnp.ones(height), "scale": jnp.ones(1)} for name in "ab"}


def alternate(opt, make_step, schedule="baaab"):
    params = two_tasks()
    state, steps = opt.init(params), {name: make_step(task(name), opt) for name in "ab"}
    for i, name in enumerate(schedule):
        params, state, _ = steps[name](params, state, jnp.array([(i + 1) % 3]))
    return params, state


def own_step(loss, opt):
    return jax.jit(step_of(opt, loss))


def dense_step(loss, opt):
    return jaxops.make_step(loss, opt, sparse=False)


@pytest.mark.parametrize("make_step", first_by_default([jaxops.make_step, own_step]))
@pytest.mark.parametrize(
    ("opt", "row"),
    [(optim.adam(0.1), 0.9), (optim.adamw(0.1, weight_decay=0.5), 0.85), (optim.ftrl(0.5), 0.25)],
    ids=["adam", "adamw", "ftrl"],
)
def test_the_parameters_of_another_task_stay(opt, row, make_step):
    params, _ = alternate(opt, make_step, "baaaa")
    trees_close(params["b"], {"table": np.array([1, row, 1, 1]), "scale": np.array([row])}, 1e-4)


def test_an_empty_batch_moves_no_row():
    opt, table = optim.adam(0.1), jnp.zeros(3)
    state, step = opt.init(table), jaxops.make_step(lambda t, ids: t[ids].sum(), opt)
    for ids in (jnp.array([0]), jnp.zeros(0, "int32")):
        table, state, _ = step(table, state, ids)
    close(table, np.array([-0.1, 0, 0]), 1e-4)


@pytest.mark.parametrize("catch_up", [False, True])
def test_an_idle_table_costs_nothing(catch_up):
    opt, params = optim.adam(0.1, catch_up=catch_up), two_tasks(2**16)
    report = jaxops.explain_step(jaxops.make_step(task("a"), opt))(
        params, opt.init(params), jnp.arange(64)
    )
    assert report.ok, report


@pytest.mark.parametrize(
    "make_step", [jaxops.make_step, pytest.param(own_step, marks=pytest.mark.slow)]
)
def test_two_tasks_catch_up_to_the_dense_result(make_step):
    found, _ = optim.catch_up(*alternate(optim.adamw(0.1, catch_up=True), make_step, "baab"))
    expected, _ = alternate(optax.adamw(0.1), dense_step, "baab")
    # A step of one's own reads the dense layer of task b before that has caught up.
    trees_close(found, expected, 1e-4 if make_step is jaxops.make_step else 0.05)


@pytest.mark.slow
def test_two_tasks_accumulate_to_the_dense_result():
    found, _ = alternate(optim.accumulate(optim.sgd(0.1), 2), jaxops.make_step, "baabbb")
    trees_close(
        found,
        alternate(
            optax.MultiSteps(optax.sgd(0.1), 2).gradient_transformation(), dense_step, "baabbb"
        )[0],
    )


def test_an_idle_layer_under_plain_optax_gets_dense_zeros():
    labels = {name: {"table": "rows", "scale": "rest"} for name in "ab"}
    opt = optax.partition({"rows": optim.adam(0.1), "rest": optax.adam(0.1)}, labels)
    params, _ = alternate(opt, jaxops.make_step, "ba")
    trees_close(params["b"], {"table": np.array([1, 0.9, 1, 1]), "scale": np.array([0.833])}, 1e-3)


def test_ftrl_keeps_the_rows_that_a_dense_gradient_has_never_reached():
    opt, table = optim.ftrl(0.5), jnp.ones(4)
    updates, _ = opt.update(SelectedRows([1], 4, [1.0]).to_dense(), opt.init(table), table)
    close(table + updates, np.array([1, 0.25, 1, 1]))
