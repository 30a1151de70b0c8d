"""`jaxops.nnx.make_step` against Flax's own step, and what plain functions refuse of NNX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from dense_runs import HEIGHT, WIDTH, batches, distance
from dense_steps import make_nnx_step
from harness import close, same_bits, trees_close
from jaxops import optim
from passes import first_by_default

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
pytestmark = pytest.mark.nnx

IDS, Y = (x[0] for x in batches(1))
ADAMW = optim.adamw(0.01, catch_up=True)
LAGGING = [optim.sgd(0.1), optim.sgd(0.1, momentum=0.9, catch_up=True)]


class Model(nnx.Module):
    """One table under two names, of which one is read at random."""

    def __init__(self):
        self.rngs = rngs = nnx.Rngs(0)
        self.item = self.history = nnx.Embed(HEIGHT, WIDTH, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, ids):
        sampled = jax.random.randint(self.rngs(), ids.shape, 0, HEIGHT)
        return self.dropout(nnx.gelu(self.norm(self.item(ids) + self.history(sampled))))


def loss_fn(model, ids, y):
    return jnp.mean((model(ids) - y) ** 2)


STEP = jaxops.nnx.make_step(loss_fn)


def trained(step, opt, steps, wrt=nnx.Param, extra=()):
    model = Model()
    optimizer = nnx.Optimizer(model, opt, wrt=wrt)
    return model, optimizer, [step(model, optimizer, *x, *extra) for x in zip(*batches(steps))]


def plateau(opt):
    return optax.chain(opt, optax.contrib.reduce_on_plateau(patience=1, factor=0.9))


RUNS = {
    "adamw": (ADAMW, optax.adamw(0.01), nnx.Param),
    "the table alone": (ADAMW, optax.adamw(0.01), nnx.PathContains("embedding")),
    "guarded": (optax.apply_if_finite(ADAMW, 3), optax.adamw(0.01), nnx.Param),
    "accumulated": (optim.accumulate(ADAMW, 2), optax.MultiSteps(optax.adamw(0.01), 2), nnx.Param),
}


@pytest.mark.parametrize("name", first_by_default(RUNS))
def test_it_trains_as_dense_optax(name):
    opt, dense_opt, wrt = RUNS[name]
    dense, _, dense_losses = trained(make_nnx_step(loss_fn), dense_opt, 30, wrt)
    model, optimizer, losses = trained(STEP, opt, 30, wrt)
    jaxops.nnx.catch_up(model, optimizer)
    assert model.item is model.history
    assert optimizer.step[...] == 30
    assert distance(*(nnx.state(x, wrt) for x in (model, dense, Model()))) < 1e-3
    others = nnx.Not(nnx.Any(wrt, nnx.RngKey))
    trees_close((nnx.state(model, others), losses), (nnx.state(dense, others), dense_losses), 1e-4)


@pytest.mark.slow
def test_the_optimizer_gets_the_loss_and_objects_in_the_batch_are_updated():
    def noisy_loss(model, ids, y, rngs, metric):
        loss = loss_fn(model, ids, y + rngs.normal(y.shape))
        metric.update(values=loss)
        return loss, ids

    def run(make_step, opt):
        extra = nnx.Rngs(1), nnx.metrics.Average()
        model, _, values = trained(make_step(noisy_loss, has_aux=True), opt, 8, extra=extra)
        return values, extra[1].compute(), nnx.state(model, nnx.BatchStat)

    pairs = [(ADAMW, optax.adamw(0.01)), (optim.lazy(plateau(optax.sgd(1))), plateau(optax.sgd(1)))]
    for opt, dense_opt in pairs:
        trees_close(run(jaxops.nnx.make_step, opt), run(make_nnx_step, dense_opt), 1e-4)


def test_the_loss_is_traced_once():
    traces = []
    trained(jaxops.nnx.make_step(lambda *args: traces.append(None) or loss_fn(*args)), ADAMW, 1)
    assert len(traces) == 1


def test_it_donates_and_costs_the_batch():
    model, optimizer, _ = trained(STEP, ADAMW, 1)
    report = jaxops.explain_step(STEP)(model, optimizer, IDS, Y)
    assert report.ok
    assert any(x.is_table for x in report)
    for call in (lambda *args: STEP(*args, IDS, Y), jaxops.nnx.catch_up):
        table = model.item.embedding.get_raw_value()
        call(model, optimizer)
        assert table.is_deleted()


@pytest.mark.parametrize("jit", [nnx.jit, lambda f: f], ids=["jit", "eager"])
def test_only_the_named_rows_catch_up(jit):
    (model, optimizer, _), current, rows = trained(STEP, ADAMW, 5), trained(STEP, ADAMW, 5), IDS[:2]
    before = np.array(model.item.embedding[...])
    jaxops.nnx.catch_up(*current[:2])
    jit(jaxops.nnx.catch_up)(model, optimizer, nnx.State({"history": {"embedding": rows}}))
    after = np.array(model.item.embedding[...])
    assert (after[rows] != before[rows]).any()
    close(after[rows], current[0].item.embedding[rows])
    same_bits(np.delete(after, rows, 0), np.delete(before, rows, 0))


def test_a_model_that_refers_to_itself():
    model, expected = Model(), trained(STEP, ADAMW, 1)[0]
    model.norm.owner = model
    STEP(model, nnx.Optimizer(model, ADAMW, wrt=nnx.Param), IDS, Y)
    trees_close(*(nnx.state(x, nnx.Not(nnx.RngKey)) for x in (model, expected)))


def test_one_array_in_two_variables():
    (model, optimizer, _), expected = trained(STEP, ADAMW, 0), trained(STEP, ADAMW, 1)[0]
    model.norm.mean.set_value(model.norm.bias.get_raw_value())
    STEP(model, optimizer, IDS, Y)
    trees_close(*(nnx.state(x, nnx.Not(nnx.RngKey)) for x in (model, expected)))


def test_bad_arguments():
    model, optimizer, _ = trained(STEP, ADAMW, 0)
    with pytest.raises(ValueError, match=r"nnx\.make_step: the batch holds 4294967303.*hash_ids"):
        STEP(model, optimizer, np.array([2**32 + 7]), Y[:1])
    with pytest.raises(TypeError, match=r"must be the model's nnx\.Optimizer, got Model"):
        STEP(optimizer, model, IDS, Y)
    with pytest.raises(TypeError, match=r"must be the model's nnx\.Optimizer"):
        jaxops.nnx.catch_up(model, optimizer.opt_state)
    with pytest.raises(ValueError, match="sparse is True"):
        jaxops.nnx.make_step(loss_fn, sparse=True)(model, optimizer, IDS, Y)


def test_hijax_variables_are_refused_and_the_remedy_works():
    with nnx.var_defaults(hijax=True):
        model = Model()
    plain = nnx.with_vars(model, hijax=False)
    optimizer = nnx.Optimizer(plain, ADAMW, wrt=nnx.Param)
    for call in (
        jaxops.nnx.grad(loss_fn),
        jaxops.grad(loss_fn),
        lambda m, *x: STEP(m, optimizer, *x),
    ):
        with pytest.raises(TypeError, match=r"hijax variables.*with_vars"):
            call(model, IDS, Y)
    close(STEP(plain, optimizer, IDS, Y), loss_fn(Model(), IDS, Y))


# NNX objects in the functions for plain pytrees


def normalised():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Embed(HEIGHT, WIDTH, rngs=rngs), nnx.BatchNorm(WIDTH, rngs=rngs))


def test_batch_statistics_are_never_taken_for_weights():
    graph, state = nnx.split(normalised())

    def of_state(state, *batch):
        return loss_fn(nnx.merge(graph, state, copy=True), *batch)

    for loss, params in [(loss_fn, normalised()), (of_state, state)]:
        with pytest.raises(TypeError, match=r"grad: .* holds a BatchStat.*jaxops\.nnx"):
            jaxops.grad(loss)(params, IDS, Y)
        with pytest.raises(TypeError, match=r"make_step: .* holds a BatchStat.*jaxops\.nnx"):
            jaxops.make_step(loss, ADAMW)(params, ADAMW.init(params), IDS, Y)


@pytest.mark.parametrize("opt", LAGGING, ids=["lazy", "caught up"])
def test_changes_to_an_object_in_the_batch_are_not_lost(opt):
    from flax.errors import TraceContextError

    step, table = jaxops.make_step(lambda t, norm: norm(t[IDS]).var(), opt), jnp.ones((HEIGHT, 4))
    with pytest.raises(TraceContextError, match=r"jaxops\.nnx\.make_step"):
        step(table, opt.init(table), normalised().layers[1])


def test_a_change_to_any_other_variable_must_be_returned():
    def counting(state):
        state["calls"][...] += 1
        return state["table"][IDS].sum(), state["calls"]

    state = {"table": nnx.Param(jnp.ones(HEIGHT)), "calls": nnx.Variable(jnp.zeros(()))}
    with pytest.raises(TypeError, match=r"changes a Variable.*jaxops\.nnx"):
        jaxops.grad(lambda state: counting(state)[0])(state)
    assert jaxops.grad(counting, has_aux=True)(state)[1][...] == 1


def test_one_table_under_two_names_is_not_trained_as_two():
    def loss(model):
        return model.layers[0](IDS).sum() + model.layers[1](IDS + 1).sum()

    model = nnx.Sequential(*[nnx.Embed(HEIGHT, WIDTH, rngs=nnx.Rngs(0))] * 2)
    with pytest.raises(TypeError, match=r"make_step: .* two names.*jaxops\.nnx\.make_step"):
        jaxops.make_step(loss, ADAMW)(model, ADAMW.init(model))
    with pytest.raises(TypeError, match=r"grad: .* two names.*jaxops\.nnx"):
        jaxops.grad(loss)(model)


def test_plain_optax_takes_an_idle_layer_and_an_error_names_a_table(nnx):
    model = nnx.Dict(
        idle=nnx.Linear(2, 2, rngs=nnx.Rngs(0)), used=nnx.Embed(4, 2, rngs=nnx.Rngs(0))
    )
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    with pytest.raises(TypeError, match=r"params\['used'\]\['embedding'\].*jaxops\.optim"):
        jaxops.nnx.make_step(lambda model: model["used"](jnp.array([1])).sum())(model, optimizer)
    before = np.array(model["used"].embedding[...])
    jaxops.nnx.make_step(lambda model: model["used"].embedding[...].sum())(model, optimizer)
    np.testing.assert_allclose(model["used"].embedding[...], before - 0.1, atol=1e-5)
    assert optimizer.step[...] == 1
