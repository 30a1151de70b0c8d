"""`reset_rows` and `grow`, against dense optax with the same edit made to its state by hand."""

import contextlib
import pickle
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxops
from dense_runs import HEIGHT, WIDTH, batches, dense_run, loss, plain_step, run, sparse_run, start
from harness import close, normal, same_bits, trees_close
from jaxops import SelectedRows, optim
from passes import first_by_default, slow
from step_cost import TALL, passes_over_the_table

# The commonest ids, a rare one, and two empty slots.
SLOTS = np.array([2, -1, 1, 150, HEIGHT])
ROWS, LIVE = SLOTS[[0, 2, 3]], [0, 2, 3]
VALUES = normal(np.random.default_rng(5), len(SLOTS), WIDTH)
NEW = {"table": SelectedRows(SLOTS, HEIGHT, VALUES), "bias": None}
EXTRA = {"table": VALUES[:4], "bias": VALUES[0]}
LABELS = {"table": "rows", "bias": "frozen", "shift": "rest", "offset": "rest"}
SCHEDULE = optax.linear_schedule(0.05, 0.01, 30)
CAUGHT_UP = optim.adamw(SCHEDULE, weight_decay=0.5, catch_up=True)
DENSE = optax.adamw(SCHEDULE, weight_decay=0.5)
LIKE = jax.eval_shape(jaxops.grad(loss), start(), *(x[0] for x in batches(1)))


def partition(rows):
    parts = {"rows": rows, "frozen": optax.set_to_zero(), "rest": optax.adam(0.01)}
    return optax.partition(parts, LABELS)


def injected(make, **options):
    return optax.inject_hyperparams(partial(make, **options), ("b1", "b2", "eps", "eps_root"))(0.02)


def both(name, *args, **options):
    ours, dense = getattr(optim, name), getattr(optax, name)
    return ours(*args, **options, catch_up=True), dense(*args, **options)


ADAFACTOR = optax.adafactor(0.01, min_dim_size_to_factor=2)
MASK = {"table": False, "bias": True, "shift": True, "offset": False}
# Ours, and the optimizer of optax's that has the same result.
PAIRS = {
    "accumulated": (optim.accumulate(CAUGHT_UP, 4, like=LIKE), optax.MultiSteps(DENSE, 4)),
    "masked decay": both("adamw", 0.05, weight_decay=0.5, mask=MASK),
    "momentum": both("sgd", 0.1, 0.9),
    "rmsprop": both("rmsprop", 0.01, initial_scale=0.5, momentum=0.5),
    "adagrad": (optim.adagrad(0.1), optax.adagrad(0.1)),
    "sgd": (optim.sgd(0.1), optax.sgd(0.1)),
    "partition": (partition(CAUGHT_UP), partition(DENSE)),
    "injected": (injected(optim.adam, catch_up=True), injected(optax.adam)),
    "guarded": tuple(optax.apply_if_finite(x, 5) for x in (CAUGHT_UP, DENSE)),
    "dense sums": (
        optax.chain(optim.densify(), optim.accumulate(DENSE, 4, like=start())),
        optax.MultiSteps(DENSE, 4),
    ),
    "factored": (optax.chain(optim.densify(), ADAFACTOR), ADAFACTOR),
}
LAZY = {
    "adam": optim.adam(0.1),
    "adam per row": optim.adam(0.1, per_row_count=True),
    "rowwise_adagrad": optim.rowwise_adagrad(0.1, 0.3),
    "ftrl": optim.ftrl(0.1),
    "lion": optim.lazy(optax.lion(0.1)),
    "averaged": optax.chain(optim.adam(0.1), optim.param_ema(0.9)),
    "rounded": optax.chain(optim.adam(0.1), optim.stochastic_round(jax.random.key(0))),
}


