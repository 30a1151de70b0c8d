"""`explain_step` finds each fault at its line, and each remedy clears the report."""

import functools
import inspect
import os
import subprocess
import sys
import warnings

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax import lax
from jax.extend import source_info_util
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from harness import same_bits
from jaxops._jax.versions import CPU_WIDENS_BFLOAT16_SCATTER

HEIGHT, WIDTH = 4000, 8
IDS = np.arange(16, dtype=np.int32)
TABLE = "args[0]['table']"
SGD, ADAM = jaxops.optim.sgd(0.1), jaxops.optim.adam(0.1)
MOMENTUM = jaxops.optim.sgd(0.1, momentum=0.9, catch_up=True)
CAUGHT_UP = jaxops.optim.adamw(0.1, catch_up=True)
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def like(*shape, dtype="float32", **options):
    return jax.ShapeDtypeStruct(shape, dtype, **options)


# The kernel is large, and has the table's shape.
PARAMS = {"table": like(HEIGHT, WIDTH), "kernel": like(HEIGHT, WIDTH)}
GRADS = PARAMS | {"table": jaxops.SelectedRows(IDS, HEIGHT, np.ones((len(IDS), WIDTH), np.float32))}


def head(params, rows):
    x = jax.nn.relu(jax.nn.standardize(rows.reshape(-1, WIDTH)))
    x *= jax.random.bernoulli(jax.random.key(0, impl="rbg"), 0.9, x.shape) / 0.9
    logits = x @ params["kernel"].T
    return optax.softmax_cross_entropy_with_integer_labels(
        logits, jnp.zeros(len(logits), int)
    ).sum()


def loss(params, ids):
    return head(params, params["table"][ids])  # the lookup


def train(params, state, ids, *, loss=loss, opt=SGD, grad=jaxops.grad):
    updates, state = opt.update(grad(loss)(params, ids), state, params)
    return optax.apply_updates(params, updates), state


def explain(step, opt=SGD, params=PARAMS, donate=(0, 1)):
    return explain_jitted(jax.jit(step, donate_argnums=donate), opt, params)


def explain_jitted(step, opt, params=PARAMS):
    return jaxops.explain_step(step, min_bytes=10_000)(
        params, jax.eval_shape(opt.init, params), IDS
    )


def kinds(report):
    return {x.path: [finding.kind for finding in x.findings] for x in report if not x.ok}


def line_of(finding):
    path, number = finding.source.rsplit(":", 1)
    assert path == __file__
    return inspect.getsource(inspect.getmodule(line_of)).splitlines()[int(number) - 1]


def only_finding(report, path=TABLE):
    ((finding,),) = (x.findings for x in report if x.path == path)
    assert not report.ok
    return finding


@pytest.mark.parametrize(
    "opt",
    [
        ADAM,
        exhaustive(optax.chain(jaxops.optim.clip_by_global_norm(1.0), jaxops.optim.adamw(0.1))),
        exhaustive(jaxops.optim.accumulate(ADAM, 2, like=GRADS)),
        exhaustive(CAUGHT_UP),
    ],
)
def test_make_step_is_ok_beside_dense_weights(opt):
    report = explain_jitted(jaxops.make_step(loss, opt), opt)
    assert report.ok
    assert sum("table" in x.path for x in report) > 1
    for entry in report:
        expected = ("batch", True) if "table" in entry.path else ("whole", False)
        assert (entry.cost, entry.is_table) == expected


def test_what_is_not_donated():
    step = functools.partial(train, opt=ADAM)
    report = explain(step, ADAM, donate=0)
    assert kinds(report) == {f"args[1][0].{x}['table']": ["not donated"] for x in ("mu", "nu")}
    assert "donate_argnums=(0, 1)" in only_finding(report, "args[1][0].mu['table']").remedy


def test_keywords_and_static_arguments():
    def step(mode, *, table, ids):
        return table.at[ids].add(len(mode))

    def report(**options):
        jitted = jax.jit(step, static_argnums=0, **options)
        return jaxops.explain_step(jitted)("fast", table=PARAMS["table"], ids=IDS)

    finding = only_finding(report(), "kwargs['table']")
    assert "donate_argnames=('table',)" in finding.remedy
    assert "def step" in line_of(finding)
    assert report(donate_argnames=("table",)).ok


