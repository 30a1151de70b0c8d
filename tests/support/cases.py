"""The table of calls that the harness puts through every transformation, on every backend."""

import jax
import numpy as np
import optax

import jaxops
import oracles
from harness import Case, normal
from jaxops import DenseTensor, LogQuantized, RowQuantized, SelectedRows


def ids(rng, *shape):
    """Rows of a table of seven, and some that mean no row."""
    return rng.integers(-1, 7, shape, np.int32)


def codes(rng, *shape):
    return rng.integers(-128, 128, shape, np.int8)


def row_bytes(rng, bits):
    """Seven row-quantized rows of three, with so few digits that float32 sums them exactly."""
    floats = np.float32(rng.integers(-8, 9, (7, 2)) / 4)
    return np.hstack([codes(rng, 7, {8: 3, 4: 2}[bits]).view(np.uint8), floats.view(np.uint8)])


def cuts(rng, total):
    return np.array([0, *np.sort(rng.integers(0, total + 1, 3)), total], np.int32)


def _adagrad_step(rows, value, table, total):
    state = (optax.ScaleByRssState(total**2 + 1), optax.EmptyState())
    updates, state = jaxops.optim.adagrad(0.5).update(SelectedRows(rows, 7, value), state)
    return table + updates + state[0].sum_of_squares


def _adagrad_oracle(rows, value, table, total):
    g = oracles.to_dense(rows, 7, value)
    total = total**2 + 1 + g**2
    return table - 0.5 * g / np.sqrt(total + 1e-7) + total


def _bag(mode):
    return Case(
        f"embedding_bag-{mode}",
        "embedding_bag",
        lambda i, t, o, w: jaxops.embedding_bag(i, t, o, mode=mode, per_sample_weights=w),
        lambda i, t, o, w: oracles.bag(i, t, o, mode, w),
        lambda r: (ids(r, 12), normal(r, 7, 3), cuts(r, 11), normal(r, 12)),
        linear=() if mode == "max" else (1,),
        batch_axes=(0, 3),
    )


def _sequence_pool(pooltype, mode):
    return Case(
        f"sequence_pool-{mode}",
        "sequence_pool",
        lambda x, o: jaxops.sequence_pool(DenseTensor.from_array(x, [o]), pooltype).to_array(),
        lambda x, o: np.stack([oracles.pool(x[a:b], mode) for a, b in zip(o, o[1:])]),  # noqa: RUF007
        lambda r: (normal(r, 9, 3), cuts(r, 9)),
        linear=() if mode == "max" else (0,),
        batch_axes=(0,),
    )


