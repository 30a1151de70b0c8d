"""No id trains on another id's vector, whatever the loader does and whenever a run is saved."""

import copy
import pickle
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.sharding import AxisType

import jaxops
from harness import close, same_bits, trees_close
from jaxops import SelectedRows, Vocabulary, optim
from jaxops.optim import _claimed_rows
from passes import first_by_default
from step_cost import TALL, passes_over_the_table

CAPACITY, WIDTH, BATCH = 23, 4, 8
FIRST = np.float32([0.5, -0.25, 1, 0])
CONSTANT, NORMAL = jax.nn.initializers.constant(FIRST), jax.nn.initializers.normal(0.1)


def history(seed, steps=40, **options):
    """The ids, rows and claims that reach the step. The loader runs ahead, and is restored."""
    rng, vocabulary = np.random.default_rng(seed), Vocabulary(CAPACITY, **options)
    waiting, saved = [], [vocabulary.to_arrays()]
    for _ in range(steps):
        for _ in range(rng.integers(not waiting, 4)):
            ids = rng.zipf(1.2, BATCH) % 90
            waiting.append((ids, *vocabulary.claim(ids)))
            saved.append(vocabulary.to_arrays())
        yield waiting.pop(rng.integers(len(waiting)))
        if rng.random() < 0.3:
            waiting = waiting[1:]
        if rng.random() < 0.1:
            vocabulary = Vocabulary.from_arrays(saved[rng.integers(len(saved))])


def changing_hands(batches):
    """Each batch, and the rows that a dict says were last trained for another id."""
    owners = {}
    for ids, rows, claims in batches:
        is_new = [owners.get(row) != x for row, x in zip(rows.tolist(), ids.tolist())]
        owners.update(zip(rows.tolist(), ids.tolist()))
        yield rows, claims, np.where(is_new, rows, -1)


def first_vectors(fresh, height):
    return SelectedRows(fresh, height, np.tile(FIRST, (BATCH, 1)))


def loss_fn(params, rows):
    x = jax.nn.standardize(jax.nn.gelu(jaxops.embedding(rows, params["table"]).astype("float32")))
    x *= jax.random.bernoulli(jax.random.key(0), 0.9, (WIDTH,)) / 0.9
    return jnp.mean(jnp.sin(x @ params["w"]))


def start(height=CAPACITY + 1, dtype="float32"):
    return {"table": jnp.full((height, WIDTH), 9, dtype), "w": jnp.linspace(-1, 1, WIDTH)}


def step_of(opt, loss=loss_fn, at=lambda x: {"table": x}):
    train = jaxops.make_step(loss, opt)
    return jax.jit(lambda run, rows, new: train(*optim.reset_rows(opt, *run, at(new)), rows)[:2])


def owned(opt, initializer=CONSTANT):
    return optim.with_owners(opt, {"table": initializer})


@pytest.mark.parametrize(
    "options", [{}, {"min_count": 2}, {"evict_by": "frequency", "shards": 4}], ids=str
)
def test_a_row_holds_only_the_steps_of_the_id_that_reads_it(options, monkeypatch):
    monkeypatch.setattr(_claimed_rows, "_LEAST_ELEMENTS_IN_A_CHUNK", 2 * WIDTH)
    opt = optim.with_owners(optim.sgd(1.0), jax.nn.initializers.zeros)
    reset = jax.jit(partial(optim.reset_rows, opt))
    train = jaxops.make_step(lambda table, rows, marks: -jnp.sum(table[rows] * marks), opt)
    for seed in range(5):
        table = jnp.full((CAPACITY + 1, WIDTH), 7.0)
        state, kept = opt.init(table), 0
        for ids, rows, claims in history(seed, **options):
            table, state = reset(table, state, claims)
            marks, found = (
                np.float32(ids[:, None] ** np.arange(WIDTH) % 1009),
                np.asarray(table)[rows],
            )
            same_bits(found[rows >= 0], (found[:, :1] * marks)[rows >= 0])
            kept += np.count_nonzero(found[rows >= 0, 0])
            table, state, _ = train(table, state, rows, marks)
        assert kept > 20


ADAMW = optim.adamw(0.05, weight_decay=0.1, catch_up=True)
ACCUMULATED = partial(optim.accumulate, every=3)
# Each optimizer, what wraps it outside `with_owners`, and the table's dtype.
SETUPS = {
    "accumulated and caught up": (ACCUMULATED(ADAMW), None, "float32"),
    "accumulated outside": (ADAMW, ACCUMULATED, "float32"),
    "guarded": (
        optim.adam(0.1),
        partial(optax.apply_if_finite, max_consecutive_errors=3),
        "float32",
    ),
    "bfloat16": (ADAMW, None, "bfloat16"),
    "float16": (optim.rowwise_adagrad(0.1), None, "float16"),
    "averaged": (optax.chain(optim.adam(0.1), optim.param_ema(0.9)), None, "float32"),
    "dense": (optax.chain(optim.densify(), optax.adam(0.1)), None, "float32"),
}