def test_a_table_that_is_only_read_needs_no_donation():
    assert [x.cost for x in jaxops.explain_step(jax.jit(loss))(PARAMS, IDS)] == ["batch"]
    returned = jax.jit(lambda params, ids: (params, loss(params, ids)))
    assert only_finding(jaxops.explain_step(returned)(PARAMS, IDS)).kind == "not donated"


def test_the_gradient_of_jax_is_dense():
    opt = optax.adam(0.1)
    report = explain(functools.partial(train, opt=opt, grad=jax.grad), opt)
    paths = [TABLE, "args[1][0].mu['table']", "args[1][0].nu['table']"]
    assert kinds(report) == {path: ["dense gradient"] for path in paths}
    assert line_of(only_finding(report)).endswith("# the lookup")
    assert "jaxops.value_and_grad" in only_finding(report).remedy


def penalised(params, ids):
    penalty = (params["table"] ** 2).sum()  # here
    return loss(params, ids) + penalty


def tied(params, ids):
    rows = params["table"][ids]
    return jax.nn.logsumexp(jnp.einsum("bd,vd->bv", rows, params["table"]))  # here


def sampled_and_penalised(params, ids):
    rows = params["table"][ids]
    return jax.nn.logsumexp(rows @ params["table"][ids + 7].T) + (rows**2).sum()


@pytest.mark.parametrize("fun", [penalised, tied])
def test_a_dense_use_in_the_loss(fun):
    finding = only_finding(explain(functools.partial(train, loss=fun)))
    assert (finding.kind, line_of(finding)[-6:]) == ("dense gradient", "# here")
    assert "only the rows that are looked up" in finding.remedy


@pytest.mark.parametrize("work", ["normalised", exhaustive("projected"), exhaustive("zeroed")])
def test_work_before_the_lookup_in_the_loss(work):
    def scaled(params, ids):
        table = params["table"]
        results = {
            "normalised": table / jnp.linalg.norm(table, axis=1, keepdims=True),  # here
            "projected": table @ jnp.tri(WIDTH),  # here
            "zeroed": table.at[0].set(0),  # here
        }
        return head(params, results[work][ids])

    finding = only_finding(explain_jitted(jaxops.make_step(scaled, SGD), SGD))
    assert (finding.kind, line_of(finding)[-6:]) == ("dense gradient", "# here")
    assert "sparse=True" in finding.remedy
    sparse = {"table": True, "kernel": "auto"}
    assert explain_jitted(jaxops.make_step(scaled, SGD, sparse=sparse), SGD).ok


@pytest.mark.parametrize(
    "opt",
    [
        MOMENTUM,
        exhaustive(jaxops.optim.accumulate(MOMENTUM, 2, like=GRADS)),
    ],
)
def test_a_stale_read(opt):
    def step(params, state, ids):
        params, state = jaxops.optim.catch_up(params, state, jaxops.rows_read(loss)(params, ids))
        return train(params, state, ids, opt=opt)

    report = explain(functools.partial(train, opt=opt), opt)
    assert kinds(report) == {TABLE: ["stale read"]}
    assert line_of(only_finding(report)).endswith("# the lookup")
    assert all(x.cost == "batch" for x in report if x.is_table)
    assert repr(report).startswith("stale: ")
    assert explain(step, opt).ok


def test_our_own_work_is_known_without_tracebacks():
    here = jax.make_jaxpr(jnp.sin)(1.0).eqns[0].source_info.traceback

    def doubled(params, ids):
        return head(params, (2 * params["table"])[ids])

    def explain_with_one_traceback(opt, **options):
        def step(*args):
            with source_info_util.user_context(here):
                return train(*args, opt=opt, **options)

        return explain(step, opt)

    assert kinds(explain_with_one_traceback(MOMENTUM)) == {TABLE: ["stale read"]}
    assert "sparse=True" in only_finding(explain_with_one_traceback(SGD, loss=doubled)).remedy


