"""The rows that a function reads, against the rows whose values change its result."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops import rows_read

HEIGHT = 12
TABLE = np.linspace(1, 2, HEIGHT * 2, dtype=np.float32).reshape(HEIGHT, 2)
IDS = np.array([[7, 2], [7, 9], [0, 2]], np.int32)

READS = {
    "indexing": lambda t, i: t[i],
    "negative ids": lambda t, i: t[-i],
    "clamped ids": lambda t, i: t[i + 8],
    "take with a fill": lambda t, i: jnp.take(t, i + 4, 0, fill_value=0),
    "embedding with padding": lambda t, i: jaxops.embedding(i - 1, t, padding_idx=6),
    "bags": lambda t, i: jaxops.embedding_bag(i, t, mode="mean"),
    "two lookups": lambda t, i: t[i[0]] * t[i[1] + 1],
    "stopped gradient": lambda t, i: lax.stop_gradient(t[i]) + lax.stop_gradient(t)[i + 1],
    "cast": lambda t, i: t.astype(jnp.float16)[i],
    "jit and checkpoint": jax.jit(jax.checkpoint(lambda t, i: t[i])),
    "vmap": lambda t, i: jax.vmap(lambda i: t[i])(i),
    "scan": lambda t, i: lax.scan(lambda c, i: (c + 1, t[i + c]), 0, i)[1],
    "cond": lambda t, i: lax.cond(i[0, 0] > 0, lambda: t[i[0]], lambda: t[i[1]]),
    "random ids": lambda t, i: t[jax.random.randint(jax.random.key(i[0, 0]), 3, 0, HEIGHT)],
}


def rows_that_matter(read):
    """Those that change the result when they are spoiled."""
    spoiled = np.where(np.eye(HEIGHT, dtype=bool)[..., None], 99, TABLE)
    results = jax.vmap(lambda table: read(table, jnp.array(IDS)).sum())(np.r_[spoiled, [TABLE]])
    return set(np.flatnonzero(results[:-1] != results[-1]))


def as_set(rows):
    assert (rows.dtype, rows.ndim) == (jnp.int32, 1)
    return set(np.asarray(rows).tolist()) & set(range(HEIGHT))


@pytest.mark.parametrize("name", READS)
def test_it_gives_exactly_the_rows_that_matter(name):
    assert as_set(jax.jit(rows_read(READS[name]))(TABLE, IDS)) == rows_that_matter(READS[name])


def test_a_bag_reads_the_rows_that_lose_its_maximum():
    found = rows_read(lambda t, i: jaxops.embedding_bag(i, t, mode="max"))(TABLE, IDS)
    assert as_set(found) == set(IDS.ravel())


def from_the_host(ids):
    return jax.experimental.io_callback(np.asarray, jax.ShapeDtypeStruct(ids.shape, ids.dtype), ids)


EVERY_ROW = {
    "tied": lambda t, i: t[i] @ t.T,
    "read whole without a gradient": lambda t, i: t[i] * lax.stop_gradient(t).sum(),
    "returned": lambda t, i: (t[i].sum(), t),
    "ids from its values": lambda t, i: t[t[i].argmax(-1)],
    "a branch on its values": lambda t, i: lax.cond(t[i].sum() > 0, lambda: t[i], lambda: t[i + 1]),
    "ids from a side effect": lambda t, i: t[from_the_host(i)],
    "in a while loop": lambda t, i: lax.while_loop(lambda x: x < 9, lambda x: x + t[i].sum(), 0.0),
}


@pytest.mark.parametrize("name", EVERY_ROW)
def test_what_cannot_be_known_ahead_is_every_row(name):
    assert rows_read(EVERY_ROW[name])(TABLE, IDS) is None


def test_only_the_table_whose_ids_come_from_another_is_every_row():
    def read(first, second, *, ids):
        return second[first[ids].argmax(-1)]

    first, second = rows_read(read, (0, 1))(TABLE, TABLE, ids=IDS)
    assert (as_set(first), second) == (set(IDS.ravel()), None)


def test_the_rest_of_the_function_does_not_run():
    calls = []

    def loss(table, ids):
        jax.debug.callback(calls.append, ids)
        return jnp.tanh(table[ids]).sum()

    assert "tanh" not in str(jax.make_jaxpr(rows_read(loss))(TABLE, IDS))
    rows_read(loss)(TABLE, IDS)
    jax.effects_barrier()
    assert not calls


def test_an_equinox_model():
    keys = jax.random.split(jax.random.key(0))
    model = eqx.nn.Embedding(HEIGHT, 2, key=keys[0]), eqx.nn.MLP(2, 1, 3, 1, key=keys[1])
    found = rows_read(lambda m, ids: jax.vmap(lambda i: m[1](m[0](i)))(ids))(model, IDS[0])
    (only,) = jax.tree.leaves(found)
    assert as_set(only) == as_set(found[0].weight) == {7, 2}


def test_the_tables_must_come_by_position():
    with pytest.raises(TypeError, match="rows_read"):
        rows_read(lambda table: table[0])(table=TABLE)
