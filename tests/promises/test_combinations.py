"""Features drawn at random together give dense float32 optax's result, or a refusal of ours."""

import io
import random
import re
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import jaxops
from jaxops import optim

HEIGHT, WIDTH, STEPS = 40, 64, 36
# Values that both 16-bit dtypes hold.
START = np.random.default_rng(0).integers(-32, 32, (HEIGHT, WIDTH)).astype(np.float32) / 128

# The name in both libraries, the options for both, and whether rows must catch up.
OPTIMIZERS = [
    ("sgd", {}, False),
    ("adagrad", {}, False),
    ("sgd", {"momentum": 0.8, "nesterov": True}, True),
    ("rmsprop", {"momentum": 0.5}, True),
    ("adam", {}, True),
    ("adamw", {"weight_decay": 2.0}, True),
]
SCHEDULES = {
    "constant": 4e-3,
    "warm-up and cosine": optax.warmup_cosine_decay_schedule(0.0, 1e-2, 4, STEPS),
    "steep": optax.exponential_decay(1e-4, STEPS, 400.0),
    "jumps": optax.piecewise_constant_schedule(1e-3, {5: 10.0, 14: 0.2}),
}
# Ours, and optax's.
WRAPPERS = {
    "clip": [
        lambda tx, m=module: optax.chain(m.clip_by_global_norm(20.0), tx)
        for module in (optim, optax)
    ],
    "accumulate": [partial(optim.accumulate, every=2), lambda tx: optax.MultiSteps(tx, 2)],
    "apply_if_finite": [lambda tx: optax.apply_if_finite(tx, 3)] * 2,
    "scale afterwards": [
        lambda tx, wrap=wrap: optax.chain(tx, wrap(optax.scale(0.5)))
        for wrap in (optim.lazy, lambda tx: tx)
    ],
    "jit": [lambda tx: optax.GradientTransformation(tx.init, jax.jit(tx.update)), lambda tx: tx],
}


def loss(rows, weights):
    return (jnp.tanh(rows.astype("float32")) * weights).sum()


def restored(tree):
    """``tree`` by way of a file, as a new process would have it."""
    file, (leaves, structure) = io.BytesIO(), jax.tree.flatten(tree)
    np.savez(file, *leaves)
    file.seek(0)
    stored = np.load(file).values()
    return structure.unflatten(jnp.asarray(x.view(like.dtype)) for x, like in zip(stored, leaves))


def run_on_trees(model, loss_fn, opt, data, resume_at, lags):
    step, state = jaxops.make_step(loss_fn, opt), opt.init(model)
    for i, batch in enumerate(data):
        model, state = restored((model, state)) if i == resume_at else (model, state)
        model, state, _ = step(model, state, *batch)
    return optim.catch_up(model, state)[0] if lags else model


def plain(table, *settings):
    return run_on_trees(table, lambda t, ids, w: loss(t[ids], w), *settings)


def equinox(table, *settings):
    model = eqx.nn.Embedding(weight=table)
    return run_on_trees(model, lambda m, ids, w: loss(jax.vmap(m)(ids), w), *settings).weight


def linen(table, opt, data, resume_at, lags):
    state = TrainState.create(apply_fn=None, params={"table": table}, tx=opt)
    state = state.replace(step=jnp.int32(0))
    step = jaxops.linen.make_step(lambda state, ids, w: loss(state.params["table"][ids], w))
    for i, batch in enumerate(data):
        state, _ = step(restored(state) if i == resume_at else state, *batch)
    return (jaxops.linen.catch_up(state) if lags else state).params["table"]


def flax_nnx(table, opt, data, resume_at, lags):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Embed(HEIGHT, WIDTH, embedding_init=lambda *_: table, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, opt, wrt=nnx.Param)
    step = jaxops.nnx.make_step(lambda model, ids, w: loss(model(ids), w))
    for i, batch in enumerate(data):
        if i == resume_at:
            graph, state = nnx.split((model, optimizer))
            model, optimizer = nnx.merge(graph, restored(state))
        step(model, optimizer, *batch)
    if lags:
        jaxops.nnx.catch_up(model, optimizer)
    return model.embedding[...]


def dense_optax(opt, data):
    @jax.jit
    def step(table, state, ids, weights):
        grad = jax.grad(lambda t: loss(t[ids], weights))(table)
        updates, state = opt.update(grad, state, table)
        return optax.apply_updates(table, updates), state

    table, state = START, opt.init(START)
    for batch in data:
        table, state = step(table, state, *batch)
    return table


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(x, marks=pytest.mark.exhaustive) for x in range(4, 40))]
)
def test_a_random_combination(seed):
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    name, options, lags = draw.choice(OPTIMIZERS)
    schedule, wrappers = draw.choice([*SCHEDULES]), draw.sample([*WRAPPERS], draw.randint(0, 3))
    dtype = draw.choice(["float32", "bfloat16", "float16"])
    framework = draw.choice([plain, equinox, linen, flax_nnx])
    print(name, options, schedule, wrappers, dtype, framework.__name__)

    ours = getattr(optim, name)(
        SCHEDULES[schedule], **options, **{"catch_up": True} if lags else {}
    )
    theirs = getattr(optax, name)(SCHEDULES[schedule], **options)
    for wrapper in wrappers:
        ours, theirs = (wrap(tx) for wrap, tx in zip(WRAPPERS[wrapper], (ours, theirs)))
    ids = np.int32(rng.zipf(1.2, (STEPS, 12)) % HEIGHT)
    data = list(zip(ids, np.float32(1 + rng.normal(size=(STEPS, 12, WIDTH)))))
    run = partial(framework, jnp.array(START, dtype), ours, data, draw.randrange(STEPS), lags)

    refusals = []
    # A cond leaves it to be found out while running that an update is final.
    gives_nan = lags and re.search("apply_if_finite.*scale afterwards", str(wrappers))
    if lags and "scale afterwards" in wrappers and not gives_nan:
        refusals.append("catch_up=True must be applied as they are")
    if re.search("accumulate.*apply_if_finite", str(wrappers)):
        refusals.append("cannot go around accumulate")
    if refusals:
        with pytest.raises(TypeError, match="|".join(refusals)):
            run()
        return
    if gives_nan:
        assert np.isnan(np.float32(run())).any()
        return
    found, expected = (
        np.float64(x).ravel() - START.ravel() for x in (run(), dense_optax(theirs, data))
    )
    # Rounding adds noise, of about the spacing of the table's values, but no bias.
    noise = float(jnp.finfo(dtype).eps) / 4 * np.sqrt(START.size)
    assert np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected) + noise
    np.testing.assert_allclose(found @ expected, expected @ expected, 0.03)