def reset_by_hand(opt, params, state):
    def edit(path, x, fresh):
        is_own = jax.tree_util.DictKey("table") in path and x.shape[:1] == (HEIGHT,)
        return x.at[ROWS].set(fresh[ROWS]) if is_own else x

    table = params["table"]
    params = params | {"table": table.at[ROWS].set(VALUES[LIVE].astype(table.dtype))}
    return params, jax.tree.map_with_path(edit, state, opt.init(params))


def grow_by_hand(opt, params, state):
    def keep(fresh, old):
        return old if old.shape == fresh.shape else fresh.at[:HEIGHT].set(old)

    params = params | {
        name: jnp.concatenate([params[name], x.astype(params[name].dtype)])
        for name, x in EXTRA.items()
    }
    return params, jax.tree.map(keep, opt.init(params), state)


def reset(opt, params, state):
    return jax.jit(partial(optim.reset_rows, opt))(params, state, NEW)


def grow(opt, params, state):
    return optim.grow(opt, params, state, EXTRA)


EDITS = {"reset": (reset, reset_by_hand), "grow": (grow, grow_by_hand)}
edits = pytest.mark.parametrize("edit", EDITS)


def later_batches(edit, steps=10):
    ids, y = batches(steps, seed=2)
    return (np.where(ids == 3, HEIGHT + 1, ids) if edit == "grow" else ids), y


def current(params, state):
    with contextlib.suppress(ValueError):  # The rows of some optimizers never lag.
        return jax.jit(optim.catch_up)(params, state)[0]
    return params


def cases(names, grown, by_default=0):
    """A reset for each name. Growing ends with a reset, so only some have that too."""
    pairs = [(name, "reset") for name in names] + [(name, "grow") for name in grown]
    rest = [pytest.param(*pair, marks=pytest.mark.exhaustive) for pair in pairs[by_default:]]
    return pytest.mark.parametrize(("name", "edit"), pairs[:by_default] + rest)


@cases(PAIRS, ["accumulated", "partition", "dense sums", "factored"], by_default=1)
def test_training_goes_on_as_dense_optax_does(name, edit):
    (ours, dense), (change, by_hand) = PAIRS[name], EDITS[edit]
    first, later = batches(10), later_batches(edit)  # Two micro-batches are waiting in between.
    found = change(ours, *sparse_run(ours, first)[:2])
    expected = by_hand(dense, *dense_run(dense, first)[:2])
    *found, found_losses = run(jaxops.make_step(loss, ours), *found, later)
    *expected, losses = run(plain_step(loss, dense), *expected, later)
    close(found_losses, losses, 1e-4)
    trees_close(current(*found), expected[0], 1e-4)


@cases(LAZY, ["adam per row", "averaged"])
def test_a_lazy_state_is_that_of_init_in_the_new_rows_alone(name, edit):
    opt, (change, by_hand) = LAZY[name], EDITS[edit]
    trained = sparse_run(opt, batches(5))[:2]
    jax.tree.map(same_bits, change(opt, *trained), by_hand(opt, *trained))


@edits
@pytest.mark.parametrize("dtype", [jnp.bfloat16, slow(jnp.float16)])
def test_sixteen_bit_tables(dtype, edit, native):
    opt, (change, by_hand) = LAZY["averaged"], EDITS[edit]
    params = start(dtype)
    trained = params, jax.tree.map(lambda x: x + 1, opt.init(params))
    jax.tree.map(same_bits, change(opt, *trained), by_hand(opt, *trained))


@pytest.mark.slow
def test_an_average_starts_again():
    opt = LAZY["averaged"]
    params, state = reset(opt, *sparse_run(opt, batches(5))[:2])
    average, step = optim.averaged(params, state), jaxops.make_step(loss, opt)
    close(average["table"][ROWS], VALUES[LIVE])
    for batch in zip(*batches(4, seed=2)):
        params, state, _ = step(params, state, *batch)
        average = optax.incremental_update(params, average, 0.1)
    trees_close(optim.averaged(params, state), average)


