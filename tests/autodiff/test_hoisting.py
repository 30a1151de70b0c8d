"""What only ``sparse=True`` keeps sparse, against dense `jax.grad` and optax."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from harness import close, normal, trees_close
from losses import densified, is_sparse, score

HEIGHT = 101
RNG = np.random.default_rng(0)
PARAMS = {"table": normal(RNG, HEIGHT, 4), "w": normal(RNG, 4, 4)}
SPARSE = {"table": True, "w": "auto"}
GAINS = normal(RNG, HEIGHT)
IDS = np.array([5, 0, 5, -1, HEIGHT, HEIGHT + 9, -HEIGHT - 9, 1], np.int32)
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def weighted(t, w):
    return t * w[0]


# From the table and a dense weight, to what is looked up.
WORK = {
    "normalised and scaled": lambda t, w: unit(jnp.exp(t)) * 8,
    "squeezed": lambda t, w: t[:, :1].squeeze(1),
    "zeroed": lambda t, w: t.at[0].set(0),
    "joined": lambda t, w: jnp.concatenate([jnp.zeros((1, 4)), t]),
}
MORE_WORK = {
    "softplus and relu": lambda t, w: jax.nn.softplus(t) + jax.nn.relu(t),
    "projected": lambda t, w: jax.nn.standardize(t @ w) + w[0],
    "masked": lambda t, w: jnp.where(jnp.arange(HEIGHT)[:, None] == 0, 0, t),
    "a constant for each row": lambda t, w: jnp.where(
        (GAINS > 0)[:, None], t * GAINS[:, None], w[0]
    ),
    "replaced": lambda t, w: jnp.concatenate([w[:1], t[1:]]),
    "padded": lambda t, w: jnp.pad(t, ((2, 1), (1, 0)), constant_values=w[0, 0]),
    "split and stacked": lambda t, w: jnp.stack(jnp.split(t, 2, 1), 2).mT.reshape(HEIGHT, 4),
    "along the row": lambda t, w: jnp.sort(jnp.concatenate([t[:, ::-2], t], 1)).cumsum(1),
    "rows set": lambda t, w: t.at[:2].set(w[:2]).at[-1].set(w[3]).at[jnp.array(HEIGHT)].set(1),
    "window set": lambda t, w: lax.dynamic_update_slice(t, w[:2], (HEIGHT, 0)),
    "windows": lambda t, w: lax.dynamic_slice(
        lax.slice_in_dim(t * 2, 0, HEIGHT, 2), (jnp.array(50), 1), (40, 2)
    ),
}
READS = {
    "part of a row": lambda t, i: t[i, :2],
    "embedding": lambda t, i: jaxops.embedding(i, t, padding_idx=5),
}
MORE_READS = {
    "own fill": lambda t, i: jnp.take(t, i.reshape(2, -1), axis=0, fill_value=2.0),
    "narrow ids": lambda t, i: jnp.take(t, jnp.tile(i, 20).astype(jnp.int8), axis=0, mode="clip"),
    "a column for each id": lambda t, i: t[i, i % 5],
    "single ids": lambda t, i: t[i[4], 1:3] + t[2, :2],
    "mapped": lambda t, i: jax.vmap(lambda j: t[j, 1:], out_axes=-1)(i),
    "no ids": lambda t, i: jaxops.embedding(i[:0], t),
    "bags": lambda t, i: jaxops.embedding_bag(i % 7 - 1, t, [0, 0, 3, 7], mode="mean"),
}


def cases(usual, others):
    return [
        *(pytest.param(x, id=name) for name, x in usual.items()),
        *(exhaustive(x, id=name) for name, x in others.items()),
    ]


def loss_of(work, read=lambda t, i: t[i]):
    return lambda p, ids: score(read(work(p["table"], p["w"]), ids))


def tall_results(jaxpr):
    """The primitives that compute something about as tall as the table, at any depth."""
    for eqn in jaxpr.eqns:
        if inner := list(jax.extend.core.jaxprs_in_params(eqn.params)):
            yield from (name for x in inner for name in tall_results(x))
        elif any(abs(n - HEIGHT) < 4 for x in eqn.outvars for n in x.aval.shape):
            yield eqn.primitive.name


def check(loss, params=PARAMS, ids=IDS, tolerance=1e-4):
    """The gradient is right and costs the batch, and no row but those that are listed matters."""
    ours = jaxops.value_and_grad(loss, sparse=SPARSE)

    @jax.jit
    def results(params, ids):
        rows = jaxops.rows_read(loss)(params, ids)["table"]
        is_read = jnp.isin(jnp.arange(HEIGHT, dtype=rows.dtype), rows)[:, None]
        others_changed = params | {"table": jnp.where(is_read, params["table"], 7)}
        return ours(others_changed, ids), jax.value_and_grad(loss)(params, ids)

    found, expected = results(params, ids)
    assert is_sparse(found[1]["table"])
    trees_close(densified(found), expected, tolerance)
    tall = set(tall_results(jax.make_jaxpr(ours)(params, ids).jaxpr)) - {"stop_gradient"}
    if found[1]["table"].rows.size > HEIGHT:  # There can be only so many distinct rows.
        tall -= {"jaxops_find_runs", "jaxops_merge_selected_rows"}
    assert not tall


@pytest.mark.parametrize("work", cases(WORK, MORE_WORK))
def test_work_before_the_lookup(work):
    loss = loss_of(work)
    check(loss)
    table, _ = jaxops.explain_grad(loss)(PARAMS, IDS)
    assert not table.sparse
    assert table.reason.endswith("; sparse=True would make it sparse")


@pytest.mark.parametrize("read", cases(READS, MORE_READS))
def test_each_way_to_read_keeps_its_rule_for_bad_ids(read):
    check(loss_of(weighted, read))


def test_part_of_a_row():
    loss = loss_of(lambda t, w: t, READS["part of a row"])
    check(loss)
    assert not is_sparse(jax.eval_shape(jaxops.grad(loss), PARAMS, IDS)["table"])


@pytest.mark.exhaustive
def test_the_work_may_be_outside_or_inside_calls_and_control_flow():
    def wrap(fun):
        def step(total, ids):
            return total / 2 + lax.cond(ids[0] > 0, jax.checkpoint(fun), lambda _: 0.0, ids), None

        return jax.jit(lambda ids: lax.scan(step, 0.0, ids.reshape(4, 2), reverse=True)[0])

    def loss(p, ids):
        outside = jnp.tanh(p["table"]) * p["w"][0]
        return wrap(lambda i: score(outside[i]) + score((p["table"] * 2)[i]))(ids)

    check(loss, tolerance=1e-3)


@pytest.mark.parametrize(("name", "row"), [("zeroed", 7), ("joined", 6)])
def test_a_row_that_has_no_gradient_is_not_touched(name, row):
    def loss(table):
        return WORK[name](table, None)[jnp.array([0, 7, HEIGHT + 9])].sum()

    rows = jax.jit(jaxops.grad(loss, sparse=True))(PARAMS["table"]).rows
    assert rows.tolist() == [row, HEIGHT, HEIGHT]


@jax.custom_jvp
def relu(x):
    """It has the name of one of JAX's, and another derivative."""
    return jnp.maximum(x, 0)