@pytest.mark.exhaustive
def test_only_the_table_that_lags_is_read_stale():
    def both(params, ids):
        return (params["table"][ids] * params["kernel"][ids]).sum()

    opt = optax.partition({"table": MOMENTUM, "kernel": SGD}, {x: x for x in PARAMS})
    report = explain(functools.partial(train, loss=both, opt=opt), opt)
    assert kinds(report) == {TABLE: ["stale read"]}


def test_catching_up_every_row_in_every_step():
    def step(params, state, ids):
        return train(*jaxops.optim.catch_up(params, state), ids, opt=MOMENTUM)  # here

    report = explain(step, MOMENTUM)
    assert {kind for own in kinds(report).values() for kind in own} == {"full catch-up"}
    assert line_of(only_finding(report)).endswith("# here")


def test_a_densified_gradient():
    def dense(fun):
        return lambda p, ids: (g := jaxops.grad(fun)(p, ids)) | {"table": g["table"].to_dense()}

    finding = only_finding(explain(functools.partial(train, grad=dense)))
    assert "to_dense()" in finding.remedy
    assert "to_dense()" in line_of(finding)
    opt = optax.chain(jaxops.optim.densify(), optax.adam(0.1))
    assert list(kinds(explain(functools.partial(train, opt=opt), opt)).values()) == 3 * [
        ["dense gradient"]
    ]


def with_norm(params, state, ids):
    params, state = train(params, state, ids)
    return params, state, optax.tree.norm(params)  # here


def with_where(params, state, ids):
    new, state = train(params, state, ids)
    return jax.tree.map(lambda a, b: jnp.where(ids[0] > 0, a, b), new, params), state  # here


def with_decay(params, state, ids):
    params, state = train(params, state, ids)
    return params | {"table": params["table"] * 0.99}, state  # here


def with_scores(params, state, ids):
    params, state = train(params, state, ids)
    return params, state, jnp.einsum("d,vd->v", jnp.ones(WIDTH), params["table"]).argmax()  # here


def with_sort(params, state, ids):
    params, state = train(params, state, ids)
    return params, state, lax.top_k(params["table"].T, 3)[0]  # here


def with_normalised_rows(params, state, ids):
    params, state = train(params, state, ids)
    return params, state, jax.nn.softmax(params["table"])[ids]  # here


PASSES = {
    "norm": with_norm,
    "where": with_where,
    "rewritten": with_decay,
    "product": with_scores,
    "passed over": with_sort,
    "before lookup": with_normalised_rows,
}


@pytest.mark.parametrize("kind", PASSES)
def test_a_pass_over_the_table(kind):
    report = explain(PASSES[kind])
    assert kinds(report) == {TABLE: [kind]}
    assert line_of(only_finding(report)).endswith("# here")


def with_norms_of_rows_and_gradient(params, state, ids):
    def with_rows(params):
        return sampled_and_penalised(params, ids), params["table"][ids + 1]

    grads, rows = jaxops.grad(with_rows, has_aux=True)(params)
    updates, state = SGD.update(grads, state)
    updates = jaxops.tree.map(lambda x: jnp.where(ids[0] > 0, x, 0), updates)
    params = optax.apply_updates(params, updates)
    after = jax.nn.softmax(params["table"][ids])
    return params, state, jnp.linalg.norm(rows), jaxops.optim.global_norm(grads), after


def test_the_remedies_for_passes_and_late_reads():
    assert explain(with_norms_of_rows_and_gradient).ok


@pytest.mark.parametrize(
    "opt",
    [
        optax.apply_if_finite(SGD, 3),
        exhaustive(jaxops.optim.lazy(optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1)))),
    ],
)
def test_the_remedies_in_the_optimizer(opt):
    assert explain(functools.partial(train, opt=opt), opt).ok


