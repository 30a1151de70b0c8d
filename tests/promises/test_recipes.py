"""The code of docs/frameworks.md and docs/recipes.md, against dense `jax.grad` with optax."""

import functools
import re
from pathlib import Path
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dense_steps
import jaxops
from harness import close, same_bits, trees_close
from step_cost import passes_over_the_table

DOCS = Path(__file__).parents[2] / "docs"
PAGES = "".join((DOCS / name).read_text("utf-8") for name in ("frameworks.md", "recipes.md"))
CODE = {
    title: "".join(re.findall(r"(?ms)^```python\n(.*?)^```", text))
    for title, text in re.findall(r"(?ms)^#+ ([^\n]+)\n(.*?)(?=^#+ |\Z)", PAGES)
}
KEY = jax.random.key(0)
DENSE = optax.adagrad(0.1)


def run(setup, *titles, **replacements):
    """The names that a page's setup and some sections define, with some of the setup's replaced."""
    names = {"__name__": __name__}
    exec(CODE[setup], names)
    names.update(replacements)
    for title in titles:
        exec(compile(CODE[title], title, "exec"), names)
    return SimpleNamespace(**names)


def costs_the_batch(page, *args):
    compiled = page.step.lower(*args).compile()
    return not passes_over_the_table(getattr(compiled, "compiled", compiled), page.HEIGHT)


def test_every_recipe_is_run_here():
    source = Path(__file__).read_text("utf-8")
    assert [title for title, code in CODE.items() if code and f'"{title}"' not in source] == []


# For each framework, all that its recipe trains, and the arguments of its step.
FRAMEWORKS = {
    "Flax Linen": (
        lambda p: (p.state.params, p.state.batch_stats, p.state.step),
        lambda p: (p.state, p.ids, p.labels),
    ),
    "Flax NNX": (
        lambda p: p.nnx.state((p.model, p.optimizer.step), p.nnx.Not(p.nnx.RngKey)),
        lambda p: (p.model, p.optimizer, p.ids, p.labels),
    ),
    "Equinox": (
        lambda p: eqx.filter(p.model, eqx.is_array),
        lambda p: (p.model, p.state, p.ids, p.labels, KEY),
    ),
    "Haiku": (
        lambda p: (p.params, p.stats),
        lambda p: (p.params, p.state, p.stats, KEY, p.ids, p.labels),
    ),
}


# What each recipe takes from jaxops, written with the frameworks' own dense functions.
WITHOUT_JAXOPS = SimpleNamespace(
    make_step=dense_steps.make_step,
    optim=SimpleNamespace(catch_up=lambda params, state: (params, state)),
    linen=SimpleNamespace(make_step=dense_steps.make_linen_step, catch_up=lambda state: state),
    nnx=SimpleNamespace(make_step=dense_steps.make_nnx_step, catch_up=lambda *_: None),
)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "title", [pytest.param(x, marks=[pytest.mark.nnx] * (x == "Flax NNX")) for x in FRAMEWORKS]
)
def test_a_framework_s_step_trains_as_dense_adam(title):
    trained, arguments = FRAMEWORKS[title]
    framework = functools.partial(run, "Flax, Equinox and Haiku", title)
    ours, dense = framework(), framework(jaxops=WITHOUT_JAXOPS, adam=optax.adam(0.01))
    trees_close(*(jax.tree.leaves((trained(p), p.loss)) for p in (ours, dense)), 1e-4)
    assert jaxops.explain_step(ours.step)(*arguments(ours)).ok
    assert not jaxops.explain_step(dense.step)(*arguments(dense)).ok


@pytest.mark.exhaustive
def test_a_linen_step_of_one_s_own_is_that_of_make_step():
    own = run("Flax, Equinox and Haiku", "Flax Linen", "Keep your own Linen step")
    made = run("Flax, Equinox and Haiku", "Flax Linen")
    state, (loss, changed) = made.step(made.state, made.ids, made.labels)
    expected = state.params, changed["batch_stats"], loss
    trees_close((own.state.params, own.state.batch_stats, own.loss), expected, 1e-4)
    assert jaxops.explain_step(own.step)(own.state, own.ids, own.labels).ok


@pytest.mark.exhaustive
@pytest.mark.nnx
def test_an_nnx_step_with_a_vocabulary_records_the_owner_of_each_row():
    p = run("Flax, Equinox and Haiku", "Flax NNX", "Train NNX with a vocabulary")
    named = {"embed": {"embedding": p.vocabulary}}
    trained = jaxops.optim.trained_vocabularies(p.optimizer.opt_state, named)["embed"]["embedding"]
    assert len(trained) == len(np.unique([ids for ids, _ in p.batches]))
    assert p.vocabulary.height == p.HEIGHT
    assert jaxops.explain_step(p.reset_and_step)(
        p.model, p.optimizer, p.rows, p.claims, p.labels
    ).ok


def recipe(title, **replacements):
    return run("Recipes for the step", title, **replacements)


