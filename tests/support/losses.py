"""Losses that look tables up, and their comparison with `jax.grad`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from harness import normal, trees_close
from jaxops import SelectedRows

TABLE = normal(np.random.default_rng(0), 6, 3)


IDS = np.array([5, 0, 5, -1, 6, -7, 2, -6], np.int32)


def is_sparse(x):
    return isinstance(x, SelectedRows)


def densified(tree):
    return jax.tree.map(lambda g: g.to_dense() if is_sparse(g) else g, tree, is_leaf=is_sparse)


def compare(loss, params, *args, tolerance=2e-5):
    """Assert that both functions agree, and return our gradient."""
    both = jax.jit(lambda *xs: (jaxops.value_and_grad(loss)(*xs), jax.value_and_grad(loss)(*xs)))
    ours, theirs = both(params, *args)
    trees_close(densified(ours), theirs, tolerance)
    return ours[1]


def score(rows):
    """A different cotangent for every element, and none of the NaN that a bad id reads."""
    rows = jnp.where(jnp.isnan(rows), 0, rows)
    return jnp.sum(jnp.sin(rows.ravel() * (1 + jnp.arange(rows.size) / 7).astype(rows.dtype)))


def _equinox(table, ids):
    return jax.vmap(eqx.nn.Embedding(weight=table))(ids)


LOOKUPS = {
    "index": lambda t, i: t[i],
    "matrix of ids": lambda t, i: t[i.reshape(2, -1)],
    "take": lambda t, i: jnp.take(t, i, axis=0),
    "take clip": lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
    "take wrap": lambda t, i: jnp.take(t, i, axis=0, mode="wrap"),
    "single index": lambda t, i: t[i[3]] + t[i[4]],
    "mapped index": lambda t, i: jax.vmap(lambda j: t[j], out_axes=-1)(i),
    "jaxops": lambda t, i: jaxops.embedding(i, t, padding_idx=2),
    "mapped jaxops": lambda t, i: jax.vmap(lambda j: jaxops.embedding(j, t))(i),
    "mapped bag": lambda t, i: jax.vmap(lambda j: jaxops.embedding_bag(j[None, None] % 6, t))(i),
    "equinox": _equinox,
    "gated": lambda t, i: jax.vmap(lambda j: jnp.where(j > 1, t, lax.stop_gradient(t))[j[None]])(i),
    "with a static row": lambda t, i: t[i] + t[1] + t[2:4].sum(),
    "stopped": lambda t, i: t[i] * lax.stop_gradient(t)[i] * jaxops.share_data(t).sum(),
}


@jax.custom_vjp
def _doubled_gradient(table):
    return table


_doubled_gradient.defvjp(lambda table: (table, None), lambda _, ct: (2 * ct,))


def _through_a_ref(table, ids):
    ref = jax.new_ref(jnp.zeros_like(table))
    ref[...] = table
    return ref[...]


DENSE_USES = {
    "tied weights": lambda t, i: t[i] @ t.T,
    "penalty": lambda t, i: t**2,
    "custom_vjp": lambda t, i: _doubled_gradient(t)[i],
    "part of a row": lambda t, i: t[i, 1],
    "columns": lambda t, i: jnp.take(t, i % 3, axis=1),
    "scanned": lambda t, i: lax.map(jnp.cos, t),
    "carried": lambda t, i: lax.fori_loop(0, 2, lambda _, c: c * c[i[0]], t),
    "returned by cond": lambda t, i: lax.cond(i[0] > 0, lambda: t, lambda: t * 0),
    "mapped table": lambda t, i: jax.vmap(lambda c: jaxops.embedding(i % 6, c), 1)(t),
    "ref": _through_a_ref,
    "partly stopped": lambda t, i: jnp.where(t > 0, t, lax.stop_gradient(t))[i],
    "broadcast": lambda t, i: jnp.broadcast_to(t, (2, *t.shape))[i % 2],
}


WRAPPERS = [
    jax.jit,
    jax.checkpoint,
    lambda f: lambda p, i: jax.vmap(f, (None, 0))(p, jnp.stack([i, i + 1])).sum(),
    lambda f: lambda p, i: lax.fori_loop(0, 2, lambda n, c: jnp.sin(c) + f(p, i - n), 0.0),
    lambda f: (
        lambda p, i: lax.scan(
            lambda c, j: (c * f(p, j), f(p, j[::-1]) * c), 0.5, jnp.stack([i, -i]), reverse=True
        )[1].sum()
    ),
    lambda f: lambda p, i: lax.cond(i[0] % 2 == 0, f, lambda p, i: 2 * f(p, i + 1), p, i),
]


def random_loss(rng, depth, uses):
    """A loss of two tables, which adds to ``uses`` whether it looks up each or uses it densely."""
    if depth == 0:
        name, is_dense = rng.choice(["a", "b"]), rng.random() < 0.15
        options = DENSE_USES if is_dense else LOOKUPS
        use = options[rng.choice([key for key in options if key != "ref"])]
        uses.add((name, is_dense))
        return lambda p, i: score(use(p[name], i)) * p["scale"] / 4
    parts = [random_loss(rng, depth - 1, uses) for _ in range(rng.integers(1, 3))]
    return WRAPPERS[rng.integers(len(WRAPPERS))](lambda p, i: sum(f(p, i) for f in parts))