def test_a_grown_table_does_not_take_the_empty_slots_of_a_waiting_gradient_for_a_row():
    opt, table = optim.accumulate(optim.adamw(0.1, weight_decay=1.0), 2), jnp.ones(3)
    _, state = opt.update(SelectedRows([1, 3], 3, [1.0, 9.0]), opt.init(table), table)
    table, state = optim.grow(opt, table, state, [5.0])
    updates, _ = opt.update(SelectedRows([0, 0], 4, [1.0, 1.0]), state, table)
    close(optax.apply_updates(table, updates), [0.8, 0.8, 1, 5], 1e-4)


@edits
def test_before_any_step_and_from_numpy(edit):
    opt, (change, by_hand) = optim.accumulate(optim.adagrad(0.1), 2), EDITS[edit]
    fresh = start(), opt.init(start())
    jax.tree.map(same_bits, change(opt, *jax.device_get(fresh)), by_hand(opt, *fresh))


def test_an_eager_reset_beside_numpy_arrays_and_numbers():
    params = jax.device_get(start()) | {"offset": 0.5}
    state = CAUGHT_UP.init(params)
    found = optim.reset_rows(CAUGHT_UP, params, state, NEW)[0]
    close(found["table"][ROWS], VALUES[LIVE])


def test_a_table_in_a_box_is_named_without_it():
    opt, params = optim.sgd(0.1), {"table": nn.Partitioned(start()["table"], ("x", None))}
    found, _ = optim.grow(opt, params, opt.init(params), {"table": VALUES})
    close(found["table"].value[HEIGHT:], VALUES)


def test_growing_under_jit_keeps_the_sharding_of_an_automatic_mesh():
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    opt, table = optim.adagrad(0.1), jax.device_put(VALUES[:4], jax.NamedSharding(mesh, jax.P("x")))
    grown = jax.jit(partial(optim.grow, opt))(table, opt.init(table), VALUES[1:])
    assert all(x.sharding.is_equivalent_to(table.sharding, 2) for x in jax.tree.leaves(grown))


def test_a_row_is_read_as_it_was_written_however_long_it_had_lagged():
    opt, table = optim.adamw(0.1, weight_decay=1.0, catch_up=True), jnp.ones((3, 1))
    state, step = opt.init(table), jaxops.make_step(lambda table, row: table[row].sum(), opt)
    for row in [0] + [1] * 9:
        table, state, _ = step(table, state, row)
    table, state = pickle.loads(pickle.dumps((table, state)))
    table, state = optim.reset_rows(opt, table, state, SelectedRows([0], 3, [[5.0]]))
    assert step(table, state, 0)[2] == 5


def test_grow_leaves_its_arguments_and_copies_no_other_table():
    opt, params = optim.adam(0.1), start()
    state = opt.init(params)
    grown, grown_state = optim.grow(opt, params, state, {"table": VALUES})
    assert grown["bias"] is params["bias"] and grown_state[0].mu["bias"] is state[0].mu["bias"]
    jax.tree.map(same_bits, (params, state), (start(), opt.init(start())))


COSTS = {
    "accumulated": optim.accumulate(CAUGHT_UP, 4),
    "averaged": LAZY["averaged"],
    "rowwise_adagrad": LAZY["rowwise_adagrad"],
}


@pytest.mark.parametrize("name", first_by_default(COSTS))
def test_a_step_that_begins_with_a_reset_costs_the_batch(name):
    opt, train = COSTS[name], jaxops.make_step(loss, COSTS[name])

    def step(params, state, fresh, *batch):
        new = {"table": SelectedRows(fresh, TALL, jnp.ones((fresh.size, WIDTH)))}
        return train(*optim.reset_rows(opt, params, state, new), *batch)

    tall = {"table": (TALL, WIDTH), "bias": (TALL,), "shift": (WIDTH,), "offset": ()}
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in tall.items()}
    batch = [x[0] for x in batches(1)]
    state = jax.eval_shape(lambda p: train(p, opt.init(p), *batch)[1], params)
    alone = train.lower(params, state, *batch).compile()
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, SLOTS, *batch).compile()
    assert passes_over_the_table(compiled) <= passes_over_the_table(alone)


