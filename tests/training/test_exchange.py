"""A table's rows and the batch split over the same devices: each id goes to its owner alone."""

import functools
import os
import re
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks.exchange import rounds
from harness import close, normal, same_bits, trees_close
from jaxops import optim
from jaxops.primitives import exchange
from passes import slow
from steps import OPTIMIZERS

HEIGHT, WIDTH, COUNT = 960, 4, 480
RNG = np.random.default_rng(0)
TABLE = normal(RNG, HEIGHT, WIDTH)
# Evenly spread, with padding; all in one shard, which takes several rounds; Zipf; all equal.
BATCHES = np.int32(
    [
        RNG.integers(-9, HEIGHT, COUNT),
        np.arange(COUNT) * 7 % (HEIGHT // 4),
        RNG.zipf(1.2, COUNT) % HEIGHT,
        np.full(COUNT, HEIGHT - 1),
    ]
)
# Uneven bags, some empty, most of which lie across two devices or on another than their own.
STARTS = np.sort(np.r_[0, RNG.integers(0, COUNT // 2, 23)]).astype(np.int32)


def on_mesh(*shape):
    devices = jax.devices("cpu")[: np.prod(shape)]
    return jax.set_mesh(jax.make_mesh(shape, ("x", "y")[: len(shape)], devices=devices))


def one_feature(table, ids):
    return jnp.sin(jaxops.embedding(ids, table, padding_idx=7).astype("float32")).sum()


def several_features(table, ids):
    bag, groups = jaxops.embedding_bag, ids.reshape(-1, 5)
    weights = jnp.cos(ids.astype("float32"))
    found = [
        jaxops.embedding(ids, table),
        bag(groups, table, mode="max"),
        bag(groups, table, mode="mean", per_sample_weights=weights.reshape(-1, 5)),
        bag(
            ids, table, STARTS, mode="sqrtn", per_sample_weights=weights, include_last_offset=False
        ),
    ]
    return sum(jnp.sin(x).sum() for x in found)


EVERY = OPTIMIZERS | {
    "clipped": optax.chain(optim.clip_by_global_norm(3.0), optim.sgd(0.1, 0.9)),
    "accumulate": optim.accumulate(optim.adagrad(0.1), 2),
    "catch up": optim.adamw(0.01, eps=1e-3, weight_decay=0.1, catch_up=True),
    "guarded": optax.apply_if_finite(optim.rmsprop(0.01, eps=1e-3), 3),
    "param_ema": optax.chain(optim.ftrl(0.1), optim.param_ema(0.9)),
}


def train(name, loss, table_spec=None, ids_spec=None, dtype="float32"):
    """The table, the arrays of the state that have its rows, and the compiled step's text."""
    opt, table = EVERY[name], jax.device_put(jnp.array(TABLE, dtype), table_spec)
    state, step = opt.init(table), jaxops.make_step(loss, opt)
    for ids in BATCHES:
        table, state, _ = step(table, state, jax.device_put(ids, ids_spec))
    lowered = step.lower(table, state, jax.device_put(ids, ids_spec))
    text = "" if table_spec is None else lowered.compile().as_text()
    arrays = [x for x in jax.tree.leaves((table, state)) if x.shape[:1] == (HEIGHT,)]
    return arrays, text


@functools.cache
def on_one_device(name, loss):
    return train(name, loss)[0]


def gathers_floats(text):
    """Whether a collective other than an all-to-all has a result as long as the global batch."""
    kinds = "all-gather|all-reduce|reduce-scatter"
    return bool(re.search(rf"= [^=]*f32\[\d{{3,}},[^=]* ({kinds})\(", text))


@pytest.mark.parametrize("name", [x if x == "catch up" else slow(x) for x in EVERY])
def test_every_optimizer_sends_rows_only_to_their_owners(name):
    with on_mesh(4):
        found, text = train(name, one_feature, P("x"), P("x"))
    assert all(x.sharding.spec[0] == "x" for x in found)
    trees_close(found, on_one_device(name, one_feature), 1e-3)
    assert "all-to-all" in text
    assert not gathers_floats(text)


@pytest.mark.parametrize(
    ("shape", "table_spec", "ids_spec"),
    [
        ((3,), P("x"), P("x")),
        slow((2,), P("x"), P("x")),
        slow((2, 2), P("x", "y"), P("x")),
        slow((2, 2), P(("x", "y")), P(("x", "y"))),
        slow((4,), P(), P("x")),
    ],
)
def test_features_that_share_a_table(shape, table_spec, ids_spec):
    with on_mesh(*shape):
        found, text = train("adagrad", several_features, table_spec, ids_spec)
    trees_close(found, on_one_device("adagrad", several_features), 1e-3)
    assert gathers_floats(text) == (table_spec == P())


@pytest.mark.slow
def test_eight_devices():
    script = f"""import runpy
t = runpy.run_path({__file__!r})
with t["on_mesh"](8):
    found, _ = t["train"]("clipped", t["several_features"], t["P"]("x"), t["P"]("x"))
t["trees_close"](found, t["on_one_device"]("clipped", t["several_features"]), 1e-3)"""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=env, check=True, timeout=300)


@pytest.mark.slow
def test_a_bfloat16_table_gives_the_same_bits_twice():
    with on_mesh(4):
        runs = [train("adagrad", one_feature, P("x"), P("x"), "bfloat16")[0] for _ in "ab"]
    jax.tree.map(same_bits, *runs)
    np.testing.assert_allclose(
        np.float32(runs[0][0]), on_one_device("adagrad", one_feature)[0], atol=0.05
    )


def test_a_gradient_is_merged_and_stays_on_its_devices():
    expected = jax.grad(one_feature)(TABLE, BATCHES[2])
    with on_mesh(4):
        table, ids = jax.device_put((TABLE, BATCHES[2]), P("x"))
        g = jax.jit(jaxops.grad(one_feature))(table, ids)
        doubled = jax.jit(lambda g: (g + g).to_dense())(g)
    assert g.value.sharding.spec[0] == "x"
    rows = np.asarray(g.rows)
    assert sorted(rows[rows < HEIGHT]) == sorted(set(BATCHES[2]) - {7})
    close(doubled, 2 * expected, 1e-4)


def test_a_step_sends_rows_once_each_way():
    with on_mesh(4):
        _, text = train("adam", one_feature, P("x"), P("x"))
    assert len(re.findall(r"= \(f32.* all-to-all\(", text)) == 2


def test_skew_costs_rounds_and_no_id_is_dropped():
    def count(ids):
        own = jnp.unique(ids, size=ids.size, fill_value=HEIGHT)
        serve = lambda turn, sums: sums + jnp.array([1, (turn.asked >= 0).sum()])  # noqa: E731
        return exchange.in_rounds(own, "x", HEIGHT // 4, serve, jnp.zeros(2, int))[None]

    ids = BATCHES[1].reshape(4, -1)
    with on_mesh(4):
        mapped = jax.shard_map(count, in_specs=P("x"), out_specs=P("x"), check_vma=False)
        taken, served = np.asarray(jax.jit(mapped)(jax.device_put(ids.ravel(), P("x")))).T
    assert taken.tolist() == [rounds(ids, HEIGHT // 4)] * 4
    assert taken[0] > 1
    assert served.tolist() == [sum(len(set(own)) for own in ids), 0, 0, 0]


@pytest.mark.parametrize("mode", ["sum", slow("max")])
def test_sharded_starts_give_each_device_its_own_bags(mode):
    ids = np.where(np.arange(COUNT) == 400, HEIGHT, BATCHES[0])  # The last bag is NaN.
    bag = jax.jit(functools.partial(jaxops.embedding_bag, mode=mode, include_last_offset=False))
    with on_mesh(4):
        found = bag(*jax.device_put((ids, TABLE, STARTS), P("x")))
    assert found.sharding.spec[0] == "x"
    close(found, bag(ids, TABLE, STARTS), 1e-4)


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, ids):
        x = linen.LayerNorm()(linen.Embed(HEIGHT, WIDTH)(ids))
        return linen.gelu(linen.Dropout(0.1, deterministic=False)(linen.Dense(3)(x)))


def linen_model():
    keys = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
    params = LinenModel().init(keys, BATCHES[0])
    return params, lambda params, ids: LinenModel().apply(params, ids, rngs=keys)


def equinox_model():
    layers = [eqx.nn.Embedding(weight=jnp.array(TABLE)), eqx.nn.LayerNorm(WIDTH)]
    model = eqx.nn.Sequential([*layers, eqx.nn.Lambda(jax.nn.gelu)])
    return model, lambda model, ids: jax.vmap(model)(ids)


def placed(tree):
    def place(x):
        return jax.device_put(x, P("x") if x.shape[:1] == (HEIGHT,) else P())

    return jax.tree.map(lambda x: place(x) if eqx.is_array(x) else x, tree)


@pytest.mark.parametrize("make", [linen_model, slow(equinox_model)])
def test_an_unchanged_model_trains_and_evaluates(make):
    def run(model, ids, wrap):
        opt = optim.sgd(0.01, 0.9, catch_up=True)
        step = jaxops.make_step(wrap(lambda model, ids: (call(model, ids) ** 2).sum()), opt)
        state = opt.init(eqx.filter(model, eqx.is_array))
        for _ in range(2):
            model, state, _ = step(model, state, ids)
        assert jaxops.explain_step(step)(model, state, ids).ok
        evaluate = eqx.filter_jit(wrap(call))
        text = evaluate.lower(model, ids).compile().compiled.as_text()
        assert ("all-to-all" in text) == (wrap is jaxops.sharded_lookups)
        assert not gathers_floats(text)
        return evaluate(model, ids)

    (model, call), ids = make(), BATCHES[1]
    expected, (model, _) = run(model, ids, lambda fun: fun), make()
    with on_mesh(4):
        found = run(placed(model), jax.device_put(ids, P("x")), jaxops.sharded_lookups)
    assert found.sharding.spec[0] == "x"
    close(found, expected, 1e-3)


def test_an_unchanged_nnx_model_keeps_its_statistics(nnx):
    def make():
        rngs = nnx.Rngs(0)
        layers = nnx.Embed(HEIGHT, WIDTH, rngs=rngs), nnx.BatchNorm(WIDTH, rngs=rngs)
        return nnx.Sequential(*layers, nnx.Dropout(0.1, rngs=rngs), nnx.gelu)

    def run(model, ids, wrap):
        optimizer = nnx.Optimizer(model, optim.sgd(0.01, 0.9, catch_up=True), wrt=nnx.Param)
        step = jaxops.nnx.make_step(wrap(lambda model, ids: (model(ids) ** 2).sum()))
        for _ in range(2):
            step(model, optimizer, ids)
        model.eval()
        return nnx.jit(wrap(lambda model, ids: model(ids)))(model, ids), model.layers[1].mean[...]

    expected, model = run(make(), BATCHES[1], lambda fun: fun), make()
    with on_mesh(4):
        nnx.update(model, placed(nnx.state(model)))
        found = run(model, jax.device_put(BATCHES[1], P("x")), jaxops.sharded_lookups)
    assert expected[1].any()
    trees_close(found, expected, 1e-3)


@pytest.mark.parametrize(
    ("kind", "ids_axis", "reason"),
    [("Explicit", "x", None), ("Explicit", "y", "these ids are not"), ("Auto", "x", "automatic")],
)
def test_explain_step_tells_when_every_device_gets_the_whole_batch(kind, ids_axis, reason):
    kinds, opt = (jax.sharding.AxisType[kind],) * 2, optim.sgd(0.1)
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), kinds, devices=jax.devices("cpu"))):
        table = jax.device_put(np.zeros((10**5, WIDTH), "float32"), P("x"))
        ids = jax.device_put(BATCHES[0], P(ids_axis))
        (entry,) = jaxops.explain_step(jaxops.make_step(one_feature, opt))(
            table, opt.init(table), ids
        )
    assert [x.kind for x in entry.findings] == ([] if reason is None else ["global batch"])
    assert reason is None or reason in entry.findings[0].reason


@pytest.mark.slow
@pytest.mark.parametrize("is_split", [True, False])
def test_a_scan_carries_the_slots_of_accumulate(is_split):
    def run(table, batches):
        example = (table, batches[0]) if is_split else (TABLE, BATCHES[0])
        like = jax.eval_shape(jaxops.grad(one_feature), *example)
        opt = optim.accumulate(optim.adagrad(0.1), 2, like=like)
        step = jaxops.make_step(one_feature, opt)
        return jax.lax.scan(
            lambda c, ids: (step(*c, ids)[:2], 0), (table, opt.init(table)), batches
        )

    with on_mesh(4):
        (found, _), _ = run(*jax.device_put((TABLE, BATCHES), (P("x"), P(None, "x"))))
    close(found, on_one_device("accumulate", one_feature)[0], 1e-3)


@pytest.mark.slow
def test_a_step_on_ids_of_two_split_axes_has_a_derivative_in_its_rate():
    def after_a_step(rate, table, ids):
        opt = optim.adagrad(rate)
        updates, _ = opt.update(jaxops.grad(one_feature)(table, ids), opt.init(table), table)
        return one_feature(optax.apply_updates(table, updates), ids)

    slope, ids = jax.jit(jax.grad(after_a_step)), BATCHES[2].reshape(-1, 4)
    with on_mesh(2, 2):
        found = slope(0.1, *jax.device_put((TABLE, ids), P("x", "y")))
    np.testing.assert_allclose(found, slope(0.1, TABLE, ids), rtol=1e-3)


def test_an_unchanged_lookup_out_of_range_reads_the_nearest_row_and_trains_none():
    def loss(table, ids):
        return (table[ids] ** 2).sum()

    table, ids = jnp.arange(1.0, 9.0), jnp.array([1, 8, 100, -20])
    expected = jax.value_and_grad(loss)(table, ids)
    with on_mesh(4):
        placed_table, placed_ids = jax.device_put((table, ids), P("x"))
        value, g = jax.jit(jaxops.value_and_grad(jaxops.sharded_lookups(loss)))(
            placed_table, placed_ids
        )
        with pytest.raises(ValueError, match="such as the ids, as an argument"):
            jaxops.sharded_lookups(lambda table: loss(table, placed_ids))(placed_table)
    trees_close((value, jax.device_get(g).to_dense()), expected)
    assert [row for row in g.rows.tolist() if row < 8] == [1]