@pytest.mark.parametrize("name", first_by_default(SETUPS))
def test_claims_reset_the_rows_that_a_dict_says(name):
    inner, wrap, dtype = SETUPS[name]
    opts = [wrap(x) if wrap else x for x in (owned(inner), inner)]
    (ours, by_hand), params = map(step_of, opts), start(dtype=dtype)
    found, expected = ((params, opt.init(params)) for opt in opts)
    for rows, claims, fresh in changing_hands(history(0)):
        found = ours(found, rows, claims)
        expected = by_hand(expected, rows, first_vectors(fresh, CAPACITY + 1))
    trees_close(found[0], expected[0], 1e-6)


@pytest.mark.parametrize("layout", first_by_default(["explicit", "split claims", "automatic"]))
def test_a_sharded_table_trains_as_a_whole_one_does(layout):
    kind = AxisType.Auto if layout == "automatic" else AxisType.Explicit
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))
    opt, batches = owned(optim.adam(0.1), NORMAL), list(history(1, steps=10, shards=4))
    step, expected = step_of(opt), (start(), opt.init(start()))
    for _, rows, claims in batches:
        expected = step(expected, rows, claims)
    params = jax.device_get(start())
    with jax.set_mesh(mesh):
        params = jax.device_put(params, {"table": jax.P("x"), "w": jax.P()})
        found = params, opt.init(params)
        for _, rows, claims in batches:
            claims = jax.device_put(claims, jax.P("x")) if layout == "split claims" else claims
            found = jax.block_until_ready(step(found, jax.device_put(rows, jax.P("x")), claims))
    trees_close(found, expected, 1e-4)
    assert (
        found[0]["table"].sharding.spec[0] == found[1].tags["params.table"].sharding.spec[0] == "x"
    )


def test_linen_gives_unknown_ids_a_row_of_their_own():
    init = nn.with_partitioning(nn.initializers.ones, (None, None))
    embed = nn.Embed(CAPACITY + 1, WIDTH, embedding_init=init)
    model = nn.Sequential(
        [embed, nn.LayerNorm(), nn.gelu, nn.Dropout(0.1, deterministic=False), nn.Dense(1)]
    )
    params, inner = model.init(jax.random.key(0), np.zeros(BATCH, int)), optim.adagrad(0.1)

    def at(x):
        return {"params": {"layers_0": {"embedding": x}}}

    def loss(params, rows):
        return model.apply(params, rows, rngs=jax.random.key(1)).sum()

    opts = optim.with_owners(inner, at(CONSTANT)), inner
    ours, by_hand = (step_of(opt, loss, at) for opt in opts)
    found, expected = ((params, opt.init(params)) for opt in opts)
    for rows, claims, fresh in changing_hands(history(2, min_count=2)):
        assert rows.max() < CAPACITY
        found = ours(found, rows, claims)
        expected = by_hand(expected, rows, first_vectors(fresh, CAPACITY + 1))
    trees_close(found[0], expected[0], 1e-6)
    assert (found[0]["params"]["layers_0"]["embedding"].value[-1] != 1).any()


def test_nnx(nnx):
    def make(opt):
        rngs = nnx.Rngs(0)
        layers = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.gelu, nnx.Dropout(0.1, rngs=rngs)
        model = nnx.Sequential(nnx.Embed(CAPACITY + 1, WIDTH, rngs=rngs), *layers)
        return model, nnx.Optimizer(model, opt, wrt=nnx.Param)

    def at(x):
        return {"layers": {0: {"embedding": x}}}

    found, expected = make(optim.with_owners(ADAMW, at(CONSTANT))), make(ADAMW)
    step = jaxops.nnx.make_step(lambda model, rows: jnp.sin(model(rows)).sum())
    for rows, claims, fresh in changing_hands(history(3, steps=15)):
        jaxops.nnx.reset_rows(*found, at(claims))
        jaxops.nnx.reset_rows(*expected, at(first_vectors(fresh, CAPACITY + 1)))
        close(step(*found, rows), step(*expected, rows))
    (vocabulary := Vocabulary(CAPACITY)).claim([1000])
    jaxops.nnx.grow(*found, at(jnp.ones((2, WIDTH))))
    assert not len(
        optim.trained_vocabularies(found[1].opt_state, at(vocabulary))["layers"][0]["embedding"]
    )


