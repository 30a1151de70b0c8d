"""The rewritten loss means what the user's does, in more than its first derivative."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify
from jax.experimental import pallas as pl
from jax.sharding import PartitionSpec as P

import jaxops
from harness import close, normal, same_bits, trees_close
from losses import IDS, TABLE, compare, densified, is_sparse, random_loss, score
from passes import first_by_default


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.exhaustive
def test_hessian_vector_products_of_random_losses(seed):
    rng = np.random.default_rng(100 + seed)
    loss = random_loss(rng, 2, set())
    params, direction = (
        {"a": normal(rng, 6, 3), "b": normal(rng, 6, 3), "scale": np.float32(0.7)} for _ in range(2)
    )

    def derivatives(module, params, direction):
        both = module.value_and_grad(loss)
        return jax.jvp(lambda p: densified(both(p, jnp.abs(IDS) % 6)), (params,), (direction,))

    compared = jax.jit(lambda *args: (derivatives(jaxops, *args), derivatives(jax, *args)))
    trees_close(*compared(params, direction), 2e-3)


@pytest.mark.parametrize(
    "lookup", first_by_default([lambda t, i: t[i], lambda t, i: jaxops.embedding(i, t)])
)
def test_second_derivative_through_a_stop_gradient_for_some_examples(lookup):
    def loss(table):
        def read(trainable, i):
            return lookup(jnp.where(trainable, table, lax.stop_gradient(table)), i).sum()

        return jax.vmap(read)(jnp.array([True, False]), jnp.array([[0], [1]])).prod()

    gradient = jaxops.grad(loss, sparse=True)
    g, dot = jax.jvp(lambda t: gradient(t).to_dense(), (jnp.array([2.0, 3]),), (jnp.ones(2),))
    trees_close((g, dot), (np.r_[3, 0], np.r_[0, 0]))


def test_a_fill_value_that_only_the_cast_table_holds():
    def loss(table):
        return jnp.take(table.astype("float32"), jnp.array([9, 1]), 0, fill_value=-1e9).min(1).sum()

    assert is_sparse(compare(loss, jnp.float16(TABLE)))


@pytest.mark.parametrize("mode", first_by_default(["max", "sum", "mean"]))
def test_a_bag_pools_the_cast_rows_and_casts_no_others(mode):
    def loss(table, ids):
        def pool(ids):
            narrow = table.astype(jnp.bfloat16)
            return jaxops.embedding_bag(ids, narrow, [0, 2, 4], mode=mode, padding_idx=3)

        return jnp.float32(jax.vmap(pool)(ids)).sum()

    # In bfloat16 the first two rows tie, so the first is the maximum.
    table, ids = jnp.array([1, 1.001, 5, 9, 0]), np.array([[0, 1, 3, 2], [1, 0, -1, -1]])
    assert is_sparse(compare(loss, table, ids))
    assert "bf16[5]" in str(jax.make_jaxpr(loss)(table, ids))
    assert "bf16[5]" not in str(jax.make_jaxpr(jaxops.grad(loss))(table, ids))


@pytest.mark.parametrize("dtype", first_by_default(["float32", "complex64"]))
def test_the_sign_of_zero(dtype):
    table = -jnp.zeros(2, dtype)
    _, rows = jaxops.grad(lambda t: (t[IDS[1:2]].real.sum(), t[IDS[1:2]] * 1), has_aux=True)(table)
    same_bits(rows, table[:1] * 1)
    value, _ = jaxops.value_and_grad(lambda t: 1 / t[IDS[1:2]].real[0])(table)
    assert value == -np.inf


def test_platform_dependent_keeps_its_platforms():
    def elsewhere(table):  # a kernel that does not lower on a CPU
        def copy(row, out):
            out[...] = row[...]

        row = table[jnp.array([1])]
        kernel = pl.pallas_call(copy, jax.ShapeDtypeStruct((1,), "float32"))
        return (row * kernel(lax.stop_gradient(row))).sum()

    def loss(table):
        return lax.platform_dependent(table, tpu=elsewhere, default=lambda t: t[IDS[6:7]].sum())

    close(jax.jit(jaxops.grad(loss, sparse=True))(jnp.ones(3)).to_dense(), [0, 0, 1])


@pytest.mark.parametrize("read", [lambda t, i: t[i], lambda t, i: jnp.take(t, i, 0)])
def test_checkify_sees_a_bad_index_as_under_jax_grad(read):
    def failure(module, ids):
        gradient = module.grad(lambda t, i: read(t, i).sum())
        error, _ = jax.jit(checkify.checkify(gradient, checkify.index_checks))(TABLE, ids)
        return error.get()

    assert failure(jaxops, np.array([1, 5])) is None
    for module in (jax, jaxops):
        assert "index 9 is out of bounds" in failure(module, np.array([1, 9]))


def test_the_positional_arguments_of_jax_grad():
    g, aux = jaxops.grad(lambda t: (t[IDS[1:2]].sum(), 7), np.int64(0), True)(jnp.ones(2))
    trees_close((g.to_dense(), aux), (np.r_[1, 0], 7))
    args = jnp.array([1j, 2j]), IDS[1:2]
    value, (g, ids) = jaxops.value_and_grad(
        lambda t, i: abs(t[i]).sum(), np.arange(2), False, False, True
    )(*args)
    assert (value, g.rows.tolist(), ids.dtype) == (1, [0], jax.dtypes.float0)
    close(jaxops.grad(lambda t, i: (t[i] ** 2).sum(), 0, False, True)(*args).to_dense(), [2j, 0])


@pytest.mark.parametrize(
    "around",
    [
        lambda f: lambda t, ids: lax.scan(lambda c, i: (c + f(t, i), None), 0.0, ids)[0],
        lambda f: lambda t, ids: lax.cond(ids[0] > 0, f, lambda *_: 0.0, t, ids),
        jax.checkpoint,
    ],
    ids=["scan", "cond", "checkpoint"],
)
def test_eager_calls_compile_once(around, caplog):
    def compiles():
        caplog.clear()
        with jax.log_compiles():
            gradient(jnp.ones((9, 2)), jnp.arange(4))
        return sum("Compiling" in record.getMessage() for record in caplog.records)

    gradient = jaxops.grad(jax.jit(around(lambda t, i: jnp.sin(t[i]).sum())), sparse=True)
    assert compiles() > 0
    assert compiles() == 0


@pytest.mark.parametrize(
    "policy", [None, jax.checkpoint_policies.save_only_these_names("rows")], ids=["none", "names"]
)
def test_a_table_inside_checkpoint_stays_sparse(policy):
    def body(table, ids):
        return score(checkpoint_name(checkpoint_name(table, "table")[ids], "rows"))

    assert is_sparse(compare(jax.checkpoint(body, policy=policy), TABLE, IDS))


def in_a_scan(read):
    return lambda t, ids: lax.map(lambda scale: scale * read(t, ids), jnp.ones(1))[0]


def take_automatically(read):
    return lambda t, ids: jax.sharding.auto_axes(read, out_sharding=P("x"))(t, ids)


def reduced(table):
    return jax.reshard(table, P(None, reduced={"x"}))


MESH_READS = {
    "out_sharding": lambda t, i: t.at[i].get(out_sharding=P("x")),
    "out_sharding in scan": in_a_scan(lambda t, i: t.at[i].get(out_sharding=P("x"))),
    "auto_axes, as in nnx.Embed": take_automatically(lambda t, i: jnp.take(t, i, 0)),
    "scan in auto_axes": take_automatically(in_a_scan(lambda t, i: t[i])),
    "cond in auto_axes": take_automatically(
        lambda t, i: lax.cond(i.sum() > 0, lambda: t[i], lambda: t[i + 1])
    ),
    "jit with shardings": lambda t, i: jax.jit(jaxops.embedding, out_shardings=P())(i, t),
    "reduced": lambda t, i: jaxops.embedding(i, reduced(t)),
    "reduced bag": lambda t, i: jaxops.embedding_bag(i[:, None], reduced(t)),
    "reduced gather": lambda t, i: reduced(t).at[i].get(out_sharding=P("x")),
}


@pytest.mark.parametrize("name", first_by_default(MESH_READS))
def test_lookups_on_an_explicit_mesh(name):
    def loss(table, ids):
        return (MESH_READS[name](table, ids) ** 2).sum() / 2

    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
        ids = jax.device_put(np.array([1, 2, 2, 3]), P("x"))
        g = jax.jit(jaxops.grad(loss, sparse=True))(jnp.arange(4.0), ids)
        close(g.to_dense(), [0, 1, 4, 3])


@pytest.mark.exhaustive
def test_jax_grad_counts_a_reduced_table_once():
    def loss(table, ids):
        return MESH_READS["reduced bag"](table, ids).sum()

    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
        ids = jax.device_put(np.array([1, 2, 2, 3]), P("x"))
        close(jax.jit(jax.grad(loss))(jnp.ones(4), ids), [0, 1, 2, 1])
