"""What the operators should compute, as plain NumPy loops."""

import itertools

import numpy as np


def embedding(ids, table, padding_idx=-1):
    out = np.zeros(ids.shape + table.shape[1:], table.dtype)
    for position, row in np.ndenumerate(ids):
        if row >= 0 and row != padding_idx:
            out[position] = table[row] if row < len(table) else np.nan
    return out


def to_dense(rows, height, value):
    out = np.zeros((height, *value.shape[1:]), value.dtype)
    for row, x in zip(rows, value):
        if 0 <= row < height:
            out[row] += x
    return out


def merge(rows, height, value):
    live = sorted({row for row in rows.tolist() if 0 <= row < height})
    merged = np.zeros_like(value)
    merged[: len(live)] = to_dense(rows, height, value)[live]
    return np.array(live + [height] * (len(rows) - len(live)), np.int32), merged


def dequantize(codes, dictionary):
    codes = codes.astype(int)
    return np.where(codes >= 0, dictionary[codes % 128], -dictionary[codes % 128])


def dequantize_rows(data, width, bits=8, floats="<f4"):
    """Rows of bytes, each holding its signed codes (low bits first), its scale and its bias."""
    data, size = np.asarray(data), -(-width * bits // 8)
    digits = np.unpackbits(data[:, :size], 1, width * bits, "little").reshape(-1, width, bits)
    codes = digits @ [*2 ** np.arange(bits - 1), -(2 ** (bits - 1))]
    scale, bias = np.ascontiguousarray(data[:, size:]).view(floats).T[..., None]
    return (bias + scale * (codes / 2 ** (bits - 1))).astype(floats)


def pool(rows, mode):
    if not len(rows):
        return np.zeros(rows.shape[1:], rows.dtype)
    total = rows.sum(0)
    return {
        "sum": total,
        "mean": total / len(rows),
        "sqrtn": total / len(rows) ** 0.5,
        "max": rows.max(0),
        "first": rows[0],
        "last": rows[-1],
    }[mode]


def bag(ids, table, offsets, mode, weights=None, padding_idx=-1):
    rows = embedding(ids, table)
    if weights is not None:
        rows = (rows.T * weights).T
    counted = (ids >= 0) & (ids != padding_idx)
    return np.stack([pool(rows[a:b][counted[a:b]], mode) for a, b in itertools.pairwise(offsets)])


def assign(x, index, value):
    x = x.copy()
    x[index] = value
    return x


def assign_window(x, start, step, value):
    """Write ``value[i]`` to row ``start + i * step``, where there is one."""
    x = x.copy()
    for i, row in enumerate(value):
        if 0 <= start + i * step < len(x):
            x[start + i * step] = row
    return x


def strided(holder, dims, strides, offset):
    positions = offset + sum(np.ix_(*(np.arange(n) * s for n, s in zip(dims, strides))))
    return holder[positions]
