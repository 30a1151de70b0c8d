"""`jaxops.linen`, against Flax's own step with optax."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training import train_state

import jaxops
from dense_runs import HEIGHT, WIDTH, batches, distance
from dense_steps import make_linen_step
from harness import close, same_bits, trees_close
from jaxops import optim


class Model(nn.Module):
    @nn.compact
    def __call__(self, ids):
        item = history = nn.Embed(HEIGHT, WIDTH, name="embed")
        sampled = jax.random.randint(self.make_rng("sample"), ids.shape, 0, HEIGHT)
        x = nn.BatchNorm(use_running_average=False)(item(ids) + history(sampled))
        return nn.Dropout(0.2, deterministic=False)(nn.gelu(x))


class TrainState(train_state.TrainState):
    batch_stats: dict


def loss_fn(state, ids, y):
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    key = jax.random.fold_in(jax.random.key(1), state.step)
    found, changed = state.apply_fn(variables, ids, rngs=key, mutable="batch_stats")
    return jnp.mean((found - y) ** 2), changed


STEP = jaxops.linen.make_step(loss_fn, has_aux=True)
ADAMW = optim.adamw(0.01, catch_up=True)
APPLY, INIT = Model().apply, jax.jit(Model().init)


def trained(step, opt, steps):
    state = TrainState.create(apply_fn=APPLY, tx=opt, **INIT(jax.random.key(0), np.arange(8)))
    for batch in zip(*batches(steps)):
        state, (_, changed) = step(state, *batch)
        state = state.replace(**changed)
    return state


def test_it_trains_as_dense_adamw():
    dense = trained(make_linen_step(loss_fn, has_aux=True), optax.adamw(0.01), 30)
    ours, first = jaxops.linen.catch_up(trained(STEP, ADAMW, 30)), trained(STEP, ADAMW, 0)
    assert distance(ours.params, dense.params, first.params) < 1e-3
    trees_close((ours.batch_stats, ours.step), (dense.batch_stats, dense.step), 1e-4)


def test_it_donates_and_costs_the_batch():
    state, batch = trained(STEP, ADAMW, 1), [x[0] for x in batches(1)]
    report = jaxops.explain_step(STEP)(state, *batch)
    assert report.ok
    assert any(x.is_table for x in report)
    new, _ = STEP(state, *batch)
    jaxops.linen.catch_up(new)
    assert all(x.params["embed"]["embedding"].is_deleted() for x in (state, new))


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_only_the_named_rows_catch_up(jit):
    def table(state):
        return np.array(state.params["embed"]["embedding"])

    state, rows = trained(STEP, ADAMW, 5), batches(5)[0][0, :2]
    before, current = table(state), table(jaxops.linen.catch_up(trained(STEP, ADAMW, 5)))
    after = table(jit(jaxops.linen.catch_up)(state, {"embed": {"embedding": rows}}))
    assert (after[rows] != before[rows]).any()
    close(after[rows], current[rows])
    same_bits(np.delete(after, rows, 0), np.delete(before, rows, 0))


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"linen\.make_step: the batch holds 4294967303.*hash_ids"):
        STEP(trained(STEP, ADAMW, 0), np.array([2**32 + 7]), 0.0)
    with pytest.raises(TypeError, match="must be a Flax TrainState, got dict"):
        STEP({"table": jnp.ones(3)}, 0, 0.0)
    with pytest.raises(TypeError, match="must be a Flax TrainState, got dict"):
        jaxops.linen.catch_up({"params": jnp.ones(3), "opt_state": ()})
    with pytest.raises(TypeError, match="loss_fn must be callable"):
        jaxops.linen.make_step(ADAMW)


@pytest.mark.slow
def test_a_train_state_with_fp8_layers_catches_up():
    model = nn.Sequential([nn.Embed(9, 4), nn.Dense(2, dot_general_cls=nn.Fp8DirectDotGeneralOp)])

    def trained(opt, sparse):
        params = model.init(jax.random.key(0), jnp.array([1]))
        state = train_state.TrainState.create(apply_fn=None, params=params, tx=opt)
        step = jaxops.linen.make_step(
            lambda s, ids: model.apply(s.params, ids).sum(), sparse=sparse
        )
        for row in (1, 2, 2):
            state, _ = step(state, jnp.array([row]))
        return state

    found = jaxops.linen.catch_up(trained(optim.adam(0.1, catch_up=True), "auto"))
    trees_close(found.params, trained(optax.adam(0.1), False).params, 1e-3)