@edits
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        slow(AxisType.Explicit, "accumulated"),
        slow(AxisType.Auto, "rowwise_adagrad"),
    ],
)
def test_a_sharded_table_stays_so(kind, name, edit):
    def sharded_loss(params, ids):
        return jnp.sin(jaxops.embedding(ids, params["table"])).sum()

    def train(place):
        params = {name: place(x) for name, x in start().items() if name in EXTRA}
        state, step = opt.init(params), jaxops.make_step(sharded_loss, opt)
        for ids in batches(2)[0]:
            params, state, _ = step(params, state, place(ids))
        before = params, state
        return before, EDITS[edit][0](opt, *before)

    opt = COSTS[name]
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh):
        before, after = train(lambda x: jax.device_put(x, jax.P("x")))
    for old, new in zip(*map(jax.tree.leaves, (before, after))):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
    expected = train(jnp.asarray)[1]
    for found, wanted in zip(*map(jax.tree.leaves, (after, expected))):
        if found.shape[:1] >= (HEIGHT,):
            close(found, wanted)


def test_a_reset_costs_the_rows_of_a_sharded_table():
    opt, mesh = COSTS["rowwise_adagrad"], jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        table = jax.ShapeDtypeStruct((4 * TALL, WIDTH), "float32", sharding=jax.P("x"))
        step = jax.jit(partial(optim.reset_rows, opt), donate_argnums=(0, 1))
        new = SelectedRows(SLOTS, 4 * TALL, VALUES)
        compiled = step.lower(table, jax.eval_shape(opt.init, table), new).compile()
        assert not passes_over_the_table(compiled)
        with pytest.raises(ValueError, match="multiple of 4 rows, got 5"):
            table = jnp.zeros((8, WIDTH), out_sharding=jax.P("x"))
            optim.grow(opt, table, opt.init(table), VALUES)


def test_an_equinox_model():
    key, opt = jax.random.key(0), optim.adagrad(0.1, 0.5)
    layers = [eqx.nn.Embedding(3, 1, key=key), eqx.nn.Dropout(0.1), eqx.nn.Lambda(jax.nn.gelu)]
    model = eqx.nn.Sequential(layers)
    state = jax.tree.map(jnp.ones_like, opt.init(eqx.filter(model, eqx.is_inexact_array)))
    new = {"layers": {0: {"weight": SelectedRows([1], 3, [[5.0]])}}}
    model, state = eqx.filter_jit(optim.reset_rows)(opt, model, state, new)
    model, state = optim.grow(opt, model, state, {"layers": [{"weight": [[7.0]]}]})
    assert model[0].weight[1::2, 0].tolist() == [5, 7] and model[2].fn is jax.nn.gelu
    assert state[0].sum_of_squares[0].weight[:, 0].tolist() == [1, 0.5, 1, 0.5]


def test_the_trained_half_of_a_partly_frozen_equinox_model():
    model, opt = [eqx.nn.Embedding(weight=jnp.zeros((3, 1))) for _ in range(2)], optim.adagrad(0.1)
    trained, frozen = eqx.partition(model, [True, False])
    state, new = opt.init(trained), [{"weight": [[7.0]]}]
    with pytest.raises(ValueError, match="the trained half"):
        optim.grow(opt, model, state, new)
    assert eqx.combine(optim.grow(opt, trained, state, new)[0], frozen)[0](3) == 7


def test_an_nnx_layer_of_one_row_grows(nnx):
    model = nnx.Embed(1, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optim.sgd(0.1), wrt=nnx.Param)
    jaxops.nnx.grow(model, optimizer, {"embedding": [[5.0], [7.0]]})
    assert model(jnp.array([2, 2, 1])).ravel().tolist() == [7, 7, 5]


