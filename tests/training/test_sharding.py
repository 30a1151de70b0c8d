"""Tables and batches over four CPU devices."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
import oracles
from benchmarks.traffic import collective_bytes
from harness import close, normal, trees_close
from jaxops import SelectedRows, optim
from passes import slow
from steps import OPTIMIZERS, step_of

KINDS = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
kinds = pytest.mark.parametrize("kind", KINDS)
# The mesh's shape, and the specs of the table and of the batch.
LAYOUTS = {
    "data": ((4, 1), P(), P("x")),
    "rows": ((4, 1), P("x"), P("x")),
    "columns": ((1, 4), P(None, "y"), P()),
    "data and model": ((2, 2), P("y"), P("x")),
    "rows and columns": ((2, 2), P("x", "y"), P()),
}
# Shards of four rows: duplicates across devices, both sides of boundaries, and padding (7). The
# third shard gets no ids.
BATCHES = np.array(
    [[0, 3, 4, 7, 3, -1, 15, 12], [3, 3, 3, 3, 3, 3, 3, 3], [4, 12, 7, 7, 5, 1, 4, 0]]
)


def make_mesh(shape, kind):
    return Mesh(np.reshape(jax.devices("cpu")[:4], shape), ("x", "y"), (KINDS[kind],) * 2)


def loss(params, ids):
    rows = jaxops.embedding(ids, params["table"], padding_idx=7)
    pairs = jnp.stack([ids, ids // 2], 1)
    bags = [jaxops.embedding_bag(pairs, params["table"], mode=mode) for mode in ("mean", "max")]
    flat = jaxops.embedding_bag(ids, params["table"], np.array([0, 3, 3, 7]), mode="sqrtn")
    return jnp.sin(rows * params["scale"] + sum(bags)).sum() + jnp.cos(flat).sum()


def simple_loss(params, ids):
    return jnp.sin(jaxops.embedding(ids, params["table"], padding_idx=7) * params["scale"]).sum()


def train(opt, loss, mesh=None, table_spec=None, batch_spec=None):
    def place(x, spec):
        return jax.device_put(x, NamedSharding(mesh, spec) if mesh else jax.devices("cpu")[0])

    table = normal(np.random.default_rng(0), 16, 4)
    params = {"table": place(table, table_spec), "scale": place(np.float32(0.5), P())}
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        state, step = opt.init(params), jaxops.make_step(loss, opt)
        first = params, state
        for ids in BATCHES:
            params, state, value = step(params, state, place(ids, batch_spec))
    with_rows = [x for x in jax.tree.leaves((first, params, state)) if x.shape[:1] == (16,)]
    assert len(with_rows) >= 2
    for x in with_rows if mesh else ():
        assert x.sharding.is_equivalent_to(NamedSharding(mesh, P(*table_spec[: x.ndim])), x.ndim)
    return params, state, value


EVERY_OPTIMIZER = OPTIMIZERS | {
    "rmsprop": optim.rmsprop(0.01, centered=True, momentum=0.5),
    "accumulate": optim.accumulate(optim.sgd(0.1, 0.9), 2),
    "densify": optax.chain(optim.densify(), optax.adam(0.1)),
    "catch up": optim.adamw(0.1, weight_decay=0.1, catch_up=True),
    "param_ema": optax.chain(optim.ftrl(0.1), optim.param_ema(0.9)),
}


@functools.cache
def on_one_device(name, loss):
    return train(EVERY_OPTIMIZER[name], loss)


def by_default(names, *quick):
    """Each name on each kind of mesh. All but the ``quick`` pairs are exhaustive."""
    pairs = [(name, kind) for name in names for kind in KINDS]
    return [pair if pair in quick else slow(*pair) for pair in pairs]


@pytest.mark.parametrize(
    ("layout", "kind"), by_default(LAYOUTS, ("rows", "auto"), ("data and model", "explicit"))
)
def test_every_layout_equals_one_device(layout, kind):
    shape, *specs = LAYOUTS[layout]
    result = train(OPTIMIZERS["adam"], loss, make_mesh(shape, kind), *specs)
    trees_close(result, on_one_device("adam", loss), 1e-4)


@pytest.mark.parametrize(
    ("name", "kind"), by_default(EVERY_OPTIMIZER, ("adam", "auto"), ("catch up", "explicit"))
)
def test_every_optimizer_equals_one_device(name, kind):
    result = train(EVERY_OPTIMIZER[name], simple_loss, make_mesh((2, 2), kind), P("x", "y"), P("x"))
    trees_close(result, on_one_device(name, simple_loss), 1e-4)


@pytest.mark.parametrize("name", ["adam", "accumulate"])
def test_an_explicit_mesh_need_not_be_set(name, monkeypatch):
    monkeypatch.setattr(jax, "set_mesh", contextlib.nullcontext)
    result = train(
        EVERY_OPTIMIZER[name], simple_loss, make_mesh((2, 2), "explicit"), P("y"), P("x")
    )
    trees_close(result, on_one_device(name, simple_loss), 1e-4)


def test_a_height_that_the_mesh_does_not_divide_works_inside_jit():
    by_rows = NamedSharding(make_mesh((4, 1), "auto"), P("x"))
    params = {"table": normal(np.random.default_rng(0), 10, 4), "scale": np.float32(0.5)}
    opt, ids = OPTIMIZERS["adam"], np.array([0, 2, 3, 9, 9, 8])

    def step(params):
        return step_of(opt, simple_loss)(params, opt.init(params), ids)

    def sharded_step(params):
        return step(params | {"table": jax.lax.with_sharding_constraint(params["table"], by_rows)})

    trees_close(jax.jit(sharded_step)(params), jax.jit(step)(params))


@pytest.mark.slow
def test_kernels_run_on_each_shard():
    with jaxops.backend("interpret"):
        result = train(OPTIMIZERS["adam"], loss, make_mesh((4, 1), "explicit"), P("x"), P("x"))
    trees_close(result, on_one_device("adam", loss), 1e-4)


@kinds
def test_ids_past_a_sharded_table_read_nan(kind):
    table = jax.device_put(np.arange(8.0), NamedSharding(make_mesh((4, 1), kind), P("x")))
    close(jaxops.embedding(jnp.array([7, 8, -1, 99]), table), [7, np.nan, 0, np.nan])


def compiled_step(opt, mesh, table_spec, batch_spec, height, loss):
    def like(shape, dtype, spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    params = {"table": like((height, 16), "float32", table_spec), "scale": like((), "float32", P())}
    ids, step = like((64,), "int32", batch_spec), jaxops.make_step(loss, opt)
    with jax.set_mesh(mesh):
        state = jax.eval_shape(lambda p, i: step(p, opt.init(p), i)[1], params, ids)
        state = jax.tree.map(
            lambda x: like(x.shape, x.dtype, P(*table_spec[: x.ndim])) if height in x.shape else x,
            state,
        )
        return step.lower(params, state, ids).compile()


def indexing_loss(params, ids):
    return jnp.sin(params["table"][ids] * params["scale"]).sum()


@pytest.mark.parametrize(
    ("layout", "kind", "name", "loss"),
    [
        *(slow(layout, kind, "adam", loss) for layout in LAYOUTS for kind in KINDS),
        *((layout, "auto", "sgd", indexing_loss) for layout in ("data", "rows")),
        *(("rows", kind, "accumulate", simple_loss) for kind in KINDS),
        *(slow("rows", kind, "catch up", simple_loss) for kind in KINDS),
        ("rows and columns", "explicit", "rowwise_adagrad", simple_loss),
    ],
)
def test_traffic_and_temporaries_do_not_follow_the_height(layout, kind, name, loss):
    shape, *specs = LAYOUTS[layout]
    small, large = (
        compiled_step(EVERY_OPTIMIZER[name], make_mesh(shape, kind), *specs, height, loss)
        for height in (100_000, 1_000_000)
    )
    assert 0 < collective_bytes(small) == collective_bytes(large) < 200_000
    assert large.memory_analysis().temp_size_in_bytes < 200_000


@pytest.mark.parametrize("check_vma", [True, False])
def test_psum_exchanges_rows(check_vma):
    def total(rows):
        tree = {"sparse": SelectedRows(rows, 4, jnp.ones(2)), "dense": rows.sum()}
        summed, mean = jaxops.psum(tree, "x"), jaxops.pmean(tree, ("x",))
        return summed["sparse"].to_dense(), summed["dense"], mean["sparse"].to_dense()

    mesh = Mesh(jax.devices("cpu")[:2], "x")
    mapped = jax.shard_map(total, mesh=mesh, in_specs=P("x"), out_specs=P(), check_vma=check_vma)
    trees_close(
        jax.jit(mapped)(np.array([0, 2, 2, 3])), (np.r_[1, 0, 2, 1], 7, np.r_[0.5, 0, 1, 0.5])
    )


@pytest.mark.parametrize("check_vma", [True, False])
def test_grad_in_shard_map_sums_where_jax_grad_does(check_vma):
    def gradients(params, ids):
        ours = jaxops.pmean(jaxops.grad(simple_loss)(params, ids), "x")
        return ours | {"table": ours["table"].to_dense()}, jax.lax.pmean(
            jax.grad(simple_loss)(params, ids), "x"
        )

    mesh, specs = make_mesh((4, 1), "auto"), (P(), P("x"))
    mapped = jax.shard_map(gradients, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=check_vma)
    params = {"table": normal(np.random.default_rng(0), 16, 4), "scale": np.float32(0.5)}
    trees_close(*jax.jit(mapped)(params, BATCHES[0]))


@pytest.mark.parametrize("name", ["adam", "rowwise_adagrad", "accumulate"])
def test_a_data_parallel_step_in_shard_map(name):
    opt, mesh = EVERY_OPTIMIZER[name], make_mesh((4, 1), "auto")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P("x")), out_specs=P())
    def step(params, state, ids):
        grads = jaxops.grad(simple_loss)(jax.lax.pcast(params, "x", to="varying"), ids)
        updates, state = opt.update(jaxops.psum(grads, "x"), state, params)
        return optax.apply_updates(params, updates), state

    params = {"table": normal(np.random.default_rng(0), 16, 4), "scale": np.float32(0.5)}
    state = opt.init(params)
    for ids in BATCHES:
        params, state = step(params, state, ids)
    trees_close((params, state), on_one_device(name, simple_loss)[:2], 1e-4)


@kinds
def test_other_operators_keep_the_sharding_and_add_no_collective(kind):
    sharding = NamedSharding(make_mesh((4, 1), kind), P("x"))
    x = normal(np.random.default_rng(0), 8, 61)
    codes, dictionary = (x * 30).astype(np.int8), np.arange(128, dtype=np.float32)
    calls = [
        (jaxops.share_data, x, x),
        (
            lambda c: jaxops.dequantize_log(c, dictionary),
            codes,
            oracles.dequantize(codes, dictionary),
        ),
        (lambda x: jaxops.setitem(x, (..., jnp.array(3)), 2), x, oracles.assign(x, (..., 3), 2)),
    ]
    for index in np.s_[:, 2:9], np.s_[:, ::-2], np.s_[:, 1::29]:
        expected = oracles.assign(x, index, x[:, 4:5])
        calls.append((lambda x, i=index: jaxops.setitem(x, i, x[:, 4:5]), x, expected))
    for fun, given, expected in calls:
        given = jax.device_put(given, sharding)
        compiled = jax.jit(fun).lower(given).compile()
        assert collective_bytes(compiled) == 0
        assert compiled(given).sharding.is_equivalent_to(sharding, 2)
        close(compiled(given), expected)
    across = jaxops.setitem(jax.device_put(x, sharding), np.s_[1::3], 0)
    close(across, oracles.assign(x, np.s_[1::3], 0))


@pytest.mark.slow
@kinds
def test_plain_jax_grad_of_a_sharded_table(kind):
    mesh = make_mesh((4, 1), kind)
    params = {"table": normal(np.random.default_rng(0), 16, 4), "scale": np.float32(0.5)}
    expected = jax.jit(jax.grad(loss))(params, BATCHES[0])
    with jax.set_mesh(mesh):
        placed = jax.device_put((params, BATCHES[0]), ({"table": P("x"), "scale": P()}, P("x")))
        trees_close(jax.jit(jax.grad(loss))(*placed), expected)


@kinds
def test_the_shards_of_a_bag_are_summed_before_they_are_rounded(kind):
    by_rows = NamedSharding(make_mesh((4, 1), kind), P("x"))
    table = jax.device_put(np.float16([4e4, 4e4, -4e4, -4e4, 1, 0, 0, 0]), by_rows)
    close(jaxops.embedding_bag(np.array([[0, 1, 2, 3, 4]]), table), [1])
    close(jaxops.embedding_bag(jnp.array([[4, 8], [4, -1]]), table, mode="mean"), [np.nan, 1])


def test_a_bfloat16_table_on_an_automatic_mesh_is_not_widened():
    mesh, opt = make_mesh((4, 1), "auto"), OPTIMIZERS["adam"]

    def placed(x):
        sharding = NamedSharding(mesh, P("x") if x.ndim else P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    table, ids = jax.ShapeDtypeStruct((10**6, 64), jnp.bfloat16), jnp.zeros(256, int)
    step = jax.jit(step_of(opt, lambda t, i: jnp.sin(t[i]).sum()), donate_argnums=(0, 1))
    with jax.set_mesh(mesh):
        args = jax.tree.map(placed, (table, jax.eval_shape(opt.init, table), ids))
        assert step.lower(*args).compile().memory_analysis().temp_size_in_bytes < 3.2e6


def test_jax_grad_of_a_lookup_in_a_reduced_table():
    def loss(table, ids):
        return jaxops.embedding(ids, jax.reshard(table, P(None, reduced={"x"}))).sum()

    with jax.set_mesh(make_mesh((4, 1), "explicit")):
        ids = jax.device_put(np.array([1, 2, 2, 3]), P("x"))
        close(jax.jit(jax.grad(loss))(jnp.ones(4), ids), [0, 1, 2, 1])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_guarded_update_of_split_rows(dtype):
    opt = optax.apply_if_finite(optim.sgd(0.5, 0.5, catch_up=True), 3)
    step = jaxops.make_step(lambda t, ids, w: (jaxops.embedding(ids, t) * w).sum(), opt)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
        table, ids = jax.device_put((jnp.ones(8, dtype), jnp.array([7, 0, 7, 2])), jax.P("x"))
        state = opt.init(table)
        for weight in (1.0, np.nan):
            table, state, _ = step(table, state, ids, weight)
    assert table.tolist() == [0.5, 1, 0.5, 1, 1, 1, 1, 0]
