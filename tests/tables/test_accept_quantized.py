"""An unchanged model on quantized tables, against the same model on the decoded ones."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxops
from harness import close, normal, same_bits, trees_close
from jaxops import accept_quantized

HEIGHT = 1009  # No other array has such an axis.
TABLE = normal(np.random.default_rng(0), HEIGHT, 6)
IDS = np.int32([[3, 0, 1008], [-1, -HEIGHT - 5, HEIGHT]])
FORMATS = {
    "8 bits": jaxops.quantize_rows,
    "4 bits": lambda x: jaxops.quantize_rows(x, bits=4),
    "log": jaxops.quantize_log,
}


def decoded(tree):
    def decode(x):
        if isinstance(x, jaxops.LogQuantized):
            return jaxops.dequantize_log(*x)
        return x.to_dense() if isinstance(x, jaxops.RowQuantized) else x

    kinds = jaxops.LogQuantized | jaxops.RowQuantized
    return jax.tree.map(decode, tree, is_leaf=lambda x: isinstance(x, kinds))


def decodes_whole(fun, *args):
    return any(f"f{bits}[{HEIGHT}" in str(jax.make_jaxpr(fun)(*args)) for bits in (16, 32))


def check(fun, *args, whole=False):
    served = accept_quantized(fun)
    found, expected = jax.jit(served)(*args), jax.jit(fun)(*decoded(args))
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)
    trees_close(*jax.tree.map(np.float32, (found, expected)), 1e-6)
    assert decodes_whole(served, *args) == whole


def _generate(t, i):
    def step(carry):
        count, token, total = carry
        return count + 1, t[token].argmax(), total + t[token]

    return lax.while_loop(lambda c: c[0] < i[0, 0] + t[c[1]][0], step, (0, i[0, 2], t[0]))


LOOKUPS = {
    "index": lambda t, i: (t[i], t[i[1, 2]], t[-2], t[5:11:2], t[i[0]][:, None]),
    "take": lambda t, i: [jnp.take(t, i, 0, mode=mode) for mode in (None, "clip", "wrap")],
    "fill": lambda t, i: (
        t.at[i].get(mode="fill", fill_value=7),
        t.at[i, None, :].get(mode="drop"),
    ),
    "cast": lambda t, i: (t.astype("bfloat16")[i], jaxops.embedding_bag(i, t.astype("float16"))),
    "operators": lambda t, i: (
        jaxops.embedding(i, lax.stop_gradient(t), padding_idx=3),
        jaxops.embedding_bag(i.ravel(), t, [0, 2, 5, 6], mode="mean", padding_idx=0),
    ),
    "vmap": lambda t, i: (
        jax.vmap(lambda i: t[i], out_axes=1)(i[1]),
        jax.vmap(lambda i: jaxops.embedding_bag(i[None], t))(i),
        jax.vmap(lambda i: lax.dynamic_index_in_dim(t, i))(i[1]),
    ),
    "scan": lambda t, i: lax.scan(jax.checkpoint(lambda c, i: (c + t[i], t[i[0]])), t[:3], i),
    "cond": lambda t, i: jax.vmap(lambda i: lax.cond(i > 2, lambda: t[i], lambda: -t[-i]))(i[0]),
    "while": _generate,
}


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize("kind", ["4 bits", pytest.param("log", marks=pytest.mark.exhaustive)])
def test_lookups_decode_only_their_rows(kind, name):
    check(LOOKUPS[name], FORMATS[kind](TABLE), IDS)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(HEIGHT,), (HEIGHT, 3, 2)])
def test_rows_of_other_ranks_in_16_bits(shape):
    table = jaxops.quantize_rows(np.resize(TABLE, shape).astype(jnp.bfloat16))
    check(lambda t, i: (t[i], jnp.take(t, i, 0), t[4]), table, IDS)


@pytest.mark.parametrize("kind", ["8 bits", "log"])
def test_any_other_use_decodes_the_table(kind):
    def tied(t, i):
        return t[i] @ t.T, t[i, 2], lax.map(jnp.max, t), t

    check(tied, FORMATS[kind](TABLE), IDS, whole=True)


def test_other_arguments_and_results_are_left_as_they_are():
    def fun(ids, name, *, tables, power):
        return name, tables[name][ids] ** (power if power > 1 else 1)

    tables = {name: quantize(TABLE) for name, quantize in FORMATS.items()}
    name, found = accept_quantized(fun)(IDS[0], "log", tables=tables, power=2)
    assert name == "log"
    close(found, decoded(tables["log"])[IDS[0]] ** 2)
    same_bits(accept_quantized(fun)(0, "a", tables={"a": TABLE}, power=1)[1], TABLE[0])
    with pytest.raises(TypeError, match="must be callable"):
        accept_quantized(tables)


@pytest.mark.slow
def test_another_table_keeps_its_sparse_gradient(x64):
    def loss(trained, frozen, ids):
        return jnp.tanh(trained[ids] * frozen[ids]).sum()

    trained, frozen = jnp.float64(TABLE), jaxops.quantize_rows(np.float64(TABLE[::-1]))
    found = jax.jit(jaxops.grad(accept_quantized(loss)))(trained, frozen, IDS)
    close(found.to_dense(), jax.grad(loss)(trained, frozen.to_dense(), IDS), 1e-12)


@pytest.mark.slow
def test_a_stack_of_tables_under_vmap_and_scan():
    tables = [jaxops.quantize_rows(x) for x in (TABLE, -TABLE)]
    stack = jax.tree.map(lambda *data: jnp.stack(data), *tables)
    expected = np.stack([x.to_dense()[ids] for x, ids in zip(tables, IDS)])
    look_up = accept_quantized(lambda table, ids: table[ids])
    close(jax.vmap(look_up)(stack, IDS), expected)
    close(lax.map(lambda x: look_up(*x), (stack, IDS)), expected)
    with pytest.raises(ValueError, match=r"put jax\.vmap around"):
        look_up(stack, IDS)


@pytest.mark.slow
def test_a_head_trains_on_a_frozen_table_under_vmap():
    def loss(weights, table, ids):
        return jnp.tanh(table[ids] @ weights).sum()

    def gradients(loss, table):
        return jax.jit(jax.vmap(jax.grad(loss), (None, None, 0)))(jnp.ones(6), table, IDS)

    table = jaxops.quantize_rows(TABLE)
    close(gradients(accept_quantized(loss), table), gradients(loss, table.to_dense()))


@pytest.mark.parametrize("kind", ["8 bits", pytest.param("log", marks=pytest.mark.exhaustive)])
def test_a_table_that_is_split_over_a_mesh(kind):
    ids, mesh = np.int32([7, 0, 999, 512]), jax.make_mesh((2,), ("x",), devices=jax.devices("cpu"))
    expected = np.asarray(decoded(FORMATS[kind](TABLE[:1000])))[ids]

    def fun(table, ids):
        rows = table.at[ids].get(out_sharding=jax.P("x"))
        from_owners = jaxops.sharded_lookups(lambda t, i: t[i])(table, ids)
        return rows, from_owners, jaxops.embedding_bag(ids[:, None], table)

    with jax.set_mesh(mesh):
        table, ids = jax.device_put((TABLE[:1000], ids), jax.P("x"))
        table, served = FORMATS[kind](table), jax.jit(accept_quantized(fun))
        trees_close(served(table, ids), (expected,) * 3)
        assert "f32[1000" not in str(served.trace(table, ids).jaxpr)
        by_device = jax.shard_map(accept_quantized(lambda t, i: t[i]), out_specs=jax.P("x"))
        close(jax.jit(by_device)(jax.device_put(table, jax.P()), ids), expected)


def test_linen():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            x = nn.LayerNorm()(nn.Embed(HEIGHT, 6, dtype=jnp.bfloat16)(ids))
            return nn.Dense(2)(nn.relu(nn.Dropout(0.5, deterministic=False)(x)))

    variables = jax.jit(Model().init)(jax.random.key(0), IDS)
    variables["params"]["Embed_0"]["embedding"] = jaxops.quantize_rows(TABLE)
    check(lambda v, i: Model().apply(v, i, rngs={"dropout": jax.random.key(1)}), variables, IDS)


@pytest.mark.slow
def test_equinox():
    key = jax.random.key(0)
    layers = [eqx.nn.LayerNorm(6), eqx.nn.Lambda(jax.nn.relu), eqx.nn.Dropout(0.5)]
    model = eqx.nn.Sequential([eqx.nn.Embedding(weight=jnp.asarray(TABLE)), *layers])
    model = eqx.tree_at(lambda m: m[0].weight, model, jaxops.quantize_rows(TABLE))

    def serve(wrap, model):
        return jax.vmap(lambda i: wrap(model)(i, key=key))

    expected = jax.jit(serve(lambda f: f, decoded(model)))(IDS[0])
    close(eqx.filter_jit(lambda m: serve(accept_quantized, m)(IDS[0]))(model), expected)
    assert not decodes_whole(serve(accept_quantized, model), IDS[0])


@pytest.mark.slow
def nnx_model(nnx, table):
    rngs = nnx.Rngs(0)
    layers = nnx.BatchNorm(6, rngs=rngs), nnx.relu, nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(nnx.Embed(HEIGHT, 6, rngs=rngs), *layers)
    model.layers[0].embedding.set_value(table)
    return model


def test_nnx_optimizers_metrics_and_modes_keep_their_changes(nnx):
    def step(model, optimizer, metric, calls):
        model.eval()
        grad = nnx.value_and_grad(lambda m: m(IDS[0]).sum(), argnums=nnx.DiffState(0, norm))
        loss, grads = grad(model)
        optimizer.update(model, grads)
        metric.update(values=loss)
        calls[...] += 1

    def train(step, table):
        model = nnx_model(nnx, table)
        others = nnx.Optimizer(model, optax.adam(0.1), wrt=norm), nnx.metrics.Average()
        others += (nnx.Variable(jnp.zeros(())),)
        for _ in range(3):
            step(model, *others)
        assert model.layers[3].deterministic
        return nnx.state(model, norm), nnx.state(others)

    norm, table = nnx.All(nnx.Param, nnx.PathContains(1)), jaxops.quantize_rows(TABLE)
    trees_close(train(nnx.jit(accept_quantized(step)), table), train(step, table.to_dense()))


@pytest.mark.parametrize("transform", ["jit", "remat"])
def test_an_nnx_table_stays_quantized_unless_it_is_changed(transform, nnx):
    def doubling(model):
        model.layers[0].embedding[...] *= 2

    model = nnx_model(nnx, table := jaxops.quantize_rows(TABLE))
    inner, variable = getattr(nnx, transform), model.layers[0].embedding
    accept_quantized(inner(lambda model: model(IDS[0])))(model)
    same_bits(variable.get_value().data, table.data)
    accept_quantized(inner(doubling))(model)
    close(variable[...], 2 * table.to_dense())


def test_an_nnx_model_that_jit_closes_over(nnx):
    table = jaxops.quantize_rows(TABLE)
    model, dense = nnx_model(nnx, table), nnx_model(nnx, table.to_dense())
    for each in (model, dense):
        each.eval()
    close(jax.jit(accept_quantized(model))(IDS[0]), dense(IDS[0]))
    close(accept_quantized(model)(IDS[0]), dense(IDS[0]))  # It holds no tracer.


def test_a_table_in_a_partial_is_seen_and_one_in_a_closure_names_the_remedy():
    table = jaxops.quantize_rows(TABLE)
    bound = functools.partial(lambda t, i, scale: scale * t[i], table, scale=2)
    close(accept_quantized(bound)(IDS[0], scale=3), 3 * table.to_dense()[IDS[0]])
    for misuse in (lambda: table[IDS[0]], lambda: np.asarray(table)):
        with pytest.raises(TypeError, match="as an argument to a function that"):
            accept_quantized(misuse)()
    with pytest.raises(TypeError, match="quantized already"):
        jaxops.quantize_log(table)


def test_nnx_keeps_its_changes_and_its_codes(nnx):
    table = jaxops.quantize_rows(TABLE)
    model, dense = nnx_model(nnx, table), nnx_model(nnx, table.to_dense())
    served = accept_quantized(lambda model, ids: model(ids))
    for call in (
        nnx.jit(lambda m, ids: accept_quantized(m)(ids)),
        served,
        lambda m, ids: accept_quantized(m.__call__)(ids),
    ):
        close(call(model, IDS[0]), dense(IDS[0]))
    trees_close(nnx.state(model, nnx.BatchStat), nnx.state(dense, nnx.BatchStat))
    assert isinstance(model.layers[0].embedding.get_value(), jaxops.RowQuantized)
    graph, state = nnx.split(model)
    assert not decodes_whole(
        lambda state: served(nnx.merge(graph, state, copy=True), IDS[0]), state
    )