relu.defjvps(lambda dot, _, x: dot[::-1])

NEAR_MISSES = {
    "reduce_sum": lambda t, w: t - t.mean(0),
    "reduce_max": lambda t, w: t / t.max(),
    "cumsum": lambda t, w: t.cumsum(0),
    "sort": lambda t, w: jnp.sort(t, axis=0),
    "rev": lambda t, w: lax.rev(t, (0,)),
    "reshape": lambda t, w: t.reshape(4, HEIGHT),
    "transpose": lambda t, w: t.T,
    "dot_general": lambda t, w: jnp.einsum("id,jd->ij", t, t),
    "pad": lambda t, w: lax.pad(t, 0.0, ((0, 0, 1), (0, 0, 0))),
    "scatter": lambda t, w: t.at[0, 1].set(0),
    "scatter-add": lambda t, w: t.at[0].add(1),
    "gather": lambda t, w: jnp.take_along_axis(t, jnp.zeros((HEIGHT, 1), int), 1),
    "custom_jvp_call": lambda t, w: relu(t),
    "integer_pow": lambda t, w: t * 8 + (t**2).sum(),
    "exp": lambda t, w: (u := jnp.exp(t)) + u.sum(),
}


@pytest.mark.parametrize("operation", NEAR_MISSES)
def test_work_that_mixes_rows_is_refused_at_its_line(operation):
    work = NEAR_MISSES[operation]
    line = re.escape(f"{__file__}:{work.__code__.co_firstlineno}")
    with pytest.raises(ValueError, match=rf"used by ({operation}|call_hi\w+) at {line}$"):
        jaxops.grad(loss_of(work), sparse=SPARSE)(PARAMS, IDS)
    assert "sparse=True" not in jaxops.explain_grad(loss_of(work))(PARAMS, IDS)[0].reason


def test_only_the_leaves_that_ask_for_it_change():
    def loss(tables):
        return score((tables[0] * tables[1] * tables[2])[IDS])

    tables = [PARAMS["table"] + i for i in range(3)]
    sparse = [True, "auto", False]
    grads = jax.jit(jaxops.grad(loss, sparse=sparse))(tables)
    assert list(map(is_sparse, grads)) == [True, False, False]
    trees_close(densified(grads), jax.jit(jax.grad(loss))(tables), 1e-4)
    advised = ["sparse=True" in x.reason for x in jaxops.explain_grad(loss, sparse=sparse)(tables)]
    assert advised == [False, True, False]


@pytest.mark.exhaustive
def test_a_row_that_is_not_looked_up_spreads_no_nan():
    params = PARAMS | {"table": jnp.asarray(PARAMS["table"]).at[0].set(0)}
    work = lambda t, w: jnp.concatenate([w[:1], unit(t[1:]) * w[1]])  # noqa: E731
    found = jax.jit(jaxops.grad(loss_of(work), sparse=SPARSE))(params, IDS)
    assert all(np.isfinite(x).all() for x in densified(found).values())


