"""The ready-made training step, against the step that users write."""

import equinox as eqx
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
from step_cost import copies_of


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


@pytest.mark.slow
def test_an_equinox_model_with_leaves_that_are_not_arrays():
    def make():
        key = jax.random.key(0)
        mlp = eqx.nn.MLP(8, 4, 8, 1, jax.nn.gelu, key=key)
        layers = [eqx.nn.Embedding(200, 8, key=key), eqx.nn.LayerNorm(8), eqx.nn.Dropout(0.2), mlp]
        return eqx.nn.Sequential(layers)

    def loss_fn(model, ids, y, key):
        return jnp.mean((jax.vmap(model)(ids, key=jax.random.split(key, len(ids))) - y) ** 2)

    data = *batches(10), jax.random.split(jax.random.key(1), 10)
    first, rest = eqx.partition(make(), eqx.is_inexact_array)
    expected, _, _ = dense_run(
        optax.adam(0.01), data, lambda p, *batch: loss_fn(eqx.combine(p, rest), *batch), first
    )
    opt, model = optim.adam(0.01, catch_up=True), make()
    step, state, table = jaxops.make_step(loss_fn, opt), opt.init(first), model[0].weight
    for batch in zip(*data):
        model, state, _ = step(model, state, *batch)
    model, _ = eqx.filter_jit(optim.catch_up)(model, state)
    assert table.is_deleted()
    assert distance(eqx.filter(model, eqx.is_inexact_array), expected, first) < 1e-3


def test_an_nnx_model_with_state_is_refused_and_its_remedy_works(nnx):
    def make(rngs):
        norm, dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        return nnx.Sequential(nnx.Embed(200, 4, rngs=rngs), norm, nnx.gelu, dropout)

    def model_loss(model, ids, y):
        return jnp.mean((model(ids) - y) ** 2)

    def loss_fn(params, rest, *batch):
        model = nnx.merge(graph, params, rest, copy=True)
        return model_loss(model, *batch), nnx.state(model, nnx.Not(nnx.Param))

    @nnx.jit
    def dense_step(model, optimizer, *batch):
        optimizer.update(model, nnx.grad(model_loss)(model, *batch))

    dense, opt = make(nnx.Rngs(0)), optim.adam(0.01, catch_up=True)
    with pytest.raises(TypeError, match=r"holds a BatchStat.*nnx\.split"):
        jaxops.make_step(model_loss, opt)(dense, (), *(x[0] for x in batches(1)))
    optimizer = nnx.Optimizer(dense, optax.adam(0.01), wrt=nnx.Param)
    graph, params, rest = nnx.split(make(nnx.Rngs(0)), nnx.Param, ...)
    state, step = opt.init(params), jaxops.make_step(loss_fn, opt, has_aux=True)
    for batch in zip(*batches(10)):
        params, state, (_, rest) = step(params, state, rest, *batch)
        dense_step(dense, optimizer, *batch)
    trees_close(jax.jit(optim.catch_up)(params, state)[0], nnx.state(dense, nnx.Param))
    trees_close(rest.filter(nnx.BatchStat), nnx.state(dense, nnx.BatchStat))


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


@pytest.mark.slow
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


@pytest.mark.parametrize(
    "ids", [np.array([1, 2**32 + 7]), np.array([-(2**32) + 7]), np.uint64([2**63]), np.int64(2**31)]
)
def test_an_id_that_jit_would_wrap_is_refused_before_anything_is_donated(ids):
    opt, table = optim.sgd(1.0), jnp.zeros((10, 1))
    step = jaxops.make_step(lambda table, batch: table[batch["ids"]].sum(), opt)
    with pytest.raises(ValueError, match=r"the batch holds .* does not fit .*hash_ids"):
        step(table, opt.init(table), batch={"ids": ids})
    rows = jaxops.hash_ids(ids, 10)
    table, _, _ = step(table, opt.init(table), {"ids": np.int64(rows)})
    trees_close(table[:, 0], -np.bincount(np.ravel(rows), minlength=10))


def test_64_bit_data_is_taken_with_x64(x64):
    opt, table = optim.sgd(1.0), jnp.zeros(10)
    step = jaxops.make_step(lambda table, ids: table[ids >> 32].sum(), opt)
    assert step(table, opt.init(table), np.array([2**33]))[0][2] == -1


@pytest.mark.parametrize("wrap", [list, eqx.nn.Sequential], ids=["pytree", "equinox"])
def test_one_array_in_two_places(wrap):
    def loss_fn(params, ids, target):
        first, second = jax.tree.leaves(params)
        return ((first[ids] + 2 * second[ids] - 2 * target[ids]) ** 2).sum()

    rate, table = optax.constant_schedule(0.1), jnp.ones((3, 1))
    opt, params = optim.adam(rate), wrap([table, table])
    state = optax.tree.set(opt.init(params), count=jnp.int32(1000))
    args = params, state, jnp.array([0]), table
    expected = plain_step(loss_fn, optax.adam(rate))(*args)
    trees_close(jaxops.make_step(loss_fn, opt)(*args), expected)
    assert not table.is_deleted()


@pytest.mark.parametrize("plain", [optax.adam(0.1), optax.sgd(0.1), optax.clip_by_global_norm(1.0)])
def test_an_error_names_the_table_that_reached_plain_optax(plain):
    params = {name: jnp.ones((30, 4)) for name in ("items", "positions", "users")}
    labels = {"items": "ours", "positions": "plain", "users": "ours"}
    opt = optax.partition({"ours": optim.adam(0.1), "plain": plain}, labels)
    step = jaxops.make_step(lambda p, ids: sum(x[ids].sum() for x in p.values()), opt)
    with pytest.raises(TypeError, match=r"params\['positions'\].*jaxops\.optim\.lazy"):
        step(params, opt.init(params), jnp.arange(3))


def test_a_function_of_labels_is_named_with_its_remedy():
    def labels(params):
        return jax.tree.map(lambda x: "rows" if x.ndim == 2 else "rest", params)

    def take_step(labels):
        opt = optax.partition({"rows": optim.sgd(1.0), "rest": optax.sgd(1.0)}, labels)
        step = jaxops.make_step(lambda p, ids: (p["t"][ids] @ p["w"]).sum(), opt)
        return step(params, opt.init(params), np.array([2]))[0]["t"]

    params = {"t": jax.numpy.ones((3, 1)), "w": jax.numpy.ones(1)}
    with pytest.raises(TypeError, match="function for its labels"):
        take_step(labels)
    assert take_step(labels(params)).ravel().tolist() == [1, 1, 0]
