"""Under catch_up=True a dense parameter costs what it does in optax, and may still come to lag."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from harness import close, trees_close
from jaxops import SelectedRows, optim
from passes import first_by_default

OPTIMIZERS = {
    "adamw": lambda module, **lag: module.adamw(0.1, weight_decay=0.3, **lag),
    "masked": lambda module, **lag: module.adamw(0.1, weight_decay=0.3, mask=[False, True], **lag),
    "momentum": lambda module, **lag: module.sgd(optax.linear_schedule(0.1, 0.01, 9), 0.9, **lag),
    "rmsprop": lambda module, **lag: module.rmsprop(0.1, **lag),
}


def history(steps=14):
    """For two tables, gradients that are sparse, dense or without a slot, in random order."""
    rng = np.random.default_rng(0)

    def gradient(kind):
        count = 0 if kind == "idle" else 2
        g = SelectedRows(rng.integers(0, 6, count), 6, np.float32(rng.normal(size=(count, 3))))
        return g.to_dense() if kind == "dense" else g

    return [list(map(gradient, rng.choice(["sparse", "dense", "idle"], 2))) for _ in range(steps)]


def train(opt, gradients, state=None, before_step=lambda *carry: carry):
    @jax.jit
    def step(params, state, grads):
        params, state = before_step(params, state)
        updates, state = opt.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    carry = [jnp.ones((6, 3))] * 2
    carry = carry, opt.init(carry) if state is None else state
    for grads in gradients:
        carry = step(*carry, grads)
    return carry


def dense(gradients):
    return [[jnp.zeros((6, 3)) + g for g in grads] for grads in gradients]


@pytest.mark.parametrize("name", first_by_default(OPTIMIZERS))
def test_gradients_that_change_between_sparse_and_dense(name, backend):
    found, _ = optim.catch_up(*train(OPTIMIZERS[name](optim, catch_up=True), history()))
    trees_close(found, train(OPTIMIZERS[name](optax), dense(history()))[0], 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [None, [jnp.array([0, 3]), None]], ids=["all", "some"])
def test_catching_up_between_such_steps_changes_nothing(rows):
    opt = OPTIMIZERS["adamw"](optim, catch_up=True)
    carry = train(opt, history(), before_step=lambda *carry: optim.catch_up(*carry, rows))
    trees_close(
        optim.catch_up(*carry)[0], train(OPTIMIZERS["adamw"](optax), dense(history()))[0], 2e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("first", [2**31 - 8, -8])
def test_the_step_number_passes_the_numbers_that_mark_a_dense_parameter(first):
    opt = OPTIMIZERS["adamw"](optim, catch_up=True)
    state = opt.init([jnp.ones((6, 3))] * 2)
    marks = state.row_marks._replace(step=[jnp.full(6, first, jnp.int32)] * 2)
    state = state._replace(row_marks=marks, latest=state.latest._replace(step=jnp.int32(first)))
    found, _ = optim.catch_up(*train(opt, history(), state))
    trees_close(found, train(OPTIMIZERS["adamw"](optax), dense(history()))[0], 2e-4)


@pytest.mark.parametrize("change", first_by_default(["reset", "grow"]))
def test_new_rows_of_a_table_whose_gradients_are_dense(change):
    def run(opt, gradient):
        table = jnp.ones(3)
        state = opt.init(table)
        for i in range(6):
            if i == 1 and change == "grow":
                table, state = optim.grow(opt, table, state, jnp.ones(1))
            elif i == 1:
                table, state = optim.reset_rows(opt, table, state, SelectedRows([2], 3, [1.0]))
            updates, state = opt.update(gradient(i, len(table)), state, table)
            table = optax.apply_updates(table, updates)
        return table, state

    def ones(_, height):
        return jnp.ones(height)

    def then_sparse(i, height):
        return ones(i, height) if i < 4 else SelectedRows([0], height, [1.0])

    found, _ = optim.catch_up(*run(optim.sgd(0.1, 0.9, catch_up=True), then_sparse))
    close(found, run(optax.sgd(0.1, 0.9), lambda i, n: jnp.zeros(n) + then_sparse(i, n))[0])


@pytest.mark.native
def test_more_dense_layers_add_few_operations_to_those_of_optax():
    def fusions(module, layers, **lag):
        def loss(params, ids):
            x = params["table"][ids]
            for w in params["layers"]:
                x = jnp.tanh(x @ w)
            return x.sum()

        params = {"table": jnp.ones((999, 8)), "layers": [jnp.ones((8, 8))] * layers}
        opt = module.adamw(optax.linear_schedule(0.1, 0, 9), **lag)
        step = jaxops.make_step(loss, opt, sparse="auto" if lag else False)
        return (
            step.lower(params, opt.init(params), jnp.arange(64))
            .compile()
            .as_text()
            .count(" fusion(")
        )

    with jax.default_device(jax.devices("cpu")[0]):
        ours = fusions(optim, 12, catch_up=True) - fusions(optim, 2, catch_up=True)
        assert ours <= fusions(optax, 12) - fusions(optax, 2) + 2


def test_a_gradient_with_rows_that_the_loss_does_not_read():
    """The slice has a slot for each of its rows, but only looked-up rows are caught up ahead."""

    def train(opt, sparse):
        table = jnp.linspace(1, 2, 8)
        step = jaxops.make_step(lambda t, i: t[1:][i].sum() + t[i].sum(), opt, sparse=sparse)
        other = jaxops.make_step(lambda t, i: t[i].sum(), opt, sparse=sparse)
        state = opt.init(table)
        for one, row in ((other, 6), (other, 0), (other, 0), (step, 1)):
            table, state, _ = one(table, state, jnp.array([row]))
        return table, state

    found, _ = optim.catch_up(*train(optim.sgd(0.1, 0.9, catch_up=True), "auto"))
    close(found, train(optax.sgd(0.1, 0.9), False)[0])


@pytest.mark.slow
def test_steps_are_differentiated_in_their_first_parameters():
    def final_loss(opt, sparse, params):
        def loss(params, ids):
            return jnp.sin(params["table"][ids] * params["w"]).sum()

        state, step = opt.init(params), jaxops.make_step(loss, opt, sparse=sparse)
        for row in (0, 1, 1, 0):
            params, state, value = step(params, state, jnp.array([row]))
        return value

    params = {"table": jnp.ones(3), "w": jnp.ones(1)}
    found = jax.jit(jax.grad(lambda p: final_loss(optim.sgd(0.1, 0.9, catch_up=True), "auto", p)))(
        params
    )
    trees_close(
        found, jax.jit(jax.grad(lambda p: final_loss(optax.sgd(0.1, 0.9), False, p)))(params)
    )
