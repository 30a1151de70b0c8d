"""Code that skips integer leaves sees each row's whole gradient, and an optimizer does not pay."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from harness import close
from jaxops import optim

TABLE = jnp.zeros((9, 2))
IDS = np.array([[7, 7, 2, 7], [2, 7, 0, 2]])


def loss(table, ids):
    return 0.4 * table[ids].sum()


def bag_loss(table, ids):
    return 0.4 * jaxops.embedding_bag(ids, table).sum()


def across(collective, grad):
    mapped = jax.vmap(lambda ids: collective(grad(loss)(TABLE, ids), "i"), 0, None, "i")
    return mapped(IDS) if grad is jax.grad else first_example(collective)


def first_example(collective):
    total = jax.vmap(lambda ids: collective(jaxops.grad(loss)(TABLE, ids), "i"), axis_name="i")
    return jax.tree.map(lambda x: x[0], total(IDS))


SOURCES = {
    "grad": lambda grad: grad(loss)(TABLE, IDS),
    "bags": lambda grad: grad(bag_loss)(TABLE, IDS),
    "more ids than rows": lambda grad: grad(loss)(TABLE, np.tile(IDS, 3)),
    "sum": lambda grad: grad(loss)(TABLE, IDS[0]) + grad(loss)(TABLE, IDS[1]),
    "difference": lambda grad: grad(loss)(TABLE, IDS) - grad(loss)(TABLE, IDS[1, :1]),
    "psum": lambda grad: across(jaxops.psum, grad),
    "pmean": lambda grad: across(jaxops.pmean, grad),
}


def clip(x):
    return jnp.clip(x, -0.7, 0.7) if jnp.issubdtype(x.dtype, jnp.floating) else x


@pytest.mark.slow
@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("name", SOURCES)
def test_a_map_that_leaves_integers_alone(name, jit):
    clipped = jit(lambda: jax.tree.map(clip, SOURCES[name](jaxops.grad)))()
    close(clipped.to_dense(), clip(SOURCES[name](jax.grad)))


def test_a_sum_that_overflows_is_not_finite():
    opt, table = optax.apply_if_finite(optim.sgd(1e-3), 3), jnp.ones((4, 1), "float16")
    step = jaxops.make_step(lambda t, ids: (t[ids].astype("float32") * 30_000).sum(), opt)
    table, state, _ = step(table, opt.init(table), np.array([2, 2, 2]))
    assert state.total_notfinite == 1
    assert (table == 1).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_apply_if_finite_with_more_ids_than_rows(dtype):
    opt, table = optax.apply_if_finite(optim.adam(0.5), 3), jnp.zeros((9, 2), dtype)
    table, _, _ = jaxops.make_step(loss, opt)(table, opt.init(table), np.tile(IDS, 3))
    np.testing.assert_allclose(np.float32(table[:, 0]), -0.5 * np.isin(range(9), IDS), atol=0.005)


@pytest.mark.parametrize("name", ["grad", "bags", "more ids than rows", "sum"])
def test_an_optimizer_sorts_once_and_sums_as_it_goes(name):
    opt = optim.adam(0.1)
    jaxpr = jax.make_jaxpr(
        lambda: TABLE + opt.update(SOURCES[name](jaxops.grad), opt.init(TABLE))[0]
    )
    live, _ = jax.interpreters.partial_eval.dce_jaxpr(jaxpr().jaxpr, [True])
    names = [eqn.primitive.name for eqn in live.eqns]
    assert names.count("jaxops_find_runs") == 1
    assert "jaxops_merge_selected_rows" not in names
