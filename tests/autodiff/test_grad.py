"""`jaxops.grad` against `jax.grad`."""

import inspect

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from harness import close, normal, same_bits
from losses import (
    DENSE_USES,
    IDS,
    LOOKUPS,
    TABLE,
    compare,
    is_sparse,
    random_loss,
    score,
)
from passes import first_by_default


@pytest.mark.parametrize(
    ("name", "row"),
    [
        (name, row)
        for name in LOOKUPS
        for row in ([(3,)] if name == "equinox" else [(), (3,), (1, 2)])  # it takes only a matrix
    ],
    ids=str,
)
def test_lookups_are_sparse_and_follow_their_own_rule_for_bad_ids(name, row):
    table = normal(np.random.default_rng(0), 6, *row)
    assert is_sparse(compare(lambda t, i: score(LOOKUPS[name](t, i)), table, IDS))


LARGE_GATHERS = {
    **{name: LOOKUPS[name] for name in ("index", "matrix of ids", "take", "take clip", "equinox")},
    "rows last": LOOKUPS["mapped index"],
    "own fill": lambda t, i: jnp.take(t, i, axis=0, fill_value=2.0),
    "unsigned": lambda t, i: jnp.take(t, i.astype(jnp.uint32), axis=0),
    "cast": lambda t, i: jnp.take(t.astype(jnp.bfloat16), i, axis=0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LARGE_GATHERS)
def test_a_large_gather_reads_the_same_bits_as_in_jax(name):
    rng = np.random.default_rng(0)
    table, ids = normal(rng, 50, 16), rng.integers(-60, 60, 512, np.int32)

    def loss(table):
        rows = LARGE_GATHERS[name](table, ids)
        return rows.sum(dtype=jnp.float32), rows

    (ours, rows), (theirs, expected) = (m.grad(loss, has_aux=True)(table) for m in (jaxops, jax))
    same_bits(rows, expected)
    close(ours.to_dense(), theirs)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_a_flax_linen_layer(dtype):
    tolerance = 2e-2 if dtype else 2e-5
    layer = nn.Embed(6, 3, dtype=dtype)
    variables = {"params": {"embedding": TABLE}}
    g = compare(lambda v: score(jnp.float32(layer.apply(v, IDS))), variables, tolerance=tolerance)
    assert g["params"]["embedding"].dtype == jnp.float32
    assert is_sparse(g["params"]["embedding"])


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_a_flax_nnx_layer(dtype, nnx):
    tolerance = 2e-2 if dtype else 2e-5
    graph, state = nnx.split(nnx.Embed(6, 3, dtype=dtype, rngs=nnx.Rngs(0)))
    g = compare(lambda s: score(jnp.float32(nnx.merge(graph, s)(IDS))), state, tolerance=tolerance)
    assert is_sparse(*jax.tree.leaves(g, is_sparse))


def test_a_cast_table_is_never_cast_whole():
    def loss(table):
        return nn.Embed(6, 3, dtype=jnp.bfloat16).apply({"params": {"embedding": table}}, IDS).sum()

    assert "bf16[6,3]" in str(jax.make_jaxpr(loss)(TABLE))
    assert "bf16[6,3]" not in str(jax.make_jaxpr(jaxops.grad(loss))(TABLE))


def test_an_equinox_module_is_the_parameter_tree():
    layer = eqx.nn.Embedding(6, 3, key=jax.random.key(0))
    assert is_sparse(compare(lambda m, i: score(m(i)), layer, jnp.array(-1)).weight)


@pytest.mark.parametrize("name", DENSE_USES)
def test_any_other_use_gives_the_dense_gradient(name):
    assert not is_sparse(
        compare(lambda t, i: score(t[i]) + score(DENSE_USES[name](t, i)), TABLE, IDS)
    )


@pytest.mark.parametrize("seed", first_by_default(range(16), 2))
def test_random_losses(seed):
    rng, uses = np.random.default_rng(seed), set()
    params = {"a": TABLE, "b": normal(rng, 6, 3), "scale": np.float32(0.7)}
    g = compare(random_loss(rng, 2 + seed % 2, uses), params, IDS + seed % 2, tolerance=1e-3)
    for name in "ab":
        assert is_sparse(g[name]) == ((name, True) not in uses)


def test_a_branch_not_taken_touches_no_row():
    loss = jaxops.grad(lambda t, i: lax.cond(i > 0, lambda: t[i].sum(), lambda: t[i + 2].sum()))
    assert loss(TABLE, jnp.array(1)).merge().rows.tolist() == [1, 6]


@pytest.mark.parametrize("name", ["index", "equinox", "jaxops", "mapped bag"])
def test_a_cond_that_differs_between_examples(name):
    def example(t, i):
        # Where this branch is not taken, its derivative is NaN.
        return lax.cond(
            i[0] > 0, lambda: jnp.sqrt(i[0] * LOOKUPS[name](t, i) ** 2).sum(), lambda: 0.0
        )

    mapped = jax.vmap(jax.vmap(example, (None, 0)), (None, 0))
    g = compare(
        lambda t, i: mapped(t, i).sum(), TABLE, np.array([[[1, 3], [0, 4]], [[0, 4], [5, 1]]])
    )
    assert set(g.rows.tolist()) == {1, 3, 5, 6}
    assert np.isfinite(g.value).all()


def test_inside_vmap_scan_and_another_derivative():
    def loss(t, i):
        return score(t[i])

    expected = jax.vmap(jax.grad(loss), (None, 0))(TABLE, IDS.reshape(4, 2))
    close(jax.vmap(jaxops.grad(loss), (None, 0))(TABLE, IDS.reshape(4, 2)).to_dense(), expected)
    close(lax.map(lambda i: jaxops.grad(loss)(TABLE, i), IDS.reshape(4, 2)).to_dense(), expected)
    ours = jax.grad(lambda t: loss(t - jaxops.grad(loss)(t, IDS), IDS))(TABLE)
    close(ours, jax.grad(lambda t: loss(t - jax.grad(loss)(t, IDS), IDS))(TABLE), 1e-3)


def test_argnums_aux_and_keywords():
    def loss(x, ids, table, *, power):
        aux = {"name": "run", "norm": jnp.linalg.norm(table), "peek": table[ids + 1], "all": table}
        return x * (table[ids] ** power).sum(), aux

    args = (2.0, jnp.array([1]), TABLE)
    (dt, dx), aux = jaxops.grad(loss, (-1, 0), has_aux=True)(*args, power=2)
    close(dx, (TABLE[1] ** 2).sum())
    assert dt.rows.tolist() == [1]
    close(dt.value, 4 * TABLE[1:2])
    assert aux["name"] == "run"
    close(aux["all"], TABLE)


def test_the_forward_pass_runs_once():
    calls = []

    def loss(table, key):
        calls.append("traced")
        jax.debug.callback(lambda _: calls.append("ran"), table)
        return jnp.sum(table[IDS] * jax.random.normal(key, (8, 3)))

    g = jaxops.grad(loss)(TABLE, jax.random.key(0))
    jax.effects_barrier()
    assert calls == ["traced", "ran"]
    close(g.to_dense(), jax.grad(loss)(jnp.asarray(TABLE), jax.random.key(0)))


def _two_tables(p):
    return p["a"][IDS].sum() + p["b"][IDS].sum() + jnp.sum(p["b"])


def test_the_sparse_argument_and_the_report():
    params = {"a": TABLE, "b": TABLE, "unused": TABLE}
    line = f"test_grad.py:{inspect.getsourcelines(_two_tables)[1] + 1}"
    a, b, unused = jaxops.explain_grad(_two_tables)(params)
    assert (a.path, a.sparse, unused.sparse, b.operation) == (
        "args[0]['a']",
        True,
        True,
        "reduce_sum",
    )
    assert b.source.endswith(line)
    g = jaxops.grad(_two_tables, sparse={"a": False, "b": "auto", "unused": True})(params)
    assert [is_sparse(g[name]) for name in params] == [False, False, True]
    with pytest.raises(ValueError, match=rf"\['b'\], but it is used by reduce_sum at .*{line}"):
        jaxops.grad(_two_tables, sparse=True)(params)


def test_the_report_names_the_users_line_for_a_cached_library_function():
    jaxops.explain_grad(lambda t: jnp.linalg.norm(t))(TABLE)
    (report,) = jaxops.explain_grad(lambda t: jnp.linalg.norm(t))(TABLE)
    assert report.source.endswith(f"test_grad.py:{inspect.currentframe().f_lineno - 1}")


def test_slicing_alone_does_not_make_a_table():
    assert not is_sparse(compare(lambda w: w[0].sum() * w[1:3].sum(), TABLE))


@pytest.mark.parametrize(
    ("options", "loss", "error", "message"),
    [
        ({}, lambda t: t[IDS], TypeError, "scalar loss"),
        ({"has_aux": True}, jnp.sum, TypeError, r"must return \(loss, aux\)"),
        ({"argnums": 1}, jnp.sum, TypeError, "only 1 came"),
        ({"sparse": "yes"}, jnp.sum, ValueError, "sparse must hold"),
        ({"sparse": {"a": True}}, jnp.sum, ValueError, "pytree prefix"),
    ],
)
def test_bad_arguments(options, loss, error, message):
    with pytest.raises(error, match=message):
        jaxops.grad(loss, **options)(TABLE)


def test_explain_grad_takes_shapes():
    def loss(params, ids, *, scale):
        return params["table"][ids].sum() * scale + (params["w"] ** 2).sum()

    params = {"table": jax.ShapeDtypeStruct((10**9, 64), "float32"), "w": jnp.ones(2)}
    report = jaxops.explain_grad(loss)(params, jax.ShapeDtypeStruct((4,), "int32"), scale=2)
    assert [x.sparse for x in report] == [True, False]


@pytest.mark.parametrize("has_aux", [False, True])
def test_the_logs_of_the_backward_pass(has_aux):
    args = jnp.arange(4.0), jnp.array([3, 3, 0])
    if not hasattr(jax.custom_vjp, "defvjp_with_logs"):
        with pytest.raises(TypeError, match="with_logs"):
            jaxops.grad(lambda table, ids: table[ids].sum(), with_logs=True)(*args)
        return
    logged = jax.custom_vjp(lambda x: x)
    logged.defvjp_with_logs(lambda x: (x, None), lambda _, ct: ((ct,), {"ct": ct}))

    def loss(table, ids):
        value = (logged(table[ids]) ** 2).sum()
        return (value, ids) if has_aux else value

    grads, *rest = jaxops.grad(loss, has_aux=has_aux, with_logs=True)(*args)
    expected = jax.grad(loss, has_aux=has_aux, with_logs=True)(*args)
    assert rest[-1]["ct"].tolist() == [6, 6, 0]
    jax.tree.map(np.testing.assert_array_equal, (grads.to_dense(), *rest), expected)
