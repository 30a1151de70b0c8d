"""What cannot be caught up is refused with the reason."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import jaxops
from harness import close, same_bits
from jaxops import SelectedRows, optim
from passes import first_by_default

TABLE = jnp.ones((4, 2), jnp.bfloat16)
GRADIENT = SelectedRows([1], 4, TABLE[:1])
ADAM = optim.adam(0.1, catch_up=True)


def trace_update(opt):
    jax.eval_shape(lambda g: opt.update(g, opt.init(TABLE), TABLE), GRADIENT.with_int_rows())


AFTERWARDS = {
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
    zeros, step = optax.tree.zeros_like, partial(ADAM.update, params=params)
    is_large = updates.value.max() > 9
    return jax.lax.cond(is_large, lambda: (zeros(updates), state), lambda: step(updates, state))


AROUND = {
    "accumulate": optim.accumulate(ADAM, 2),
    "apply_if_finite": optax.apply_if_finite(ADAM, 3),
    "jit": optax.GradientTransformation(ADAM.init, jax.jit(ADAM.update)),
    "cond": optax.GradientTransformation(ADAM.init, skipped_if_large),
}


def halve_floats(updates, params=None):
    return jax.tree.map(lambda x: x / 2 if x.dtype == TABLE.dtype else x, updates)


def trained(opt):
    """The table after two steps, so that `accumulate` has taken one."""

    @jax.jit
    def step(table, state):
        updates, state = opt.update(GRADIENT, state, table)
        return optax.apply_updates(table, updates), state

    return step(*step(TABLE, opt.init(TABLE)))[0].astype("float32")


@pytest.mark.parametrize("name", first_by_default(AROUND, 2))
def test_changing_the_updates_after_a_wrapper_is_refused_or_gives_nan(name):
    assert (trained(AROUND[name])[1] < 1).all()
    scale = optax.stateless(lambda updates, _: updates * 0.5)
    for change in (AFTERWARDS["lazy"], scale, optax.stateless(halve_floats)):
        try:
            table = trained(optax.chain(AROUND[name], change))
        except TypeError as error:
            assert "catch_up=True" in str(error)
        else:
            assert jnp.isnan(table[1]).all()


def test_outside_jit_a_changed_update_is_refused_wherever_it_has_been():
    halve, updates = (
        jax.jit(lambda x: x / 2),
        jax.jit(ADAM.update)(GRADIENT, ADAM.init(TABLE), TABLE)[0],
    )
    assert halve(GRADIENT).value.tolist() == [[0.5, 0.5]]
    for copy in (updates, pickle.loads(pickle.dumps(updates)), updates + GRADIENT * 0):
        assert jnp.isnan(halve(copy).value[0]).all()
        with pytest.raises(TypeError, match="catch_up=True"):
            copy / 2
        with pytest.raises(TypeError, match="catch_up=True"):
            TABLE + halve_floats(copy)


MOVES_IDLE_ROWS = {
    "l2": optim.lazy(optax.add_decayed_weights(0.01)),
    "momentum": optim.sgd(-1.0, 0.9),
    "ema": optim.lazy(optax.ema(0.5)),
    "rms": optim.lazy(optax.scale_by_rms()),
    "shift": optim.lazy(optax.stateless_with_tree_map(lambda g, _: jnp.maximum(g, 0.1))),
    "l2, then clipping": optax.chain(
        optim.lazy(optax.add_decayed_weights(0.01)), optim.clip_by_global_norm(1.0)
    ),
}


@pytest.mark.parametrize("name", MOVES_IDLE_ROWS)
def test_an_earlier_stage_that_moves_rows_without_a_gradient(name):
    for later in (ADAM, optim.accumulate(ADAM, 2), optax.apply_if_finite(ADAM, 3)):
        with pytest.raises(ValueError, match=r"earlier stage.*adamw"):
            trace_update(optax.chain(MOVES_IDLE_ROWS[name], later))


def test_such_a_stage_behind_a_cond_gives_nan():
    guarded = optax.apply_if_finite(MOVES_IDLE_ROWS["l2"], 3)
    assert jnp.isnan(trained(optax.chain(guarded, ADAM))[1]).all()


LEAVES_IDLE_ROWS = {
    "clip": optax.clip(0.3),
    "schedule": optax.scale_by_schedule(optax.linear_schedule(1.0, 0.1, 5)),
    "rss": optax.scale_by_rss(),
    "no decay": optax.add_decayed_weights(0.0),
    "sign": optax.scale_by_sign(),
}


@pytest.mark.parametrize("name", first_by_default(LEAVES_IDLE_ROWS))
def test_an_earlier_stage_that_leaves_such_rows_gives_the_dense_result(name):
    def train(opt, sparse):
        table = jnp.linspace(0, 1, 4)
        state, step = (
            opt.init(table),
            jaxops.make_step(lambda t, i: jnp.sin(t[i]), opt, sparse=sparse),
        )
        for row in (0, 1, 1, 2, 0, 1):
            table, state, _ = step(table, state, row)
        return table, state

    stage = LEAVES_IDLE_ROWS[name]
    found, _ = optim.catch_up(*train(optax.chain(optim.lazy(stage), ADAM), True))
    close(found, train(optax.chain(stage, optax.adam(0.1)), False)[0], 1e-4)


@pytest.mark.parametrize("opt", [ADAM, optim.accumulate(ADAM, 2)], ids=["alone", "accumulated"])
def test_eager_calls_compile_nothing_after_the_first(opt, caplog):
    def steps(state):
        for _ in range(2):
            table, state = optim.catch_up(TABLE, state, jnp.array([1]))
            updates, state = opt.update(GRADIENT, state, table)
            optax.apply_updates(table, updates)
        return state

    state = steps(steps(opt.init(TABLE)))
    with jax.log_compiles():
        steps(state)
        jax.jit(lambda: 1)()
    assert len([x for x in caplog.messages if x.startswith("Compiling")]) == 1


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
