"""The average of the parameters, against optax.incremental_update of every row at every step."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxops
from dense_runs import batches, distance, loss, plain_step, run, sparse_run, start
from harness import close, trees_close
from jaxops import SelectedRows, optim
from passes import first_by_default
from step_cost import passes_of_a_step
from steps import regression

DECAYS = {
    "warming up": lambda count: jnp.minimum(0.99, count / (count + 10)),
    "slow": 0.999,
    "none": 0.0,
}


def densely_averaged(opt, decay, data, params):
    inner = jaxops.make_step(loss, opt)

    def step(params, carry, *batch):
        state, average, count = carry
        params, state, value = inner(params, state, *batch)
        size = 1 - (decay(count) if callable(decay) else decay)
        wide = optax.tree.cast(params, jnp.float32)
        return params, (state, optax.incremental_update(wide, average, size), count + 1), value

    carry = opt.init(params), optax.tree.cast(params, jnp.float32), 0
    params, (_, average, _), _ = run(step, params, carry, data)
    return params, average


@pytest.mark.parametrize("name", first_by_default(DECAYS))
def test_it_is_the_dense_average(name, backend):
    opt, data = optim.adam(0.05), batches(80)
    params, state, _ = sparse_run(optax.chain(opt, optim.param_ema(DECAYS[name])), data)
    expected_params, expected = densely_averaged(opt, DECAYS[name], data, start())
    trees_close(params, expected_params)
    assert distance(jax.jit(optim.averaged)(params, state), expected) < 1e-4


@pytest.mark.exhaustive
def test_a_bfloat16_table_is_averaged_in_float32():
    opt, data, first = optim.sgd(0.5), batches(200), start(jnp.bfloat16)
    params, state, _ = sparse_run(optax.chain(opt, optim.param_ema(0.995)), data, params=first)
    found = optim.averaged(params, state)["table"]
    _, expected = densely_averaged(opt, 0.995, data, first)
    assert found.dtype == jnp.bfloat16
    assert distance(found, expected["table"], first["table"]) < 0.02


def test_rows_that_are_shortened_in_the_step_that_touches_them(backend):
    opt = optax.chain(optim.adam(0.05), optim.param_ema(0.9))

    def step(params, carry, ids, y):
        rows = params["table"][ids]
        rows *= 0.1 / jnp.maximum(jnp.linalg.norm(rows, axis=-1, keepdims=True), 0.1)
        params = params | {"table": params["table"].at[ids].set(rows)}
        params, state, value = plain_step(loss, opt, jaxops.value_and_grad)(
            params, carry[0], ids, y
        )
        return params, (state, optax.incremental_update(params, carry[1], 0.1)), value

    params, (state, expected), _ = run(step, start(), (opt.init(start()), start()), batches(60))
    assert distance(optim.averaged(params, state), expected) < 1e-4


def test_a_bfloat16_row_is_averaged_before_it_is_rounded():
    ema, table = optim.param_ema(0.5), jnp.ones(2, jnp.bfloat16)
    _, state = ema.update(SelectedRows([0], 2, table[:1] / 1024), ema.init(table), table)
    assert state.average.tolist() == [1 + 1 / 2048, 1]


def test_the_average_of_an_nnx_optimizer(nnx):
    model = nnx.Embed(2, 1, embedding_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    opt = optax.chain(optim.sgd(1.0), optim.param_ema(0.5))
    optimizer = nnx.Optimizer(model, opt, wrt=nnx.Param)
    for row in (0, 1):
        grads = jaxops.nnx.grad(lambda model, ids: -model(ids).sum())(model, jnp.array([row]))
        optimizer.update(model, grads)
    params = nnx.state(model, nnx.Param)
    close(optim.averaged(params, optimizer.opt_state)["embedding"][:, 0], jnp.array([0.75, 0.5]))
    with pytest.raises(ValueError, match=r"pass optimizer\.opt_state"):
        optim.averaged(params, nnx.state(optimizer))


def test_it_costs_the_batch():
    opt = optax.chain(optim.adam(0.1), optim.param_ema(0.99))
    assert not passes_of_a_step(opt, regression)


def test_refusals():
    table, ema = jnp.ones(2), optim.param_ema(0.9)
    with pytest.raises(ValueError, match="from 0 to 1"):
        optim.param_ema(1.5)
    with pytest.raises(ValueError, match="needs the parameters"):
        ema.update(SelectedRows([0], 2, [1.0]), ema.init(table))
    with pytest.raises(ValueError, match="no average"):
        optim.averaged(table, optim.adam(0.1).init(table))
    with pytest.raises(ValueError, match="two averages"):
        optim.averaged(table, optax.chain(ema, ema).init(table))