def test_equinox():
    model = eqx.nn.Sequential(
        [eqx.nn.Embedding(3, WIDTH, key=jax.random.key(0)), eqx.nn.Lambda(jax.nn.gelu)]
    )
    opt = optim.with_owners(optim.adam(0.1), {"layers": [{"weight": CONSTANT}]})
    state, (_, claims) = opt.init(eqx.filter(model, eqx.is_array)), Vocabulary(2).claim("a")
    new, _ = eqx.filter_jit(optim.reset_rows)(opt, model, state, {"layers": [{"weight": claims}]})
    same_bits(new.layers[0].weight, model.layers[0].weight.at[0].set(FIRST))


def through_orbax(run, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "run", run)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "run", target)


ROUTES = {
    "orbax": through_orbax,
    "pickle": lambda run, *_: pickle.loads(pickle.dumps(run)),
    "flax": lambda run, target, _: serialization.from_bytes(target, serialization.to_bytes(run)),
    "delta": lambda run, target, _: jaxops.apply_delta(
        target, jaxops.changed_rows(run, jaxops.fingerprint(target))
    ),
}
OPT = owned(optim.adam(0.1), NORMAL)
STEP = step_of(OPT)


def train(run, vocabulary, batches):
    for ids in batches:
        run = STEP(run, *vocabulary.claim(ids))
    return run


@pytest.mark.parametrize("route", ROUTES)
def test_a_vocabulary_that_is_saved_with_its_table_resumes_bit_for_bit(route, tmp_path):
    batches = np.random.default_rng(0).zipf(1.2, (30, BATCH)).astype(str)
    vocabulary, first = Vocabulary(CAPACITY, evict_by="frequency"), (start(), OPT.init(start()))
    half = train(first, vocabulary, batches[:15])
    resumed = train(ROUTES[route](half, first, tmp_path), copy.copy(vocabulary), batches[15:])
    jax.tree.map(same_bits, resumed, train(half, vocabulary, batches[15:]))


def test_a_run_that_began_with_assign_keeps_its_rows_until_they_change_hands():
    vocabulary, inner, params = Vocabulary(3), optim.adam(0.1), start(3)
    rows, _ = vocabulary.assign(["a", "b", "c"])
    params, state, _ = jaxops.make_step(lambda p: jnp.sum(p["table"][rows] ** 2), inner)(
        params, inner.init(params)
    )
    opt, vocabulary = owned(inner), copy.copy(vocabulary)
    with pytest.raises(TypeError, match="upgrade_state"):
        opt.update(params, state)
    params, state = optim.grow(inner, params, state, {"table": jnp.zeros((1, WIDTH))})
    state = optim.upgrade_state(params, state, opt)

    after = optim.reset_rows(opt, params, state, {"table": vocabulary.claim(["a", "c"])[1]})
    jax.tree.map(same_bits, after, (params, state))
    vocabulary.claim(["d"])  # This batch is dropped.
    after = optim.reset_rows(opt, *after, {"table": vocabulary.claim(["d", "a"])[1]})
    same_bits(after[0]["table"], params["table"].at[1].set(FIRST))


def test_a_published_vocabulary_knows_only_trained_ids_and_serves_to_fine_tune():
    vocabulary = Vocabulary.from_ids(range(100, 100 + CAPACITY))
    run = train((start(), OPT.init(start())), vocabulary, [np.arange(BATCH)])
    vocabulary.claim([50, 51])
    published = optim.trained_vocabularies(run[1], {"table": vocabulary})["table"]
    known = published.ids_of(np.flatnonzero(published.in_use))
    assert known.tolist() == [*range(BATCH), *range(110, 100 + CAPACITY)]
    same_bits(published.lookup(known), vocabulary.lookup(known))
    for state in (run[1], OPT.init(run[0])):
        kept, _ = optim.reset_rows(OPT, run[0], state, {"table": published.claim(known)[1]})
        same_bits(kept["table"], run[0]["table"])


def test_growing_keeps_the_owners_and_a_row_that_is_overwritten_has_none():
    vocabulary, opt = Vocabulary(2, shards=2), owned(optim.sgd(0.1))
    rows, claims = vocabulary.claim(["a", "b"])
    _, state = optim.reset_rows(opt, start(4), opt.init(start(4)), {"table": claims})
    vocabulary.grow_to(5)
    run = optim.grow(opt, start(4), state, {"table": jnp.full((2, WIDTH), 9.0)})
    run = optim.reset_rows(
        opt, *run, {"table": SelectedRows(rows[:1], 6, np.ones((1, WIDTH), "f"))}
    )
    rows, claims = vocabulary.claim(["a", "b", "c"])
    params, _ = optim.reset_rows(opt, *run, {"table": claims})
    close(params["table"][rows], [FIRST, [9] * WIDTH, FIRST])


INITIALIZERS = {
    "normal": (NORMAL, 0, 0.1),
    "Flax's": (nn.linear.default_embed_init, 0, 1 / 8),
    "uniform": (jax.nn.initializers.uniform(1), 0.5, 12**-0.5),
    "split": (lambda key, *x: sum(NORMAL(each, *x) for each in jax.random.split(key, 4)), 0, 0.2),
    "folded": (
        lambda key, *x: sum(NORMAL(jax.random.fold_in(key, i), *x) for i in range(4)),
        0,
        0.2,
    ),
}