def test_a_norm_between_steps():
    step = jaxops.make_step(loss, SGD)
    params = {name: jax.random.normal(jax.random.key(0), x.shape) for name, x in PARAMS.items()}
    state = SGD.init(params)
    assert jaxops.explain_step(step)(params, state, IDS).ok
    for _ in range(2):
        address = params["table"].unsafe_buffer_pointer()
        params, state, _ = step(params, state, IDS)
        assert jnp.linalg.norm(params["table"]) > 0
        assert params["table"].unsafe_buffer_pointer() == address


def test_an_average():
    def step(params, average, ids):
        params, _ = train(params, SGD.init(params), ids)
        return params, optax.incremental_update(params, average, 0.01)  # here

    report = jaxops.explain_step(jax.jit(step, donate_argnums=(0, 1)))(PARAMS, PARAMS, IDS)
    assert kinds(report) == {TABLE: ["average"], "args[1]['table']": ["average"]}
    assert line_of(only_finding(report)).endswith("# here")
    assert "jaxops.optim.param_ema" in only_finding(report).remedy
    opt = optax.chain(SGD, jaxops.optim.param_ema(0.99))
    assert explain(functools.partial(train, opt=opt), opt).ok


def test_work_that_xla_fuses_into_the_lookup_or_drops_is_free():
    def step(table, ids):
        jnp.linalg.norm(table)
        return (table * 2)[ids]

    assert [x.cost for x in jaxops.explain_step(jax.jit(step))(PARAMS["table"], IDS)] == ["batch"]


def checked_against_xla(step, *args):
    """The report, which must find a fault just if the compiled program has a copy of a table."""
    jitted = jax.jit(step, donate_argnums=(0, 1))
    report = jaxops.explain_step(jitted)(*args)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        text = jitted.lower(*args).compile().as_text()
    assert report.ok != (f"f32[{HEIGHT},{WIDTH}]{{1,0}} copy(" in text)
    return report


def test_a_read_that_the_update_does_not_wait_for():
    def step(other, table, ids):
        new = table.at[ids].add(1)
        change = new[ids] - table[ids]  # here
        return other.at[ids].add(1), new, change

    report = checked_against_xla(step, PARAMS["table"], PARAMS["table"], IDS)
    assert kinds(report) == {"args[1]": ["copied"]}
    assert line_of(only_finding(report, "args[1]")).endswith("# here")


def test_results_in_another_order():
    def step(a, b, ids):
        return b.at[ids].add(1), a.at[ids].add(2)

    args = PARAMS["table"], PARAMS["table"], IDS
    findings = [x for entry in checked_against_xla(step, *args) for x in entry.findings]
    assert {(x.kind, "in the order" in x.remedy) for x in findings} == {("copied", True)}
    assert jaxops.explain_step(jax.jit(lambda *xs: step(*xs)[::-1], donate_argnums=(0, 1)))(
        *args
    ).ok


def test_a_table_that_is_returned_twice():
    def step(table, ids):
        return table.at[ids].add(1), table

    report = checked_against_xla(lambda _, *xs: step(*xs), 0.0, like(HEIGHT, WIDTH), IDS)
    assert "Return it once" in only_finding(report, "args[1]").remedy
    assert jaxops.explain_step(jax.jit(lambda *xs: step(*xs)[0], donate_argnums=0))(
        like(HEIGHT, WIDTH), IDS
    ).ok


def test_an_update_in_each_branch_of_a_cond():
    def step(_, table, ids):
        branches = (lambda t, n=n: t.at[ids + n].add(1) for n in (0, 1))
        return lax.cond(ids[0] > 0, *branches, table)  # here

    (entry,) = checked_against_xla(step, 0.0, like(HEIGHT, WIDTH), IDS)
    for finding in entry.findings:  # The newest XLA needs no copy.
        assert ("cond" in finding.reason, line_of(finding)[-6:]) == (True, "# here")