@functools.cache
def model():
    return run("Recipes for the step")


@functools.cache
def dense_gradient(loss_fn):
    return jax.jit(jax.grad(loss_fn))


@jax.jit
def dense_update(params, state, grads):
    updates, state = DENSE.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def densely(batches, *, loss_fn=None, start=None, before=None, after=None):
    """Dense training. ``before`` may change the table, and ``after`` its gradient, in NumPy."""
    params = model().init()
    params, state = start or (params, DENSE.init(params))
    for i, (ids, labels) in enumerate(batches):
        if before:
            params["table"] = before(np.array(params["table"]), ids)
        grads = dense_gradient(loss_fn or model().loss_fn)(params, ids, labels, jax.random.key(i))
        if after:
            grads["table"] = after(np.array(grads["table"]), ids)
        params, state = dense_update(params, state, grads)
    return params, state


def check(page, expected, batches=None):
    trees_close((page.params, page.state), expected)
    assert costs_the_batch(page, page.params, page.state, *(batches or page.batches)[0], KEY)


def test_a_step_that_is_not_finite_is_skipped():
    page = recipe("Skip a step that is not finite")
    trees_close((page.params, page.state.inner_state), densely(page.batches))
    assert costs_the_batch(page, page.params, page.state, *page.batches[0], KEY)


@pytest.mark.exhaustive
def test_a_scaled_float16_loss_trains_as_float32_once_its_scale_fits():
    page = recipe("Mixed precision with loss scaling")
    skipped = int(page.state.total_notfinite)
    assert 0 < skipped < len(page.batches)
    close(page.scale, 2 ** (13 - skipped + (len(page.batches) - skipped) / 2000))

    params = page.init()
    params, (state, _) = page.train(page.step, params, (page.guarded.init(params), jnp.float32(64)))
    assert state.total_notfinite == 0
    trees_close(params, densely(page.batches)[0], 2e-3)
    assert costs_the_batch(page, params, (state, page.scale), *page.batches[0], KEY)


def test_rows_are_shortened_to_a_largest_norm():
    def shorten(table, ids):
        for row in np.unique(ids):
            table[row] *= min(1, 2.5 / np.linalg.norm(table[row]))
        return table

    page = recipe("Limit the norm of rows")
    check(page, densely(page.batches, before=shorten))


def test_gradients_are_scaled_by_frequency():
    def divide(grad, ids):
        rows, counts = np.unique(ids, return_counts=True)
        grad[rows] /= counts[:, None]
        return grad

    page = recipe("Scale gradients by frequency")
    check(page, densely(page.batches, after=divide))


def test_frozen_rows_stay_and_the_others_train():
    page = recipe("Freeze some rows")
    check(page, densely(page.batches, after=lambda grad, _: grad * ~page.is_frozen[:, None]))


@pytest.mark.exhaustive
def test_weight_decay_leaves_frozen_rows():
    page = recipe("Freeze some rows", opt=jaxops.optim.adamw(0.1, weight_decay=0.5))
    same_bits(page.params["table"][::2], page.init()["table"][::2])
    assert (page.params["table"][1] != page.init()["table"][1]).all()


@pytest.mark.exhaustive
def test_frozen_rows_stay_while_the_others_catch_up():
    page = recipe("Freeze some rows and catch up the others")
    dense, params = optax.adamw(0.01, weight_decay=0.1), page.init()
    step = dense_steps.make_step(page.partly_frozen_loss, dense)
    params, _ = page.train(step, params, dense.init(params), page.with_tables)
    same_bits(page.table[::2], page.init()["table"][::2])
    np.testing.assert_allclose(page.table[1::2], params["table"][1::2], atol=1e-4)
    assert costs_the_batch(page, page.params, page.state, *page.with_tables[0], KEY)


@pytest.mark.exhaustive
def test_a_weighted_average_skips_padding():
    def loss_fn(params, bags, labels, key):
        ids, weights = bags
        weights *= ids >= 0
        sums = jnp.einsum("bl,blw->bw", weights, params["table"][ids])
        return page.head_loss(params["w"], sums / (weights.sum(1)[:, None] + 1e-30), labels, key)

    page = recipe("Take a weighted average of rows")
    assert any((ids < 0).all(1).any() for (ids, _), _ in page.bags), "no bag is empty"
    check(page, densely(page.bags, loss_fn=loss_fn), page.bags)


@pytest.mark.exhaustive
def test_features_in_one_table_train_as_in_their_own():
    def loss_fn(params, ids, labels, key):
        tables = jnp.split(params["table"], [10, 1000])
        found = [x.at[i].get(mode="fill", fill_value=0) for x, i in zip(tables, ids.T)]
        return page.head_loss(params["w"], sum(found) / 3, labels, key)

    page = recipe("Put many features in one table")
    assert any((ids[:, 0] >= 10).any() for ids, _ in page.batches), "no id is out of its range"
    check(page, densely(page.batches, loss_fn=loss_fn))
