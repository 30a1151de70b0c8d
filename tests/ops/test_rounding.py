"""Duplicates are summed in float32 or wider before anything rounds them or adds them to a table."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from harness import close, same_bits
from jaxops import SelectedRows, optim
from passes import first_by_default
from steps import step_of

IDS = np.arange(4096) % 2
# Each is below half of float16's least number, and their sum for a row is a normal one.
TINY, TOTAL = 2.0**-26, 2.0**-15


def slots(value, dtype):
    return SelectedRows(IDS, 2, np.full(IDS.size, value, dtype))


def both_rows(value, dtype="float16"):
    return np.full(2, value, dtype)


def test_sgd_moves_a_frequent_row(backend):
    opt, table = optim.sgd(0.03), jnp.full(2, 1.5)
    step = jax.jit(step_of(opt, lambda t, ids: jnp.mean(0.5 * (t[ids] - 1.6) ** 2)))
    close(step(table, opt.init(table), np.arange(65536) % 2)[0], [1.5015, 1.5015])


READS = {
    "index": lambda t: t[IDS],
    "embedding": lambda t: jaxops.embedding(IDS, t),
    "bag": lambda t: jaxops.embedding_bag(IDS[:, None], t),
    "scan": lambda t: jax.lax.map(lambda ids: t[ids], IDS.reshape(2, -1)),
}


@pytest.mark.parametrize("name", first_by_default(READS))
def test_a_float16_table_read_as_float32(name, backend):
    def loss(table):
        return TINY * READS[name](table.astype("float32")).sum() + 0 * table[IDS[:1]].sum()

    g = jax.jit(jaxops.grad(loss, sparse=True))(jnp.ones(2, "float16"))
    same_bits(g.to_dense(), both_rows(TOTAL))


@pytest.mark.parametrize("dtype", ["float16", "int32", "float32", "complex64"])
@pytest.mark.exhaustive
def test_astype_is_that_of_the_dense_array(dtype):
    for g in (slots(TINY, "float32"), slots(0.25, "float32")):
        cast = g.astype(dtype)
        assert (cast.ndim, cast.shape) == (1, (2,))
        same_bits(cast.to_dense(), g.to_dense().astype(dtype))


def test_undoing_a_loss_scale():
    g = slots(2.0**-11, "float16")
    for unscaled in (g / 2**15, g * 2.0**-15, jaxops.tree.map(lambda x: x / 2**15, g)):
        same_bits(unscaled.to_dense(), both_rows(TOTAL))
    same_bits((slots(64, "float16") / 2**17).to_dense(), both_rows(1))


def test_pmean_divides_the_sum():
    def mean(value):
        return jaxops.pmean(SelectedRows([0], 1, value), "i").to_dense()

    least = np.full((4, 1), 2.0**-24, "float16")
    same_bits(jax.vmap(mean, axis_name="i")(least), least)


def test_a_sum_past_the_range_of_float16_is_still_clipped():
    g = slots(64, "float16")
    close(optim.global_norm(g), 2.0**17 * np.sqrt(2))
    clipped, _ = optim.clip_by_global_norm(np.sqrt(2)).update(g, optax.EmptyState())
    same_bits(clipped.to_dense(), both_rows(1))


def test_a_wide_cotangent_of_a_sixteen_bit_table():
    ids, table = np.array([-1, *IDS]), jax.ShapeDtypeStruct((2,), jnp.float16)
    g = jaxops.embedding_grad_sparse(ids, table, np.full(ids.size, TINY, np.float32))
    assert g.rows.tolist() == [2, *IDS]
    same_bits(g.to_dense(), np.float16([TOTAL, TOTAL]))
