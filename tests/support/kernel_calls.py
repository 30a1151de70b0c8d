"""A call of every GPU kernel, at any size, and the same in NumPy."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from jaxops import DenseTensor, LogQuantized, RowQuantized, SelectedRows, optim
from jaxops.primitives.rounding_seed import rounding_seed_p

HEIGHT, RATE, EPS = 40, 0.1, 1e-3  # float16 holds this eps
LEVELS = np.linspace(0, 1, 128, dtype=np.float32)


class Call(NamedTuple):
    """Both functions take a table, ids that may be out of range, and a row of values for each id.

    The first word of a call's name is the kernel that it must launch.
    """

    run: Callable
    expect: Callable


def like(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def arguments(count, width, dtype="float32", seed=0):
    """Half of the ids name one hot row, and some of the others name none."""
    rng = np.random.default_rng([count, seed])
    ids = np.where(rng.random(count) < 0.5, 3, rng.integers(-2, HEIGHT + 2, count))
    # Eighths, so that every dtype holds them and every order of summing them agrees.
    table, value = (rng.integers(-16, 17, (n, width)) / 8 for n in (HEIGHT, count))
    return table.astype(jnp.dtype(dtype)), ids.astype(np.int32), value.astype(jnp.dtype(dtype))


def check(name, results, *args):
    """Compare what a call gave with NumPy in float64, as closely as the table's dtype allows."""
    table, ids, value = args
    expected = CALLS[name].expect(table.astype(np.float64), ids, value.astype(np.float64))
    tolerance = max(2e-5, 8 * float(jnp.finfo(table.dtype).eps))
    for found, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert found.shape == wanted.shape
        np.testing.assert_allclose(np.float64(found), wanted, rtol=tolerance, atol=tolerance)


def _codes(x):
    return (x * 8).astype("int8") * 7


def _decoded(x):
    return np.where(x < 0, -1, 1) * LEVELS[_codes(x) & 127]


def _quantized(x):
    return LogQuantized(_codes(x), LEVELS)


def _row_codes(x, bits):
    return _codes(x) >> 8 - bits


def _row_quantized(x, bits):
    """The first element of each row is its scale, and the last its bias."""
    codes = jnp.asarray(_row_codes(x, bits)).view("uint8")
    if bits == 4:
        codes = jnp.pad(codes, [(0, 0), (0, x.shape[1] % 2)])
        codes = codes[:, ::2] & 15 | codes[:, 1::2] << 4
    floats = jnp.stack([x[:, 0], x[:, -1]], 1).astype(jnp.promote_types(x.dtype, "float32"))
    data = jnp.hstack([codes, floats.view("uint8")])
    return RowQuantized(data, x.shape[1:], bits=bits, dtype=x.dtype)


def _row_decoded(x, bits):
    return x[:, -1:] + x[:, :1] * _row_codes(x, bits) / 2 ** (bits - 1)


def _look_up(table, ids):
    rows = np.where(ids[..., None] < 0, 0, table[ids % len(table)])
    return np.where(ids[..., None] >= len(table), np.nan, rows)


