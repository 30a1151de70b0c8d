"""A call of every kernel, at any size, for the checks that need no GPU."""

import jax
import numpy as np
import optax

import jaxops
from jaxops import DenseTensor, LogQuantized, SelectedRows, optim


def _optimizer(opt):
    def run(table, ids, value):
        state = jax.tree.map(lambda x: table**2 if x.shape else x, opt.init(table))
        updates, state = opt.update(SelectedRows(ids, len(table), value), state, table)
        return optax.apply_updates(table, updates), state

    return run


def _quantized(table):
    return LogQuantized((table * 40).astype("int8"), np.linspace(0, 1, 128, dtype=np.float32))


def _cuts(ids):
    return np.array([0, 0, min(1, ids.size), ids.size // 2 + 1, ids.size]).clip(0, ids.size)


def _bag(table, ids, value, mode):
    return jaxops.embedding_bag(ids, table, _cuts(ids), mode=mode, per_sample_weights=value[:, 0])


def _pool(value, ids):
    return jaxops.sequence_pool(DenseTensor.from_array(value, [_cuts(ids)]), "SQRT").holder


def _window(table, ids, value):
    return jaxops.setitem(table, jax.ds(ids[0] - 2, len(value), 2), value)


# Each takes a table, ids that may be out of range, and a row of values for each id.
CALLS = {
    "embedding": lambda t, i, v: jaxops.embedding(i, t, padding_idx=1),
    "embedding quantized": lambda t, i, v: jaxops.embedding(i, _quantized(t)),
    "embedding_bag": lambda t, i, v: _bag(t, i % len(t), v, "mean"),
    "embedding_bag quantized": lambda t, i, v: _bag(_quantized(t), i, v, "max"),
    "sequence_pool": lambda t, i, v: _pool(v, i),
    "dequantize_log": lambda t, i, v: jaxops.dequantize_log(*_quantized(v)),
    "merge_selected_rows": lambda t, i, v: SelectedRows(i, len(t), v).merge(),
    "add_rows": _optimizer(optim.sgd(0.1)),
    "update_rows adagrad": _optimizer(optim.adagrad(0.1, eps=1e-3)),  # float16 holds this eps
    "update_rows adamw": _optimizer(optim.adamw(0.1, eps=1e-3)),
    "set_value": lambda t, i, v: jaxops.setitem(v, np.s_[::-1, ::2], t[:1, ::2]),
    "set_value traced": _window,
    "get_slice": lambda t, i, v: jax.grad(lambda v: (_window(t, i, v) * t).sum())(v),
    "read_view": lambda t, i, v: DenseTensor.from_array(v).transpose()[::-1, ::-1].to_array(),
    "write_view": lambda t, i, v: DenseTensor.from_array(v).transpose().set(np.s_[::-2], 3).holder,
}