def first_rows(initializer, ids, **options):
    vocabulary, opt = (
        Vocabulary(len(ids)),
        optim.with_owners(optim.sgd(0.1), initializer, **options),
    )
    (rows, claims), table = vocabulary.claim(ids), jnp.zeros((vocabulary.height, 64))
    return np.asarray(jax.jit(partial(optim.reset_rows, opt))(table, opt.init(table), claims)[0])[
        rows
    ]


@pytest.mark.parametrize("name", first_by_default(INITIALIZERS))
def test_new_rows_have_the_initializers_distribution(name):
    initializer, mean, deviation = INITIALIZERS[name]
    x = (first_rows(initializer, np.arange(2000)) - mean) / deviation
    assert abs(x.mean()) < 0.01 and abs(x.std() - 1) < 0.01
    assert abs(np.corrcoef(x.T) - np.eye(64)).max() < 0.1
    assert abs(np.mean(x[1:] * x[:-1])) < 0.01


def test_a_first_vector_depends_on_the_id_and_the_seed_alone():
    x = first_rows(NORMAL, ["a", "b"])
    same_bits(first_rows(NORMAL, ["b", "a"]), x[::-1])
    assert (first_rows(NORMAL, ["a", "b"], seed=1) != x).all()


def test_tags_never_change():
    tags = [Vocabulary(3).claim(ids)[1].tags.tolist() for ids in ([7, -1, 2**64 - 1], ["é"])]
    assert tags == [
        [[53757476, 1667300056], [3189491064, 3408796249], [1191489476, 2310680899]],
        [[3340319146, 3462228255]],
    ]


@pytest.mark.parametrize("catch_up", first_by_default([False, True]))
def test_a_step_with_claims_costs_its_batch(catch_up, backend):
    opt, params = (
        owned(optim.adam(0.1, catch_up=catch_up), NORMAL),
        jax.eval_shape(lambda: start(TALL)),
    )
    args = (params, jax.eval_shape(opt.init, params)), *Vocabulary(99).claim(np.arange(64))
    step = jax.jit(step_of(opt), donate_argnums=0)
    assert catch_up or not passes_over_the_table(step.lower(*args).compile())
    assert jaxops.explain_step(step)(*args).ok


def test_claims_pass_through_scan_pickle_and_export():
    vocabulary, run = Vocabulary(CAPACITY), (start(), OPT.init(start()))
    batches = np.arange(5 * BATCH).reshape(5, BATCH)
    claimed = pickle.loads(pickle.dumps(list(map(vocabulary.claim, batches))))
    stacked = jax.tree.map(lambda *x: np.stack(x), *claimed)
    found, _ = jax.lax.scan(lambda run, x: (STEP(run, *x), None), run, stacked)
    trees_close(found, train(run, Vocabulary(CAPACITY), batches))
    stored = jax.export.export(jax.jit(lambda x: x))(stacked[1]).serialize()
    assert jax.export.deserialize(stored).call(stacked[1]).height == CAPACITY + 1
    with pytest.raises(ValueError, match="claims of one batch"):
        optim.reset_rows(OPT, *run, {"table": stacked[1]})


def resetting(opt, name="table", height=CAPACITY + 1):
    params, claims = start(height), Vocabulary(CAPACITY).claim([1])[1]
    return lambda: optim.reset_rows(opt, params, opt.init(params), {name: claims})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: resetting(OPT, height=CAPACITY)(), ValueError, "has 23 rows.*needs 24"),
        (lambda: resetting(optim.adam(0.1))(), ValueError, "wrapped in jaxops.optim.with_owners"),
        (lambda: resetting(OPT, "w")(), ValueError, "for params.w.*only params.table"),
        (lambda: resetting(owned(OPT))(), ValueError, "name params.table once"),
        (lambda: resetting(owned(optim.sgd(1), lambda *_: 0))(), ValueError, "shape that it is"),
        (
            lambda: owned(optim.sgd(1), 0.1),
            TypeError,
            r"initializers\['table'\] must be a function",
        ),
        (lambda: optim.with_owners(optim.sgd, NORMAL), TypeError, "opt must be"),
        (lambda: optim.with_owners(optim.sgd(1), {}), ValueError, "must name a table"),
        (lambda: OPT.init({"items": jnp.ones(3)}), ValueError, "such as items"),
        (
            lambda: optim.trained_vocabularies(OPT.init(start()), {"table": 3}),
            TypeError,
            "Vocabulary",
        ),
        (
            lambda: optim.trained_vocabularies(OPT.init(start()), {"table": Vocabulary(99)}),
            ValueError,
            "needs 100",
        ),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