def _cuts(ids):
    return np.array([0, 0, min(1, ids.size), ids.size // 2 + 1, ids.size]).clip(0, ids.size)


def _pooled(rows, counted, reduce):
    cuts = _cuts(counted)
    bags = [rows[a:b][counted[a:b]] for a, b in itertools.pairwise(cuts)]
    return np.stack([reduce(bag) if len(bag) else np.zeros(rows.shape[1]) for bag in bags])


def _bag(table, ids, value, mode):
    return jaxops.embedding_bag(ids, table, _cuts(ids), mode=mode, per_sample_weights=value[:, 0])


def _expect_bag(table, ids, value, reduce):
    return _pooled(_look_up(table, ids) * value[:, :1], ids >= 0, lambda bag: reduce(bag, 0))


def _pairs(ids):
    return ids[np.arange(2 * ids.size).reshape(-1, 2) % ids.size]


def _dense(table, ids, value):
    """The dense form of the slots, and a column that says which rows they touch."""
    live = (ids >= 0) & (ids < len(table))
    total = np.zeros_like(table)
    np.add.at(total, ids[live], value[live])
    return total, np.isin(np.arange(len(table)), ids)[:, None]


def _merge(table, ids, value):
    merged = SelectedRows(ids, len(table), value).merge()
    return merged.rows, merged.value


def _expect_merge(table, ids, value):
    total, touched = _dense(table, ids, value)
    rows = np.flatnonzero(touched)
    empty = (0, ids.size - rows.size)
    return np.pad(rows, empty, constant_values=len(table)), np.pad(total[rows], (empty, (0, 0)))


def _sparse(table, ids, value):
    return SelectedRows(ids, len(table), value)


def _bag_gradient(table, ids, value):
    def loss(table):
        pooled = jaxops.embedding_bag(_pairs(ids), table, per_sample_weights=_pairs(value[:, 0]))
        return (pooled * value).sum()

    return jaxops.grad(loss)(table)


def _expect_bag_gradient(table, ids, value):
    terms = _pairs(value[:, 0])[..., None] * value[:, None]
    return _dense(table, _pairs(ids).ravel(), terms.reshape(-1, table.shape[1]))


def _optimizer(opt, rule, gradient=_sparse, expect_gradient=_dense):
    """One step from a state of ones. ``rule(g, table)`` gives the direction, then the state."""

    def run(table, ids, value):
        state = jax.tree.map(jnp.ones_like, opt.init(table))
        updates, state = opt.update(gradient(table, ids, value), state, table)
        return optax.apply_updates(table, updates), [x for x in jax.tree.leaves(state) if x.ndim]

    def expect(table, ids, value):
        total, touched = expect_gradient(table, ids, value)
        direction, *state = rule(total, table)
        state = [np.where(touched if x.ndim == 2 else touched[:, 0], x, 1) for x in state]
        return np.where(touched, table - RATE * direction, table), state

    return Call(run, expect)


def _adagrad(g, table):
    return g / np.sqrt(1 + g**2 + EPS), 1 + g**2


def _rowwise_adagrad(g, table):
    total = 1 + (g**2).mean(1)
    return g / np.sqrt(total + EPS)[:, None], total


def _adam(g, table, decay=0.0):
    mu, nu = 0.5 + 0.5 * g, 0.75 + 0.25 * g**2
    return mu / (1 - 0.5**2) / (np.sqrt(nu / (1 - 0.75**2)) + EPS) + decay * table, mu, nu


def _adam_per_row(g, table):
    direction, *moments = _adam(g, table)
    return direction, np.full(len(g), 2), *moments


def _limit(g):
    """Uses an elementwise maximum and minimum, and a maximum over each row."""
    return jnp.clip(g, -1, 1.5) / (1 + abs(g).max(1, keepdims=True))


_LIMITED = optim.lazy(optax.stateless(lambda g, params: -RATE * _limit(g)))


def _window(table, ids, value):
    return jaxops.setitem(table, jax.ds(ids[0] - 2, len(value), 2), value)


def _window_rows(table, ids):
    """The row of each slot of the window, or -1."""
    rows = ids[0] - 2 + 2 * np.arange(ids.size)
    return np.where((rows >= 0) & (rows < len(table)), rows, -1)


def _expect_window(table, ids, value):
    rows = _window_rows(table, ids)
    return _assigned(table, rows[rows >= 0], value[rows >= 0])


def _assigned(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def _seed(table, ids, value):
    """Its bits, one by one, so that no tolerance hides a difference."""
    arrays = table, table[:, 0], ids[0]
    seed = rounding_seed_p(ids, value, arrays, height=len(table), merged=True)
    return (seed >> np.arange(32, dtype=np.int32)) & 1


def _expect_seed(table, ids, value):
    def read(x, rows):
        found = x.reshape(len(x), -1)[rows % len(x)]
        return np.where(((rows >= 0) & (rows < len(x)))[:, None], found, 0)

    samples, total = np.arange(max(4096 // value.shape[1], 1)), np.uint32(0)
    live = ((ids >= 0) & (ids < len(table))).sum()
    some = read(ids, samples * -(-live // samples.size))[:, 0]
    terms = read(value, samples * -(-len(value) // samples.size))
    for x in some, terms, read(table, some), read(table[:, 0], some), ids[:1]:
        x = x.astype(f"{x.dtype.kind}4").view(np.uint32).ravel()
        x = x + np.arange(x.size, dtype=np.uint32) * 0x9E3779B9 + total
        x = (x ^ x >> 16) * 0x85EBCA6B
        x = (x ^ x >> 13) * 0xC2B2AE35
        total = (x ^ x >> 16).sum(dtype=np.uint32)
    return (total >> np.arange(32)) & 1


CALLS = {
    "embedding": Call(
        lambda t, i, v: jaxops.embedding(i, t, padding_idx=1),
        lambda t, i, v: _look_up(t, np.where(i == 1, -1, i)),
    ),
    "embedding quantized": Call(
        lambda t, i, v: jaxops.embedding(i, _quantized(t)),
        lambda t, i, v: _look_up(_decoded(t), i),
    ),
    "embedding_bag": Call(
        lambda t, i, v: _bag(t, i % len(t), v, "mean"),
        lambda t, i, v: _expect_bag(t, i % len(t), v, np.mean),
    ),
    "embedding_bag fixed": Call(
        lambda t, i, v: jaxops.embedding_bag(_pairs(i), t, padding_idx=1),
        lambda t, i, v: _look_up(t, _pairs(np.where(i == 1, -1, i))).sum(1),
    ),
    "embedding_bag quantized": Call(
        lambda t, i, v: _bag(_quantized(t), i, v, "max"),
        lambda t, i, v: _expect_bag(_decoded(t), i, v, np.max),
    ),
    "sequence_pool": Call(
        lambda t, i, v: jaxops.sequence_pool(DenseTensor.from_array(v, [_cuts(i)]), "SQRT").holder,
        lambda t, i, v: _pooled(v, i == i, lambda bag: bag.sum(0) / len(bag) ** 0.5).ravel(),
    ),
    "dequantize_log": Call(
        lambda t, i, v: jaxops.dequantize_log(*_quantized(v)), lambda t, i, v: _decoded(v)
    ),
    "merge_selected_rows": Call(_merge, _expect_merge),
    "add_rows": Call(lambda t, i, v: t + _sparse(t, i, v), lambda t, i, v: t + _dense(t, i, v)[0]),
    "update_rows adagrad": _optimizer(optim.adagrad(RATE, eps=EPS), _adagrad),
    "update_rows merged": _optimizer(
        optim.adagrad(RATE, eps=EPS), _adagrad, lambda *args: _sparse(*args).merge()
    ),
    "update_rows bags": _optimizer(
        optim.sgd(RATE), lambda g, t: (g,), _bag_gradient, _expect_bag_gradient
    ),
    "update_rows adamw": _optimizer(
        optim.adamw(RATE, 0.5, 0.75, EPS, weight_decay=0.25), lambda g, t: _adam(g, t, 0.25)
    ),
    "update_rows rowwise": _optimizer(optim.rowwise_adagrad(RATE, eps=EPS), _rowwise_adagrad),
    "update_rows counts": _optimizer(
        optim.adam(RATE, 0.5, 0.75, EPS, per_row_count=True), _adam_per_row
    ),
    "update_rows max": _optimizer(
        _LIMITED, lambda g, t: (g.clip(-1, 1.5) / (1 + abs(g).max(1, keepdims=True)),)
    ),
    "set_value": Call(
        lambda t, i, v: jaxops.setitem(v, np.s_[::-1, ::2], t[:1, ::2]),
        lambda t, i, v: _assigned(v, np.s_[::-1, ::2], t[:1, ::2]),
    ),
    "set_value traced": Call(_window, _expect_window),
    "get_slice": Call(
        lambda t, i, v: jax.grad(lambda v: (_window(t, i, v) * t).sum())(v),
        lambda t, i, v: _look_up(t, _window_rows(t, i)),
    ),
    "read_view": Call(
        lambda t, i, v: DenseTensor.from_array(v).transpose()[::-1, ::-1].to_array(),
        lambda t, i, v: v.T[::-1, ::-1],
    ),
    "write_view": Call(
        lambda t, i, v: DenseTensor.from_array(v).transpose().set(np.s_[::-2], 3).holder,
        lambda t, i, v: _assigned(v, np.s_[:, ::-2], 3).ravel(),
    ),
    "rounding_seed": Call(_seed, _expect_seed),
    "embedding 8 bits": Call(
        lambda t, i, v: jaxops.embedding(i, _row_quantized(t, 8)),
        lambda t, i, v: _look_up(_row_decoded(t, 8), i),
    ),
    "embedding_bag 4 bits": Call(
        lambda t, i, v: _bag(_row_quantized(t, 4), i % len(t), v, "mean"),
        lambda t, i, v: _expect_bag(_row_decoded(t, 4), i % len(t), v, np.mean),
    ),
}
