"""The ready-made training step, against the step that users write."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from dense_runs import batches, dense_run, distance, loss, plain_step, sparse_run, start
from harness import trees_close
from jaxops import optim
from test_training import copies_of


class Model(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.LayerNorm()(nn.Embed(200, 8)(ids))
        return nn.Dense(4)(nn.Dropout(0.2, deterministic=False)(nn.gelu(x)))


def test_an_unchanged_model_trains_as_with_dense_adamw():
    def loss_fn(params, ids, y, *, key):
        found = Model().apply(params, ids, rngs={"dropout": key})
        return jnp.mean((found - y) ** 2), found

    def dense_loss(params, ids, y, key):
        return loss_fn(params, ids, y, key=key)[0]

    (ids, y), keys = batches(30), jax.random.split(jax.random.key(0), 30)
    first = jax.jit(Model().init)(keys[0], ids[0])
    expected, _, losses = dense_run(optax.adamw(0.01), (ids, y, keys), dense_loss, first)
    opt = optim.adamw(0.01, catch_up=True)
    step, params = jaxops.make_step(loss_fn, opt, has_aux=True), jax.tree.map(jnp.copy, first)
    state = opt.init(params)
    for i, key in enumerate(keys):
        params, state, (value, found) = step(params, state, ids[i], y[i], key=key)
    trees_close((value, found.shape), (losses[-1], y[0].shape), 1e-4)
    assert distance(jax.jit(optim.catch_up)(params, state)[0], expected, first) < 1e-3


def test_it_donates_the_parameters_and_the_state():
    opt, params = optim.adam(0.1), start()
    state = opt.init(params)
    jaxops.make_step(loss, opt)(params, state, *(x[0] for x in batches(1)))
    assert all(x.is_deleted() for x in jax.tree.leaves((params, state)))


def test_the_optimizer_gets_the_loss():
    def opt(tx):
        return optax.chain(tx, optax.contrib.reduce_on_plateau(patience=1, factor=0.9))

    def step(params, state, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = dense.update(grads, state, params, value=value)
        return optax.apply_updates(params, updates), state

    dense, data = opt(optax.sgd(0.1)), batches(10)
    expected, step = (start(), dense.init(start())), jax.jit(step)
    for batch in zip(*data):
        expected = step(*expected, *batch)
    assert expected[1][1].scale < 1
    trees_close(sparse_run(optim.lazy(dense), data)[:2], expected)


def test_it_passes_sparse_on():
    step = jaxops.make_step(loss, optax.adam(0.1), sparse=False)
    args = start(), optax.adam(0.1).init(start()), *(x[0] for x in batches(1))
    expected = jax.jit(plain_step(loss, optax.adam(0.1)))(*args)
    trees_close(step(*args), expected)


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_catching_up_copies_no_table_and_needs_little_memory(backend):
    table, y = (jax.ShapeDtypeStruct((n, 64), np.float32) for n in (1_000_000, 16_384))
    ids, opt = jax.ShapeDtypeStruct((16_384,), np.int32), optim.adamw(0.1, catch_up=True)
    step = jaxops.make_step(lambda table, ids, y: ((table[ids] - y) ** 2).sum(), opt)
    with jaxops.backend(backend):
        compiled = step.lower(table, jax.eval_shape(opt.init, table), ids, y).compile()
    assert not copies_of(compiled, table.shape)
    assert not copies_of(compiled, table.shape[:1])
    assert compiled.memory_analysis().temp_size_in_bytes <= 5 * y.size * 4


def test_arguments_in_the_wrong_order_are_named():
    with pytest.raises(TypeError, match="loss_fn must be callable"):
        jaxops.make_step(optim.sgd(0.1), loss)
    with pytest.raises(TypeError, match="opt must be an optax transformation"):
        jaxops.make_step(loss, optim.sgd)
