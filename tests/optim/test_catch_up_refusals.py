"""What cannot be caught up is refused with the reason."""

import pickle

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import jaxops
from harness import same_bits
from jaxops import SelectedRows, optim

TABLE = jnp.ones((4, 2), jnp.bfloat16)
GRADIENT = SelectedRows([1], 4, TABLE[:1])
ADAM = optim.adam(0.1, catch_up=True)


def trace_update(opt):
    jax.eval_shape(lambda g: opt.update(g, opt.init(TABLE), TABLE), GRADIENT)


AFTERWARDS = {
    "scale": optax.scale(0.5),
    "schedule": optax.scale_by_schedule(optax.constant_schedule(0.5)),
    "lazy": optim.lazy(optax.scale(0.5)),
    "clip": optim.clip_by_global_norm(1.0),
    "densify": optim.densify(),
    "accumulate": optim.accumulate(optax.identity(), 2),
    "stochastic_round": optim.stochastic_round(jax.random.key(0)),
    "param_ema": optim.param_ema(0.9),
}


@pytest.mark.parametrize("name", AFTERWARDS)
def test_changing_the_updates_afterwards(name):
    with pytest.raises(TypeError, match="catch_up=True"):
        trace_update(optax.chain(ADAM, AFTERWARDS[name]))


def skipped_if_large(updates, state, params):
    """A wrapper whose zeros are in the true branch, which gives ``cond`` its structure."""
    zeros, step = optax.tree.zeros_like, ADAM.update
    is_large = updates.value.max() > 9
    return jax.lax.cond(is_large, lambda: (zeros(updates), state), lambda: step(updates, state))


AROUND = {
    "accumulate": optim.accumulate(ADAM, 2),
    "apply_if_finite": optax.apply_if_finite(ADAM, 3),
    "jit": optax.GradientTransformation(ADAM.init, jax.jit(ADAM.update)),
    "cond": optax.GradientTransformation(ADAM.init, skipped_if_large),
}


@pytest.mark.parametrize("name", AROUND)
def test_changing_the_updates_after_a_wrapper(name):
    trace_update(AROUND[name])
    for change in (optax.scale(0.5), AFTERWARDS["lazy"]):
        with pytest.raises(TypeError, match="catch_up=True"):
            trace_update(optax.chain(AROUND[name], change))


@pytest.mark.slow
def test_a_function_that_was_compiled_for_gradients_does_not_change_updates():
    halve, updates = jax.jit(lambda x: x / 2), ADAM.update(GRADIENT, ADAM.init(TABLE))[0]
    halve(GRADIENT), halve(optax.tree.zeros_like(GRADIENT))
    for copy in (updates, pickle.loads(pickle.dumps(updates)), updates + GRADIENT * 0):
        with pytest.raises(TypeError, match="catch_up=True"):
            halve(copy)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: optim.lazy(optax.chain(ADAM, optax.scale(2))), ValueError, "inside lazy"),
        (lambda: optim.adam(0.1, per_row_count=True, catch_up=True), ValueError, "one of"),
        (lambda: optim.adam(0.1, 0.99, 0.9, catch_up=True), ValueError, r"below sqrt\(b2\)"),
        (lambda: optim.sgd(0.1, 1.0, catch_up=True), ValueError, "momentum must be below 1"),
        (lambda: optim.rmsprop(0.1, 1.5, catch_up=True), ValueError, "decay must be from 0 to 1"),
        (
            lambda: optax.inject_hyperparams(optim.adam, hyperparam_dtype=float)(
                0.1, catch_up=True
            ),
            TypeError,
            "static_args",
        ),
    ],
)
def test_optimizers_that_cannot_catch_up(make, error, message):
    with pytest.raises(error, match=message):
        trace_update(make())


def test_states_that_do_not_fit():
    state, dense_state = ADAM.init(TABLE), optax.adam(0.1).init(TABLE)
    with pytest.raises(TypeError, match="from_dense_state"):
        ADAM.update(GRADIENT, dense_state)
    with pytest.raises(ValueError, match=r"shape \(3, 2\), got .*shape \(4, 2\)"):
        optim.from_dense_state(ADAM, TABLE[:3], dense_state)
    with pytest.raises(ValueError, match=r"for \(4,\) rows, but params has shape \(3, 2\)"):
        optim.catch_up(TABLE[:3], state)
    with pytest.raises(ValueError, match="for other parameters"):
        optim.catch_up({"table": TABLE}, state)


@pytest.mark.parametrize("function", [optim.catch_up, optim.to_dense_state])
@pytest.mark.parametrize("state", [optim.adam(0.1).init(TABLE), None, TABLE])
def test_a_state_in_which_nothing_lags(function, state):
    with pytest.raises(ValueError, match=f"{function.__name__}: .* holds none"):
        function(TABLE, state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("opt", "function"), [(ADAM, optim.catch_up), (optim.param_ema(0.5), optim.averaged)]
)
def test_a_checkpoint_restored_without_a_target(opt, function, tmp_path):
    _, state = opt.update(GRADIENT, opt.init(TABLE), TABLE)
    _, state = opt.update(SelectedRows([2], 4, TABLE[:1]), state, TABLE)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"state": state})
        checkpointer.wait_until_finished()
        untyped = checkpointer.restore(tmp_path / "saved")
        restored = checkpointer.restore(tmp_path / "saved", {"state": opt.init(TABLE)})
    for given in (untyped, [state, untyped]):
        with pytest.raises(ValueError, match=r"\['state'\] must be a .* as the target"):
            function(TABLE, given)
    jax.tree.map(same_bits, function(TABLE, restored["state"]), function(TABLE, state))


def test_the_state_of_an_nnx_optimizer(nnx):
    model = nnx.Embed(4, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    for state in (optimizer, optimizer.opt_state, nnx.state(optimizer)):
        with pytest.raises((TypeError, ValueError), match=r"jaxops\.nnx\.catch_up"):
            optim.catch_up(nnx.state(model, nnx.Param), state)


def test_rows_that_do_not_fit():
    params = {"table": TABLE, "scale": jnp.ones(())}
    state = ADAM.init(params)
    with pytest.raises(TypeError, match=r"rows\['table'\].*integer"):
        optim.catch_up(params, state, {"table": jnp.ones(2)})
    with pytest.raises(ValueError, match=r"params\['tabel'\] is not"):
        optim.catch_up(params, state, {"tabel": jnp.ones(2, int)})
    with pytest.raises(ValueError, match="is a scalar"):
        optim.catch_up(params, state, {"scale": [0]})


def test_a_step_refuses_an_average_wherever_it_is_in_the_chain():
    opt = optax.chain(optax.apply_if_finite(ADAM, 3), optim.param_ema(0.9))
    step = jaxops.make_step(lambda table, ids: table[ids].sum(), opt)
    with pytest.raises(TypeError, match="Use one of the two"):
        step.trace(TABLE, opt.init(TABLE), jnp.array([1]))