@pytest.mark.exhaustive
def test_aux_vmap_and_a_second_derivative():
    def loss(table, ids):
        work = jax.nn.softplus(table)
        return score(work[ids]), work.sum(0)

    def slope(grad, table, ids):
        gradient, aux = grad(table, ids)
        return (densified(gradient) ** 2).sum() + aux[0]

    ours, theirs = (
        jax.jit(jax.vmap(jax.grad(functools.partial(slope, grad)), (None, 0)))(
            jnp.asarray(PARAMS["table"]).at[5].set(0), IDS.reshape(2, -1)
        )
        for grad in (jaxops.grad(loss, has_aux=True, sparse=True), jax.grad(loss, has_aux=True))
    )
    close(ours, theirs, 1e-4)


@pytest.mark.exhaustive
def test_a_16_bit_table_that_is_widened_is_rounded_once():
    def loss(table):
        return (table.astype(jnp.float32) * 1.003)[jnp.zeros(999, int)].sum()

    table = jnp.ones((9, 2), jnp.bfloat16)
    found = jax.jit(jaxops.grad(loss, sparse=True))(table)
    np.testing.assert_array_equal(found.to_dense(), jax.grad(loss)(table))


@pytest.mark.exhaustive
def test_strict_settings_and_64_bits(x64):
    params = jax.tree.map(np.float64, PARAMS)
    loss = lambda p, i: jnp.sin(jnp.pad(unit(p["table"]), 1).at[1].set(0)[i, :2]).sum()  # noqa: E731
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        check(loss, params, np.int64(IDS), 1e-12)


@pytest.mark.exhaustive
def test_a_long_chain_of_layers_is_not_taken_for_work_on_a_table():
    def loss(params, x):
        x += params["table"][1:]
        for _ in range(100):
            x += jnp.roll(x, 1, axis=0) @ params["w"] / 99
        return x[jnp.array([1])].sum()

    grads = jax.eval_shape(jaxops.grad(loss, sparse=SPARSE), PARAMS, jnp.ones((HEIGHT - 1, 4)))
    assert grads["table"].rows.shape[0] < 2 * HEIGHT


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["explicit", "explicit index", "manual"])
def test_on_a_mesh(kind):
    def loss(params, ids):
        work = (unit(params["table"]) @ params["w"]) * (jnp.arange(100) > 0)[:, None]
        if kind == "explicit index" and jax.typeof(ids).sharding.spec != P(None):
            return jnp.sin(work.at[ids].get(out_sharding=P("x"))).sum()
        return jnp.sin(jaxops.embedding(ids, work)).sum()

    params, ids = PARAMS | {"table": PARAMS["table"][:100]}, IDS % 100
    expected = jax.jit(jax.grad(loss))(params, ids)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    grad, rows = jaxops.grad(loss, sparse=SPARSE), P("x")
    if kind == "manual":
        grad, rows = jax.shard_map(grad, in_specs=(P(), P("x")), out_specs=P()), P()
    with jax.set_mesh(mesh):
        params["table"] = jax.device_put(params["table"], NamedSharding(mesh, rows))
        found = jax.jit(grad)(params, jax.device_put(ids, NamedSharding(mesh, P("x"))))
    trees_close(densified(jax.device_get(found)), expected, 1e-4)


class Model(nn.Module):
    @nn.compact
    def __call__(self, ids):
        table = self.param("table", nn.initializers.normal(1.0), (4000, 4))
        x = jnp.concatenate([jnp.zeros((1, 4)), unit(table) * 8])[ids, :3]
        x = nn.Dropout(0.1, deterministic=False)(x + nn.LayerNorm()(x))
        return ((nn.Dense(1)(nn.gelu(x))[:, 0] - ids % 3) ** 2).mean()


@pytest.mark.exhaustive
def test_catching_up_gives_the_result_of_dense_adam_at_the_cost_of_the_batch():
    def loss(params, ids, key):
        return Model().apply({"params": params}, ids, rngs={"dropout": key})

    start = jax.jit(Model().init)(jax.random.key(0), IDS)["params"]
    sparse = {name: name == "table" for name in start}
    batches = [(RNG.integers(0, 40, 8, np.int32), jax.random.key(i)) for i in range(40)]

    def train(opt, sparse):
        step, params = jaxops.make_step(loss, opt, sparse=sparse), jax.tree.map(jnp.copy, start)
        state = opt.init(params)
        for batch in batches:
            params, state, _ = step(params, state, *batch)
        report = jaxops.explain_step(step)(params, state, *batches[0])
        return params, state, report.ok

    *carry, is_ok = train(jaxops.optim.adam(0.01, catch_up=True), sparse)
    ours, _ = jax.jit(jaxops.optim.catch_up)(*carry)
    theirs, _, is_dense_ok = train(optax.adam(0.01), False)
    assert (is_ok, is_dense_ok) == (True, False)
    trees_close(ours, theirs, 1e-3 * np.abs(theirs["table"] - start["table"]).max())