def test_an_nnx_model(nnx):
    def make():
        rngs = nnx.Rngs(0)
        layers = nnx.Embed(8, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), nnx.gelu
        return nnx.Sequential(*layers, nnx.Dropout(0.1, rngs=rngs))

    def model_loss(model, ids):
        return (model(ids) * jnp.arange(4)[:, None]).sum()

    def train(opt, sparse, edit):
        model = make()
        optimizer = nnx.Optimizer(model, opt, wrt=nnx.Param)
        step = jaxops.nnx.make_step(model_loss, sparse=sparse)
        for ids in ([0, 1, 2, 3], [4, 5, 6, 7]):
            step(model, optimizer, jnp.array(ids))
        edit(model, optimizer)
        return step(model, optimizer, jnp.array([0, 1, 8, 4])), model

    def edit(model, optimizer):
        new = SelectedRows([1], 8, values[:1])
        jaxops.nnx.reset_rows(model, optimizer, {"layers": {0: {"embedding": new}}})
        jaxops.nnx.grow(model, optimizer, {"layers": {0: {"embedding": values[1:]}}})

    def by_hand(model, optimizer):
        adam = optimizer.opt_state[0]
        moments = [(x["layers"][0]["embedding"], 0 * values) for x in (adam.mu, adam.nu)]
        for variable, rows in [(model.layers[0].embedding, values), *moments]:
            variable.set_value(jnp.concatenate([variable[...].at[1].set(rows[0]), rows[1:]]))

    values = VALUES[:2, :2]
    found, expected = train(CAUGHT_UP, "auto", edit), train(DENSE, False, by_hand)
    close(found[0], expected[0], 1e-4)
    close(*(x[1].layers[0].embedding[jnp.array([0, 1, 8])] for x in (found, expected)), 1e-4)


ADAM = optim.adam(0.1)
STATE = jax.eval_shape(ADAM.init, start())


@pytest.mark.parametrize(
    ("fun", "state", "argument", "error", "message"),
    [
        (optim.reset_rows, STATE, {"table": VALUES}, TypeError, "must be a SelectedRows"),
        (optim.reset_rows, STATE, {"tabel": NEW["table"]}, ValueError, r"params\['tabel'\] is not"),
        (optim.reset_rows, STATE, NEW["table"], ValueError, "must be a tree like params"),
        (optim.reset_rows, STATE, {"bias": NEW["table"]}, ValueError, "must have the shape of"),
        (optim.reset_rows, STATE[0], NEW, ValueError, "Pass the whole optimizer"),
        (optim.reset_rows, (STATE[0]._asdict(), None), NEW, ValueError, "as the target"),
        (optim.grow, STATE, {"table": VALUES[0]}, ValueError, "must be rows of"),
        (optim.grow, STATE, {"offset": 1.0}, ValueError, "must be rows of"),
        (optim.grow, STATE, {"table": NEW["table"]}, TypeError, "must be an array"),
    ],
)
def test_bad_arguments(fun, state, argument, error, message):
    with pytest.raises(error, match=message):
        fun(ADAM, start(), optax.tree.zeros_like(state), argument)


def test_a_table_that_grew_without_its_state():
    params = start() | {"table": jnp.ones((HEIGHT + 1, WIDTH))}
    with pytest.raises(ValueError, match=r"use jaxops\.optim\.grow"):
        optim.grow(ADAM, params, ADAM.init(start()), EXTRA)


@pytest.mark.parametrize("spec", [None, jax.P("x")], ids=["one device", "split"])
def test_a_row_that_is_named_several_times_is_set_by_its_first_slot(spec):
    opt, arrays = optim.adam(0.1), (jnp.ones(8), jnp.array([5, 2, 5, 5]), jnp.arange(2.0, 6))
    if spec is not None:
        mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
        arrays = jax.device_put(arrays, jax.NamedSharding(mesh, spec))

    @jax.jit
    def reset(table, rows, values):
        return optim.reset_rows(opt, table, opt.init(table), SelectedRows(rows, 8, values))[0]

    assert reset(*arrays).tolist() == [1, 1, 3, 1, 1, 2, 1, 1]