@pytest.mark.exhaustive
def test_the_native_kernels_write_to_a_part_of_a_bfloat16_table():
    pytest.importorskip("llvmlite")
    params = PARAMS | {"table": like(HEIGHT, WIDTH, dtype="bfloat16")}
    with jax.default_device(jax.devices("cpu")[0]):
        assert explain_jitted(jaxops.make_step(loss, ADAM), ADAM, params).ok
        with jaxops.backend("xla"):
            report = explain_jitted(jaxops.make_step(loss, ADAM), ADAM, params)
    assert report.ok != CPU_WIDENS_BFLOAT16_SCATTER
    assert all("native kernels" in x.remedy for entry in report for x in entry.findings)


def test_a_dtype_that_xla_cannot_write_in_part():
    def report(dtype):
        step = jax.jit(lambda table, ids: table.at[ids].add(1), donate_argnums=0)
        with jax.default_device(jax.devices("cpu")[0]):
            return jaxops.explain_step(step)(like(HEIGHT, WIDTH, dtype=dtype), IDS)

    assert "float16" in only_finding(report(jnp.float8_e4m3fn), "args[0]").remedy
    assert report(jnp.float16).ok
    assert report(jnp.float32).ok
    assert report(jnp.bfloat16).ok != CPU_WIDENS_BFLOAT16_SCATTER


def custom_jvp(fun):
    wrapped = jax.custom_jvp(fun)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(fun, primals, tangents))
    return wrapped


def custom_vjp(fun):
    wrapped = jax.custom_vjp(fun)
    wrapped.defvjp(lambda *xs: jax.vjp(fun, *xs), lambda pull, ct: pull(ct))
    return wrapped