CASES = [
    Case(
        "embedding",
        "embedding",
        lambda i, t: jaxops.embedding(i, t, padding_idx=2),
        lambda i, t: oracles.embedding(i, t, 2),
        lambda r: (ids(r, 4, 2), normal(r, 7, 3)),
        linear=(1,),
        batch_axes=(0,),
    ),
    Case(
        "embedding-quantized",
        "embedding",
        lambda i, c, d: jaxops.embedding(i, LogQuantized(c, d)),
        lambda i, c, d: oracles.embedding(i, oracles.dequantize(c, d)),
        lambda r: (ids(r, 5), codes(r, 7, 3), normal(r, 128)),
        linear=(2,),
        batch_axes=(0,),
    ),
    Case(
        "embedding-row-quantized",
        "embedding",
        lambda i, d, x: (
            x * jaxops.embedding(i, RowQuantized(d, [3]), padding_idx=2).astype(x.dtype)
        ),
        lambda i, d, x: x * oracles.embedding(i, oracles.dequantize_rows(d, 3), 2),
        lambda r: (ids(r, 5), row_bytes(r, 8), normal(r, 1, 3)),
        linear=(2,),
        batch_axes=(0,),
    ),
    Case(
        "embedding_grad_sparse",
        "embedding_grad_sparse",
        lambda i, g: jaxops.embedding_grad_sparse(i, np.zeros((7, 3), g.dtype), g).to_dense(),
        lambda i, g: oracles.to_dense(i.ravel(), 7, g.reshape(-1, 3)),
        lambda r: (ids(r, 4, 2), normal(r, 4, 2, 3)),
        linear=(1,),
        batch_axes=(0, 1),
    ),
    Case(
        "merge_selected_rows",
        "merge_selected_rows",
        lambda i, v: jaxops.merge_selected_rows(SelectedRows(i, 6, v)).value,
        lambda i, v: oracles.merge(i, 6, v)[1],
        lambda r: (ids(r, 9), normal(r, 9, 3)),
        linear=(1,),
        batch_axes=(0, 1),
    ),
    Case(
        "get_tensor_from_selected_rows",
        "get_tensor_from_selected_rows",
        lambda i, v: jaxops.get_tensor_from_selected_rows(SelectedRows(i, 7, v)),
        lambda i, v: v,
        lambda r: (ids(r, 4), normal(r, 4, 3)),
        linear=(1,),
        batch_axes=(0, 1),
    ),
    Case(
        "add_rows",
        "add_rows",
        lambda i, v, t: t + SelectedRows(i, 6, v),
        lambda i, v, t: t + oracles.to_dense(i, 6, v),
        lambda r: (ids(r, 9), normal(r, 9, 3), normal(r, 6, 3)),
        linear=(1, 2),
        batch_axes=(0, 1),
    ),
    Case(
        "update_rows",
        "update_rows",
        _adagrad_step,
        _adagrad_oracle,
        lambda r: (ids(r, 5), normal(r, 5, 3), normal(r, 7, 3), normal(r, 7, 3)),
        batch_axes=(0, 1),
    ),
    Case(
        "share_data",
        "share_data",
        jaxops.share_data,
        lambda x: x,
        lambda r: (normal(r, 4, 3),),
        differentiable=False,
        batch_axes=(0,),
    ),
    Case(
        "set_value",
        "set_value",
        lambda x, v: jaxops.set_value(x, v, starts=[5, 1], ends=[0, 3], steps=[-2, 1], axes=[2, 1]),
        lambda x, v: oracles.assign(x, np.s_[:, 1:3, 5:0:-2], v),
        lambda r: (normal(r, 3, 4, 7), normal(r, 1, 3)),
        linear=(0, 1),
        batch_axes=(0,),
    ),
    Case(
        "setitem-traced",
        "set_value",
        lambda i, x, v: jaxops.setitem(x, jax.ds(jax.device_put(i), 3, 2), v),
        lambda i, x, v: oracles.assign_window(x, i, 2, v),
        lambda r: (np.int32(r.integers(-3, 7)), normal(r, 7, 2), normal(r, 3, 2)),
        linear=(1, 2),
        batch_axes=(1,),
    ),
    Case(
        "dequantize_log",
        "dequantize_log",
        jaxops.dequantize_log,
        oracles.dequantize,
        lambda r: (codes(r, 5, 4), normal(r, 128)),
        linear=(1,),
        batch_axes=(0,),
    ),
    Case(
        "read_view",
        "read_view",
        lambda x: DenseTensor.from_array(x)[:, ::-2].transpose().to_array(),
        lambda x: x[:, ::-2].T,
        lambda r: (normal(r, 4, 5),),
        linear=(0,),
        batch_axes=(0,),
    ),
    Case(
        "read_view-overlapping",
        "read_view",
        lambda x: DenseTensor.from_array(x).as_strided((3, 2, 4), (2, 0, -1), 3).to_array(),
        lambda x: oracles.strided(x, (3, 2, 4), (2, 0, -1), 3),
        lambda r: (normal(r, 9),),
        linear=(0,),
    ),
    Case(
        "write_view",
        "write_view",
        lambda x, v: DenseTensor.from_array(x).transpose().set(np.s_[::-2], v).holder,
        lambda x, v: oracles.assign(x, np.s_[:, ::-2], v.T).ravel(),
        lambda r: (normal(r, 4, 5), normal(r, 3, 1)),
        linear=(0, 1),
        batch_axes=(0,),
    ),
    Case(
        "embedding_bag-padded-quantized",
        "embedding_bag",
        lambda i, c, d: jaxops.embedding_bag(i, LogQuantized(c, d), mode="sqrtn", padding_idx=1),
        lambda i, c, d: oracles.bag(
            i.ravel(), oracles.dequantize(c, d), range(0, 13, 3), "sqrtn", padding_idx=1
        ),
        lambda r: (ids(r, 4, 3), codes(r, 7, 3), normal(r, 128)),
        linear=(2,),
        batch_axes=(0,),
    ),
    Case(
        "embedding_bag-row-quantized",
        "embedding_bag",
        lambda i, d, o, w: jaxops.embedding_bag(
            i, RowQuantized(d, [3], bits=4), o, per_sample_weights=w
        ),
        lambda i, d, o, w: oracles.bag(i, oracles.dequantize_rows(d, 3, 4), o, "sum", w),
        lambda r: (ids(r, 12), row_bytes(r, 4), cuts(r, 11), np.float32(ids(r, 12) / 4)),
        linear=(3,),
        batch_axes=(0, 3),
    ),
    _bag("mean"),
    _bag("max"),
    _sequence_pool("AVERAGE", "mean"),
    _sequence_pool("MAX", "max"),
    _sequence_pool("LAST", "last"),
]
