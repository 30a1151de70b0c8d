"""Whole training steps: small ones that other frameworks get wrong, and what large ones cost."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax.interpreters.partial_eval import dce_jaxpr

import jaxops
from harness import close, trees_close
from jaxops import SelectedRows, optim
from passes import first_by_default, slow
from step_cost import compile_step, copies_of, passes_of_a_step
from steps import OPTIMIZERS, regression, step_of

ONES = np.ones((4, 1), np.float32)


def train(opt, *batches, weights=1.0, **options):
    step = step_of(opt, lambda t, ids: (jaxops.embedding(ids, t, **options) * weights).sum())
    table, state = jnp.asarray(ONES), opt.init(ONES)
    for ids in batches:
        table, state, _ = step(table, state, ids)
    return table[:, 0], state


def test_duplicates_are_merged_before_they_are_squared(backend):
    table, state = train(optim.adagrad(1.0, 0.0), [1, 1], weights=np.float32([[3], [4]]))
    close(state[0].sum_of_squares[:, 0], [0, 49, 0, 0])
    close(table, [1, 0, 1, 1])


def test_duplicates_are_merged_before_they_are_clipped():
    g = SelectedRows([1, 1], 4, [3.0, 4.0])
    close(optim.global_norm(g), 7)
    close(optim.clip_by_global_norm(1.0).update(g, optax.EmptyState())[0].to_dense(), [0, 1, 0, 0])


def test_padding_and_negative_ids_are_not_trained(backend):
    close(train(optim.sgd(1.0), [2, 0, 2], padding_idx=2)[0], [0, 1, 1, 1])
    close(train(optim.sgd(1.0), [1, -1])[0], [1, 0, 1, 1])


@pytest.mark.parametrize("nothing", [[2, 2], []])
def test_a_batch_that_touches_no_row_changes_none(nothing, backend):
    before, (adam, *_) = train(optim.adamw(0.1), [0, 3], padding_idx=2)
    after, (later, *_) = train(optim.adamw(0.1), [0, 3], nothing, padding_idx=2)
    trees_close((after, later.mu, later.nu), (before, adam.mu, adam.nu), 0)


def test_adam_corrects_by_the_step_or_by_the_row(backend):
    close(train(optim.adam(0.1), [0], [1])[0], [0.9, 0.9256, 1, 1], 1e-4)
    close(train(optim.adam(0.1, per_row_count=True), [0], [1])[0], [0.9, 0.9, 1, 1])


def test_adamw_decays_only_touched_rows(backend):
    close(train(optim.adamw(0.1, weight_decay=0.5), [1])[0], [1, 0.85, 1, 1])


def test_tied_weights():
    opt = optim.sgd(1.0)
    step = step_of(opt, lambda t: jaxops.embedding([1], t).sum() + t.sum())
    close(1 - step(ONES, opt.init(ONES))[0][:, 0], [1, 2, 1, 1])


def test_micro_batches_are_averaged_in_bounded_storage():
    opt = optim.accumulate(optim.sgd(1.0), 2)
    close(train(opt, [0, 2])[0], [1, 1, 1, 1])
    close(1 - train(opt, [0, 2], [2, 3])[0], [0.5, 0, 1, 0.5])
    assert train(opt, *[[0, 2]] * 7)[1].values.shape == (2, 2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_stochastic_rounding_keeps_small_steps(dtype, sparse):
    opt = optax.chain(optim.sgd(1e-3), optim.stochastic_round(jax.random.key(0)))
    table = jnp.ones((2, 256), dtype)
    g = SelectedRows([1], 2, jnp.ones((1, 256), dtype))

    def step(_, carry):
        updates, state = opt.update(g if sparse else g.to_dense(), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    table, _ = jax.lax.fori_loop(0, 1000, step, (table, opt.init(table)))
    assert (table[0] == 1).all()
    assert abs(np.float32(table[1]).mean()) < 0.01


def test_flax_train_state():
    ids = jnp.array([1, 1, 3])
    layer = nn.Embed(4, 1)
    state = TrainState.create(apply_fn=layer.apply, params={"embedding": ONES}, tx=optim.adam(0.1))
    grads = jaxops.grad(lambda p: layer.apply({"params": p}, ids).sum())(state.params)
    close(state.apply_gradients(grads=grads).params["embedding"][:, 0], [1, 0.9, 1, 0.9])


def test_flax_nnx_optimizer(nnx):
    ids = jnp.array([1, 1, 3])
    model = nnx.Embed(4, 1, embedding_init=nn.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optim.accumulate(optim.adamw(0.1), 2), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        graph, params = nnx.split(model)
        optimizer.update(model, jaxops.grad(lambda p: nnx.merge(graph, p)(ids).sum())(params))

    for _ in range(2):
        step(model, optimizer)
    close(model.embedding[...][:, 0], [1, 0.9, 1, 0.9], 1e-4)


def test_copies_and_temporaries_are_seen_where_they_must_be():
    assert "copy" in passes_of_a_step(optim.sgd(0.1), regression, donate=())
    assert "temporaries" in passes_of_a_step(
        optax.chain(optim.densify(), optax.adam(0.1)), regression
    )


FROZEN = {"table": True, "w": False}
FREEZINGS = {
    "partition": optax.partition({True: optax.set_to_zero(), False: optim.adam(0.1)}, FROZEN),
    "selective_transform": optax.selective_transform(optim.adam(0.1), freeze_mask=FROZEN),
    "freeze first": optax.chain(optax.freeze(FROZEN), optim.adamw(0.1)),
    "freeze last": optax.chain(optim.sgd(0.1), optax.freeze(FROZEN)),
    "lazy": optim.lazy(optax.selective_transform(optax.adam(0.1), freeze_mask=FROZEN)),
}


@pytest.mark.parametrize("name", first_by_default(FREEZINGS))
def test_a_frozen_table_stays_and_costs_the_batch(name):
    opt, params = FREEZINGS[name], {"table": ONES, "w": jnp.zeros(1)}
    assert not passes_of_a_step(opt, regression)
    after, _, _ = jax.jit(step_of(opt, regression))(params, opt.init(params), np.array([0, 2]))
    close(after["table"], ONES, 0)
    assert after["w"] > 0


def scanned(f):
    return lambda p, ids: jax.lax.scan(lambda c, i: (c + f(p, i), None), 0.0, ids)[0]


def branched(f):
    return lambda p, ids: jax.lax.cond(ids.sum() > 0, f, lambda *_: 0.0, p, ids)


def weighted_bag(params, ids):
    weights = jnp.broadcast_to(params["w"][0], (1, ids.size))
    pooled = jaxops.embedding_bag(ids.reshape(1, -1), params["table"], per_sample_weights=weights)
    return jnp.sin(pooled).sum()


NESTINGS = {
    "checkpoint in cond in scan": scanned(branched(jax.checkpoint(regression))),
    "scan in cond in scan": scanned(branched(scanned(regression))),
    "cond in checkpoint in scan": scanned(jax.checkpoint(branched(regression))),
    "cond in scan in checkpoint": jax.checkpoint(scanned(branched(regression))),
    "weighted bag in checkpoint in cond in scan": scanned(branched(jax.checkpoint(weighted_bag))),
}


@pytest.mark.parametrize("name", first_by_default(NESTINGS))
def test_control_flow_around_a_lookup_costs_the_batch(name):
    assert not passes_of_a_step(optim.sgd(0.1), NESTINGS[name], (16, 16))


@pytest.mark.parametrize("read", [jaxops.embedding, jaxops.embedding_bag, lambda i, t: t[i]])
def test_a_step_is_a_lookup_a_sort_and_an_update_that_writes_the_table(read):
    opt = optim.adam(0.1)
    step = step_of(opt, lambda table, ids: jnp.sin(read(ids, table)).sum())
    table = jnp.ones((50, 3))
    jaxpr = jax.make_jaxpr(step)(table, opt.init(table), jnp.zeros((5, 7), int)).jaxpr
    live = str(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])
    lookup = "embedding_bag" if read is jaxops.embedding_bag else "embedding"
    expected = [lookup, "fence", "find_runs", "update_rows"]
    assert re.findall(r"= jaxops_(\w+)", live) == expected
    assert "gather" not in live


@pytest.fixture(params=["auto", "xla"])
def with_and_without_kernels(request):
    with jaxops.backend(request.param):
        yield


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_reference_step_copies_no_table_and_needs_little_memory(name):
    table, y = (jax.ShapeDtypeStruct((n, 64), jnp.float32) for n in (1_000_000, 16_384))
    ids = jax.ShapeDtypeStruct((16_384,), jnp.int32)
    compiled = compile_step(
        OPTIMIZERS[name], lambda t, i, y: (jaxops.embedding(i, t) * y).sum(), table, ids, y
    )
    assert not copies_of(compiled, table.shape)
    assert compiled.memory_analysis().temp_size_in_bytes <= 3 * y.size * 4


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("slots", first_by_default([4096, 64]))
@pytest.mark.parametrize("dtype", [jnp.float32, slow(jnp.bfloat16)])
@pytest.mark.parametrize("name", ["sgd", "adam", "accumulate"])
def test_tables_that_depend_on_each_other_are_not_copied(name, dtype, slots):
    table = jax.ShapeDtypeStruct((2_000_000, 64), dtype)
    rounding = optim.stochastic_round(jax.random.key(0))
    opt = OPTIMIZERS.get(
        name, optax.chain(optim.accumulate(OPTIMIZERS["clipped adamw"], 4), rounding)
    )

    def loss(params, ids):
        return jnp.tanh((params[0][ids] * params[1][ids + 1]).sum(1)).sum()

    compiled = compile_step(opt, loss, (table, table), jax.ShapeDtypeStruct((slots,), jnp.int32))
    assert not copies_of(compiled, table.shape)
    assert compiled.memory_analysis().temp_size_in_bytes < table.size * table.dtype.itemsize / 2


AFTER_THE_UPDATE = {
    "add it": optax.apply_updates,
    "add it, and keep it": lambda table, u: optax.apply_updates(table, u) + 2 * u.to_dense(),
    "scale it": lambda table, u: optax.apply_updates(table, u * 0.5),
    "add it to another table": lambda table, u: optax.apply_updates(table + 1, u),
    "drop it": lambda table, u: table,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", AFTER_THE_UPDATE)
@pytest.mark.parametrize("form", ["jit", "dead code kept", "vmap"])
def test_a_kernel_writes_the_table_only_if_the_update_is_added_to_it(name, form):
    table, opt = jnp.linspace(1, 2, 12).reshape(6, 2), optim.adamw(0.1, weight_decay=0.5)

    def step(table):
        g = jaxops.grad(lambda t: jnp.sin(t[np.array([4, 1, 4])]).sum())(table)
        updates, state = opt.update(g, opt.init(table), table)
        return AFTER_THE_UPDATE[name](table, updates), state[0].mu

    if form == "vmap":
        found = jax.tree.map(lambda x: x[1], jax.jit(jax.vmap(step))(jnp.stack([-table, table])))
    else:
        found = jax.jit(step, keep_unused=form != "jit")(table)
    jax.tree.map(close, found, step(table))  # Outside a trace, the update is always added apart.