def sharded(fun):
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    return jax.shard_map(fun, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"), check_vma=False)


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "custom_jvp": custom_jvp,
    "custom_vjp": custom_vjp,
    "scan": lambda f: lambda t, i: lax.scan(lambda t, i: (f(t, i), None), t, i.reshape(2, -1))[0],
    "while": lambda f: lambda t, i: lax.fori_loop(0, i[3], lambda n, t: f(t, i + n), t),
    "cond": lambda f: lambda t, i: lax.cond(i[0] > 0, f, lambda t, i: t, t, i),
    "shard_map": sharded,
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_values_are_followed_through_calls_and_control_flow(name):
    def good(table, ids):
        return table.at[ids].add(1)

    def bad(table, ids):
        return table.at[ids].add(jnp.abs(table).max())  # here

    table = PARAMS["table"]
    if name == "shard_map":
        mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
        table = like(HEIGHT, WIDTH, sharding=NamedSharding(mesh, P("x")))
    passes, fails = (
        jaxops.explain_step(jax.jit(WRAPPERS[name](f), donate_argnums=0))(table, IDS)
        for f in (good, bad)
    )
    assert [(x.is_table, x.cost) for x in passes] == [(True, "batch")]
    finding = only_finding(fails, "args[0]")
    assert (finding.kind, line_of(finding)[-6:]) == ("norm", "# here")


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_table(kind):
    def step(table, ids, spec):
        table -= jaxops.grad(lambda t: (jaxops.embedding(ids, t) ** 2).sum())(table)
        return place(table, NamedSharding(mesh, spec))

    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))
    place = jax.reshard if kind is AxisType.Explicit else lax.with_sharding_constraint
    report = jaxops.explain_step(jax.jit(step, donate_argnums=0, static_argnums=2))
    table = like(HEIGHT, WIDTH, sharding=NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        assert [x.cost for x in report(table, IDS, P("x"))] == ["batch"]
        assert only_finding(report(table, IDS, P()), "args[0]").kind == "gathered"


def test_what_is_not_a_table():
    def model(params, x, picked, labels):
        x = x + params["positions"][jnp.arange(len(x))]
        x = lax.fori_loop(0, 3, lambda i, x: x + jnp.tanh(x @ params["layers"][i]), x)
        return -jax.nn.log_softmax(x)[jnp.arange(len(x)), labels][picked].sum()

    def step(params, x, picked, labels):
        grads = jax.grad(model)(params, x, picked, labels)
        return jax.tree.map(jnp.subtract, params, grads)

    args = {"positions": like(512, 512), "layers": like(3, 512, 512)}, like(512, 512)
    report = jaxops.explain_step(jax.jit(step))(*args, IDS, like(512, dtype="int32"))
    assert report.ok
    assert [(x.is_table, x.cost) for x in report] == 3 * [(False, "whole")]


def test_which_arrays_are_large():
    def paths(tables, **options):
        step = jax.jit(lambda tables, ids: [t.at[ids].add(1) for t in tables])
        return [x.path for x in jaxops.explain_step(step, **options)(tables, IDS)]

    assert paths([like(100, 2)]) == ["args[0][0]"]
    assert paths([like(100, 2), like(10**8, 2), like(10**6, 2)]) == ["args[0][1]", "args[0][2]"]
    assert paths([like(100, 2)], min_bytes=1000) == []


class Linen(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.Dropout(0.1, deterministic=False)(nn.Embed(HEIGHT, WIDTH)(ids))
        return nn.Dense(1)(nn.relu(nn.LayerNorm()(x))).sum()


@pytest.mark.exhaustive
def test_a_linen_train_state():
    def report(grad, tx, **options):
        def step(state, ids, key):
            def loss(params):
                return state.apply_fn({"params": params}, ids, rngs={"dropout": key})

            return state.apply_gradients(grads=grad(loss)(state.params))

        def create():
            params = Linen().init(jax.random.key(0), IDS)["params"]
            return TrainState.create(apply_fn=Linen().apply, params=params, tx=tx)

        explained = jaxops.explain_step(jax.jit(step, **options))
        return explained(jax.eval_shape(create), IDS, jax.random.key(0))

    slow = report(jax.grad, optax.sgd(0.1))
    assert kinds(slow) == {
        "args[0].params['Embed_0']['embedding']": ["not donated", "dense gradient"]
    }
    assert "nn.Embed" in line_of(slow[0].findings[1])
    assert report(jaxops.grad, SGD, donate_argnums=(0,)).ok


def test_equinox():
    def loss(model, ids):
        embedding, mlp = model
        return jax.vmap(lambda i: mlp(embedding(i)))(ids).sum()

    def step(model, ids, is_sparse):
        _, grads = (jaxops.eqx if is_sparse else eqx).filter_value_and_grad(loss)(model, ids)
        return jaxops.apply_updates(model, grads)

    def create(key):
        return eqx.nn.Embedding(HEIGHT, WIDTH, key=key), eqx.nn.MLP(WIDTH, 1, 4, 1, key=key)

    model = eqx.filter_eval_shape(create, jax.random.key(0))
    slow = jaxops.explain_step(eqx.filter_jit(step))(model, IDS, False)
    assert kinds(slow) == {"args[0][0].weight": ["not donated", "dense gradient"]}
    assert 'donate="all"' in slow[0].findings[0].remedy
    assert "def step" in line_of(slow[0].findings[0])
    assert jaxops.explain_step(eqx.filter_jit(step, donate="all"))(model, IDS, True).ok
    made = jaxops.explain_step(jaxops.make_step(loss, SGD))(model, SGD.init(None), IDS)
    assert [(x.path, x.cost) for x in made] == [("args[0][0].weight", "batch")]


def test_nnx_is_explained_and_left_as_it_was(nnx):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(HEIGHT, WIDTH, embedding_init=nnx.initializers.ones, rngs=rngs)
            self.same = self.embed
            self.norm, self.drop = nnx.BatchNorm(WIDTH, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

        def __call__(self, ids):
            return nnx.relu(self.drop(self.norm(self.embed(ids) + self.same(ids + 1)))).sum()

    def dense_step(model, optimizer, ids):
        optimizer.update(model, nnx.grad(lambda model: model(ids))(model))

    def sparse_step(model, optimizer, ids):
        optimizer.update(model, jaxops.nnx.value_and_grad(lambda model: model(ids))(model)[1])

    model = Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)
    before = jax.tree.leaves(nnx.state((model, optimizer)))
    slow = jaxops.explain_step(functools.partial(nnx.jit(dense_step), model))(optimizer, IDS)
    assert kinds(slow) == {"args[0].embed.embedding": ["not donated", "dense gradient"]}
    fast = jaxops.explain_step(nnx.jit(sparse_step, donate_argnums=(0,)))(model, optimizer, IDS)
    assert [x.cost for x in fast] == ["batch"]
    after = jax.tree.leaves(nnx.state((model, optimizer)))
    assert all(a is b and not a.is_deleted() for a, b in zip(before, after, strict=True))


def test_nothing_runs_and_nothing_is_donated():
    calls, table = [], jnp.ones((HEIGHT, WIDTH))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(table, ids):
        jax.debug.callback(calls.append, ids)
        return table.at[ids].add(1)

    assert jaxops.explain_step(lambda table, ids: step(table, ids + 1))(table, IDS).ok
    jax.effects_barrier()
    assert not calls
    same_bits(table, np.ones((HEIGHT, WIDTH), np.float32))


def test_text_and_html():
    params = {"<table>": PARAMS["table"], "other": PARAMS["table"]}
    step = jax.jit(lambda params, ids: {k: x.at[ids].add(1) for k, x in params.items()})
    report = jaxops.explain_step(step)(params, IDS)
    text, html = repr(report), report._repr_html_()
    assert text.splitlines()[:3] == [
        "slow: the step costs the whole of 2 arrays (256 kB)",
        "  args[0]['<table>']  float32[4000, 8]  128 kB  whole: not donated [1]",
        "  args[0]['other']    float32[4000, 8]  128 kB  whole: not donated [1]",
    ]
    assert text.count("Remedy") == html.count("Remedy") == 1
    assert "&lt;table&gt;" in html
    assert "<table>" not in html
    dense = jaxops.explain_step(jax.jit(lambda xs: sum(xs)))(5 * [like(1000, 1000)])
    assert repr(dense).splitlines()[1] == "  and 5 large arrays (20 MB) that are not tables"


@pytest.mark.parametrize("opt", [optax.sgd(0.1), optax.adam(0.1)], ids=["sgd", "adam"])
def test_a_table_whose_rows_the_gradient_never_reads(opt):
    @jax.jit(donate_argnums=(0, 1))
    def step(table, state, ids):
        updates, state = opt.update(jax.grad(lambda t: t[ids].sum())(table), state)
        return optax.apply_updates(table, updates), state

    table = PARAMS["table"]
    assert "dense gradient" in repr(jaxops.explain_step(step)(table, opt.init(table), IDS))


@pytest.mark.slow
def test_a_notebook_is_told_the_cell(tmp_path):
    cells = [
        "import jax, jaxops\ndef loss(t):\n    return (t**2).sum() + t[jax.numpy.arange(9)].sum()",
        "table = jax.numpy.ones((10**5, 8))\nstep = jax.jit(lambda t: t - jaxops.grad(loss)(t))",
        "print(jaxops.explain_step(step)(table))",
    ]
    script = f"""
from IPython import InteractiveShell
for cell in {cells}:
    InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
"""
    env = os.environ | {"IPYTHONDIR": str(tmp_path)}
    text = subprocess.check_output([sys.executable, "-c", script], text=True, env=env)
    assert "not donated, at Cell In[2]:2" in text
    assert "dense gradient, at Cell In[1]:3" in text


def test_bad_arguments():
    with pytest.raises(TypeError, match="step must be callable, got int"):
        jaxops.explain_step(3)
    with pytest.raises(TypeError, match="min_bytes"):
        jaxops.explain_step(jax.jit(train), min_bytes="large")
    for step in (train, functools.partial(train, loss=jax.jit(loss))):
        with pytest.raises(TypeError, match=r"Wrap it in jax\.jit"):
            jaxops.explain_step(step)(PARAMS, SGD.init(PARAMS), IDS)


def test_a_large_constant_does_not_shift_the_arguments():
    weights, table = jnp.ones(50_000), jnp.ones((50_000, 32))
    opt = jaxops.optim.adam(0.1)
    step = jaxops.make_step(lambda table, ids: (table[ids].sum(1) * weights[ids]).sum(), opt)
    assert jaxops.explain_step(step)(table, opt.init(table), jnp.arange(256)).ok
