"""Record reference cases for jaxops by running real Paddle (3.3.1, CPU).

Usage: python record.py OUT_DIR --seed N

Every result is compared with a NumPy computation. A known disagreement goes to a
*_divergent.jsonl file; any other one stops the run. FORMAT.md lists the fields.
"""

import argparse
import json
import math
import os
from pathlib import Path

import numpy as np
import paddle

ops = paddle._C_ops
core = paddle.base.core

FLOATS = ["float32", "float64"]
DTYPES = [*FLOATS, "float16", "bfloat16", "complex64", "complex128", "bool"]
DTYPES += ["int8", "uint8", "int16", "int32", "int64"]
ATTRS = ["starts", "ends", "steps", "axes", "decrease_axes", "none_axes"]
INT_MAX, INT_MIN = 2**31 - 1, -(2**31)


# ---- Arrays. On the NumPy side bfloat16 is carried as float32.


def host(dtype):
    return "float32" if dtype == "bfloat16" else dtype


def encode(a, dtype=None):
    if isinstance(a, paddle.Tensor):
        dtype = str(a.dtype).rpartition(".")[2].lower()
        a = (a.astype("float32") if dtype == "bfloat16" else a).numpy()
    data = a.ravel().tolist()
    if a.dtype.kind == "c":
        data = [[z.real, z.imag] for z in data]
    return {"dtype": dtype or a.dtype.name, "shape": list(a.shape), "data": data}


def scalars(data):
    return [complex(*z) if isinstance(z, list) else z for z in data]


def decode(e):
    return np.array(scalars(e["data"]), host(e["dtype"])).reshape(e["shape"])


def tensor(e, grad=False):
    t = paddle.to_tensor(decode(e)).astype(e["dtype"])
    t.stop_gradient = not grad
    return t


def pick(rng, options):
    return options[rng.integers(len(options))]


def draw(rng, shape, dtype="float32", wide=False):
    """An encoded array of short exact numbers; `wide` ones need all of the dtype."""
    a = rng.integers(-120, 121, shape)
    if dtype == "bool":
        a = a > 0
    elif "int" in dtype:
        a = a * (np.iinfo(dtype).max // 127 - 1 if wide and "8" not in dtype else 1)
    else:
        a = a / 4 + (2.0**-30 if wide and dtype in ("float64", "complex128") else 0)
        if "complex" in dtype:
            a = a + 0.5j * rng.integers(-9, 10, shape)
    return encode(np.asarray(a).astype(host(dtype)), dtype)


def check(got, want, tol=0.0):
    np.testing.assert_allclose(got, want, rtol=tol, atol=tol, strict=True)


# ---- set_value


def numpy_key(shape, attrs):
    """The NumPy index that the operator attributes stand for."""
    key = [slice(None)] * len(shape)
    if len({a % max(len(shape), 1) for a in attrs["axes"]}) < len(attrs["axes"]):
        raise IndexError("repeated axis")
    for start, end, step, axis in zip(*(attrs[k] for k in ATTRS[:4]), strict=True):
        key[axis] = slice(start, end, step)
    for axis in attrs["decrease_axes"]:
        (key[axis],) = range(shape[axis])[key[axis]]
    for axis in sorted(attrs["none_axes"], reverse=True):
        key.insert(axis, None)
    return (*key, ...)


def numpy_set_value(case):
    out, dtype = decode(case["x"]), case["x"]["dtype"]
    if "value" in case:
        value = decode(case["value"])
    elif dtype == "bfloat16":
        fraction, exponent = np.frexp(np.array(case["values"], "float64"))
        value = np.ldexp(np.round(fraction * 256), exponent - 8).reshape(case["shape"])
    else:
        value = np.array(scalars(case["values"]), dtype).reshape(case["shape"])
    key = numpy_key(out.shape, case["attrs"])
    out[key] = value if "complex" in dtype else value.real
    result = {"out": encode(out, dtype)}
    if "out_grad" in case:
        grad, source = decode(case["out_grad"]), np.full(out.shape, -1)
        source[key] = np.arange(value.size).reshape(value.shape)
        sums = np.bincount(source[source >= 0], grad[source >= 0], value.size)
        result["x_grad"] = encode(np.where(source < 0, grad, 0))
        result["value_grad"] = encode(sums.astype(dtype).reshape(value.shape))
    return result


def paddle_set_value(case):
    attrs, grad = [case["attrs"][k] for k in ATTRS], "out_grad" in case
    x = tensor(case["x"], grad)
    if "value" in case:
        value = tensor(case["value"], grad)
        out = ops.set_value_with_tensor(x, value, *attrs)
    else:
        out = ops.set_value(x, *attrs, case["shape"], scalars(case["values"]))
    result = {"out": encode(out)}
    if grad:
        try:
            out.backward(tensor(case["out_grad"]))
        except (ValueError, RuntimeError):
            return result | {"grad_error": True}
        result |= {"x_grad": encode(x.grad), "value_grad": encode(value.grad)}
    return result


def attempt(run, case):
    try:
        return run(case)
    except (ValueError, IndexError, TypeError, OverflowError, RuntimeError):
        return {"error": True}


def isolated(run, case):
    """`attempt` in a child process, since Paddle can corrupt its own heap."""
    read, write = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            with open(write, "w") as pipe:
                json.dump(attempt(run, case), pipe)
        finally:
            os._exit(0)
    os.close(write)
    with open(read) as pipe:
        text = pipe.read()
    os.waitpid(pid, 0)
    return json.loads(text) if text else {"crash": True}


def make_case(x, slices=(), value=None, decrease=(), none=(), values=None, shape=(1,)):
    """`slices` holds (start, end, step, axis) tuples."""
    columns = [[int(s[i]) for s in slices] for i in range(4)]
    attrs = dict(zip(ATTRS, [*columns, list(decrease), list(none)], strict=True))
    if value is None:
        fields = {"values": values, "shape": list(shape)}
        return {"op": "set_value", "attrs": attrs, "x": x, **fields}
    return {"op": "set_value_with_tensor", "attrs": attrs, "x": x, "value": value}


def draw_slice(rng, n):
    def bound():
        if rng.random() < 0.15:
            return pick(rng, [INT_MAX, INT_MIN, 2**63 - 1, -(2**63), -1])
        return int(rng.integers(-n - 2, n + 3))

    for _ in range(pick(rng, [1, 30, 30, 30, 30, 30, 30, 30])):
        s = bound(), bound(), pick(rng, [1, 1, 1, 2, 2, 3, 7, -1, -1, -1, -2, -3])
        if range(n)[slice(*s)]:
            break
    return s


def draw_case(rng, dtype):
    rank = pick(rng, [1, 1, 2, 2, 2, 3, 3, 3, 4, 5])
    shape = [100]
    while math.prod(shape) > 64:
        shape = rng.integers(1 if rank > 2 else 2, [10, 7, 6, 5, 4][rank - 1], rank)
        shape = shape.tolist()
    if rng.random() < 0.03:
        shape[rng.integers(rank)] = 0
    slices, decrease, none = [], [], []
    for axis, n in enumerate(shape):
        if n and rng.random() < 0.2:
            i = int(rng.integers(-n, n))
            slices.append((i, i + 1 or INT_MAX, 1, axis))
            decrease.append(axis)
        elif rng.random() < 0.85 - 0.08 * rank:
            slices.append((*draw_slice(rng, n), axis))
            if len(range(n)[slice(*slices[-1][:3])]) == 1 and rng.random() < 0.2:
                decrease.append(axis)
    if rng.random() < 0.25:
        rng.shuffle(slices)
    if rng.random() < 0.25:
        none = sorted(rng.integers(0, rank + 1, pick(rng, [1, 1, 2])).tolist())
    x = draw(rng, shape, dtype)
    key = numpy_key(shape, make_case(x, slices, None, decrease, none)["attrs"])
    dims = [d if d and rng.random() < 0.85 else 1 for d in np.empty(shape)[key].shape]
    if rng.random() < 0.3:
        dims = dims[rng.integers(len(dims) + 1) :]
    if rng.random() < 0.12:
        dims = [1] * pick(rng, [1, 2]) + dims
    if rng.random() < 0.25:
        dims = pick(rng, [dims, [1]])
        values = draw(rng, dims, dtype, wide=dtype != "int64")["data"]
        return make_case(x, slices, None, decrease, none, values, dims)
    value = draw(rng, dims, dtype, wide=rng.random() < 0.5)
    case = make_case(x, slices, value, decrease, none)
    return case | ({"out_grad": draw(rng, shape, dtype)} if dtype in FLOATS else {})


def edge_cases(rng):
    """Corners in which Paddle and NumPy agree."""
    for _ in range(4):
        yield make_case(draw(rng, []), values=draw(rng, [1])["data"])
    for dtype in DTYPES:
        x = draw(rng, [2, 3], dtype)
        yield make_case(x, values=draw(rng, [1], dtype, dtype != "int64")["data"])
        number = float(rng.uniform(0.1, 100))
        yield make_case(x, [(1, 2, 1, 1)], values=[number])
        yield make_case(x, [(0, 1, 1, 0)], values=[True, 2, 0], shape=[3])
    yield make_case(draw(rng, [3], "int64"), values=[2**53 - int(rng.integers(99))])
    yield make_case(draw(rng, [3], "int32"), [(0, 2, 1, 0)], values=[-2.75])
    for end in (-1, -5, -6, INT_MIN, 0):
        case = make_case(draw(rng, [5]), [(4, end, -1, 0)], draw(rng, [1]))
        yield case | {"out_grad": draw(rng, [5])}
    for dims in ([3, 4], [4], [3, 1]):
        flips = [(INT_MAX, INT_MIN, -1, axis) for axis in (0, 1)]
        case = make_case(draw(rng, [3, 4]), flips, draw(rng, dims))
        yield case | {"out_grad": draw(rng, [3, 4])}


def error_cases(rng):
    for dtype in rng.choice(DTYPES, 6).tolist():
        a, b = rng.integers(3, 6, 2).tolist()
        x, one, rows = draw(rng, [a, b], dtype), draw(rng, [1], dtype), (0, 2, 1, 0)
        bad = {
            "zero_step": ([(0, 2, 0, rng.integers(2))], one),
            "axis_out_of_range": ([(0, 1, 1, rng.integers(2, 5))], one),
            "decreased_axis_longer_than_one": ([rows], one, [0]),
            "value_dim_mismatch": ([rows], draw(rng, [b - 1], dtype)),
            "value_same_size_other_shape": ([rows], draw(rng, [b, 2], dtype)),
            "value_rank_too_high": ([rows], draw(rng, [2, 2, b], dtype)),
            "value_misfits_none_axis": ([rows], draw(rng, [2, b], dtype), [], [1]),
        }
        for reason, args in bad.items():
            yield make_case(x, *args) | {"reason": reason}


def divergent_cases(rng):
    """Pairs of a class name (None: left to `explain`) and a case that shows it."""
    for dims in ([1, 4], [3, 1], [1, 1, 4]):
        case = make_case(draw(rng, [3, 4]), value=draw(rng, dims))
        yield None, case | {"out_grad": draw(rng, [3, 4])}
    for dtype in rng.choice(DTYPES[1:], 3, replace=False).tolist():

        def arr(*shape, dtype=dtype):
            return draw(rng, shape, dtype)

        x, row, huge = arr(3, 4), (0, 1, 1, 0), (0, 3, 2**63 - 1, 0)
        cube, ends = arr(3, 2, 2), [(0, 1, 1, 1), (1, 2, 1, 2)]
        big, small = 2**53 + 2 * int(rng.integers(99)) + 1, int(rng.integers(128, 999))
        half = 1 + (4 * int(rng.integers(99)) + 1) * 2.0**-11 + 2.0**-30
        f16, f32, i8, i64 = (arr(3, dtype=d) for d in ("float16", "float32", "int8", "int64"))
        pair = arr(2)["data"]
        yield from [
            ("rank0_rejected", make_case(arr(), value=arr())),
            ("rank0_rejected", make_case(arr(), values=arr(1)["data"])),
            ("rank_above_6_rejected", make_case(arr(2, *[1] * 6), [row], arr())),
            ("empty_value_rejected", make_case(x, [(1, 1, 1, 0)], arr(0, 4))),
            ("full_fill_value_rank_rejected", make_case(x, value=arr(1, 1, 1))),
            ("mixed_dtype_rejected", make_case(f32, [row], arr(dtype="int32"))),
            ("complex_promotes_x", make_case(f32, [row], arr(dtype="complex64"))),
            ("decreased_empty_axis_ignored", make_case(x, [(3, 4, 1, 0)], arr(), [0])),
            ("empty_x_unchecked", make_case(arr(0, 3), [row], arr(5))),
            ("repeated_axis_last_wins", make_case(x, [row, (1, 3, 1, 0)], arr())),
            ("unsorted_none_axes", make_case(x, [], arr(3, 1, 4, 1), [], [2, 1])),
            ("unsorted_decrease_axes", make_case(cube, ends, arr(3), [2, 1], [0])),
            ("huge_step_overflow", make_case(i64, [huge], values=[small])),
            ("scalar_int_through_double", make_case(i64, [row], values=[big])),
            ("scalar_overflow_wraps", make_case(i8, [row], values=[small])),
            ("scalar_imag_dropped", make_case(f32, [row], values=[[small, 1.0]])),
            ("scalar_rounded_twice", make_case(f16, [row], values=[half])),
            ("values_length_unchecked", make_case(x, [row], values=pair)),
            ("negative_axis", make_case(x, [(1, 3, 1, pick(rng, [-1, -2]))], arr())),
        ]


def explain(case, got, want):
    """The class of a disagreement that no case was labelled with."""
    shape, attrs = case["x"]["shape"], case["attrs"]
    dims = case["value"]["shape"] if "value" in case else case["shape"]
    if got.get("error") and not any(attrs.values()) and len(dims) > len(shape):
        return "full_fill_value_rank_rejected"
    if "out_grad" in case and got.get("out") == want["out"]:
        slices = zip(*(attrs[k] for k in ATTRS[:4]), strict=True)
        if all(bounds == [0, shape[axis], 1] for *bounds, axis in slices):
            if "value_grad" in got:
                got["value_grad"] = None  # partly uninitialised memory
            return "grad_whole_tensor_broadcast"
        if attrs["none_axes"]:
            return "grad_ignores_none_axes"
    raise AssertionError(f"unexplained disagreement: {case} {got} {want}")


def record_set_value(rng):
    agreed, divergent = [], []

    def add(case, why=None):
        want = attempt(numpy_set_value, case)
        undefined = why == "negative_axis"  # Paddle indexes outside its own arrays
        got = {"undefined": True} if undefined else isolated(paddle_set_value, case)
        if "value_grad" in got and not case["x"]["data"]:  # never written by Paddle
            got["value_grad"], why = None, "grad_empty_x_uninitialised"
        if got == want:
            assert not why and ("error" in got) == ("reason" in case), (why, case)
            agreed.append(case | got)
        else:
            why = why or explain(case, got, want)
            divergent.append(case | {"why": why, "paddle": got, "numpy": want})

    for case in edge_cases(rng):
        add(case)
    while len(agreed) < 570:
        add(draw_case(rng, pick(rng, DTYPES + FLOATS * 3)))
    for case in error_cases(rng):
        add(case)
    for why, case in divergent_cases(rng):
        add(case, why)
    return {"set_value": agreed, "set_value_divergent": divergent}


# ---- dequantize_log, embedding and SelectedRows


def record_dequantize_log(rng):
    cases = []
    for i, shape in enumerate([[256], [16, 16], [4, 8, 8], [], [0, 3], [7], [2, 1, 5]]):
        codes = rng.permutation(np.arange(-128, 128, dtype="int8"))
        x = codes[: math.prod(shape)].reshape(shape)
        table = np.exp2((np.arange(128) - rng.integers(100, 140)) / 8).astype("float32")
        if i % 3 == 1:  # a zero entry: code -128 gives -0.0
            table[0] = 0
        if i % 3 == 2:  # the table need be neither sorted nor positive
            table = decode(draw(rng, [128]))
        case = {"x": encode(x), "dict": encode(table)}
        out = ops.dequantize_log(tensor(case["x"]), tensor(case["dict"]))
        want = np.where(x < 0, -table[x & 127], table[x & 127])
        assert out.numpy().tobytes() == want.tobytes()
        cases.append(case | {"out": encode(out)})
    return {"dequantize_log": cases}


def encode_rows(t):
    s = t.get_selected_rows() if isinstance(t, paddle.Tensor) else t
    value = encode(np.array(s.get_tensor()))
    return {"rows": s.rows(), "height": s.height(), "value": value}


def densify(rows, value, height):
    dense = np.zeros((height, value.shape[-1]), value.dtype)
    np.add.at(dense, rows, value)
    return dense


def backprop_rows(table, rows, value):
    """Give `table` the SelectedRows gradient (rows, value) and return it."""
    ops.embedding(paddle.to_tensor(rows), table, -1, True).backward(tensor(value))
    return table.grad


def record_embedding(rng):
    cases = []
    for i in range(60):
        dtype, height, width = pick(rng, FLOATS), *rng.integers([3, 1], [9, 5]).tolist()
        ids = rng.integers(height, size=rng.integers(1, [9, 5, 4][i % 3], i % 3 + 1))
        ids = ids.astype(pick(rng, ["int32", "int64"]))
        used = int(pick(rng, ids.ravel()))
        api = pick(rng, [None, None, used, used - height, -1, 0])
        pad = -1 if api is None else api % height
        case = {"ids": encode(ids), "weight": draw(rng, [height, width], dtype)}
        case |= {"api_padding_idx": api, "padding_idx": pad}
        case["out_grad"] = draw(rng, [*ids.shape, width], dtype)
        for name, save in (("sparse_grad", encode_rows), ("dense_grad", encode)):
            weight = tensor(case["weight"], grad=True)
            out = paddle.nn.functional.embedding(
                tensor(case["ids"]), weight, api, sparse=name == "sparse_grad"
            )
            out.backward(tensor(case["out_grad"]))
            case |= {"out": encode(out), name: save(weight.grad)}
        keep, grad = ids != pad, decode(case["out_grad"])
        check(out.numpy(), decode(case["weight"])[ids] * keep[..., None])
        check(decode(case["dense_grad"]), densify(ids[keep], grad[keep], height))
        check(decode(case["sparse_grad"]["value"]), grad.reshape(-1, width))
        assert case["sparse_grad"]["rows"] == ids.ravel().tolist()
        cases.append(case | {"padding_used": not keep.all()})
    return {"embedding": cases}


def record_merge(rng):
    cases = []
    for i in range(40):
        dtype, height, width = pick(rng, FLOATS), *rng.integers([3, 1], [9, 5]).tolist()
        if i % 4:
            rows = rng.integers(height, size=rng.integers(3, 12))
        else:
            rows = rng.permutation(height)[: rng.integers(1, height + 1)]
        value = draw(rng, [len(rows), width], dtype)
        table = tensor(draw(rng, [height, width], dtype), grad=True)
        x = backprop_rows(table, rows, value)
        out, unique = encode_rows(ops.merge_selected_rows(x)), np.unique(rows)
        order = unique if len(unique) < len(rows) else rows
        assert out["rows"] == order.tolist()
        check(decode(out["value"]), densify(rows, decode(value), height)[order])
        ascending = out["rows"] == unique.tolist()
        cases.append({"x": encode_rows(x), "out": out, "out_sorted": ascending})
    return {"merge_selected_rows": cases}


# ---- Optimizers. Hyperparameters are exact in float32, which Paddle rounds them to.


def numpy_trajectory(name, h, table, steps):
    p = decode(table).astype("float64")
    lr, eps = h["learning_rate"], h.get("epsilon")
    m, mean = np.zeros_like(p), np.zeros_like(p)
    v = np.full_like(p, h.get("initial_accumulator_value", 0))
    for t, step in enumerate(steps, 1):
        g = densify(step["rows"], decode(step["value"]).astype("float64"), len(p))
        if name == "sgd":
            p = p - lr * g
        elif name == "momentum":
            m = h["momentum"] * m + g
            p = p - lr * (g + h["momentum"] * m if h["use_nesterov"] else m)
        elif name == "adagrad":
            v = v + g * g
            p = p - lr * g / (np.sqrt(v) + eps)
        elif name == "rmsprop":
            v = h["rho"] * v + (1 - h["rho"]) * g * g
            mean = h["rho"] * mean + (1 - h["rho"]) * g * h["centered"]
            m = h["momentum"] * m + lr * g / np.sqrt(v - mean * mean + eps)
            p = p - m
        else:
            b1, b2 = h["beta1"], h["beta2"]
            live = np.isin(np.arange(len(p)), step["rows"])[:, None]
            live |= not h["lazy_mode"]
            m = np.where(live, b1 * m + (1 - b1) * g, m)
            v = np.where(live, b2 * v + (1 - b2) * g * g, v)
            p = p - live * lr * m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)
        yield p.astype(table["dtype"])


def paddle_trajectory(name, h, table, steps, adam_class):
    dtype = table["dtype"]
    p = paddle.create_parameter(table["shape"], dtype)
    p.set_value(decode(table))
    m, v = paddle.zeros_like(p), paddle.zeros_like(p)
    cls = {"sgd": "SGD", "rmsprop": "RMSProp"}.get(name, name.title())
    optimizer = getattr(paddle.optimizer, cls)(parameters=[p], **h)
    for t, step in enumerate(steps, 1):
        grad = backprop_rows(p, step["rows"], step["value"])
        assert grad.is_selected_rows()
        if name == "adam" and not adam_class:
            # Passing the beta powers in keeps the kernel from advancing them early.
            b1, b2 = h["beta1"], h["beta2"]
            lr, *powers = (paddle.to_tensor([s], dtype) for s in (h["learning_rate"], b1**t, b2**t))
            inputs = p, grad, lr, m, v, None, *powers, None, None
            attrs = b1, b2, h["epsilon"], h["lazy_mode"], 1000, False, True, False
            with paddle.no_grad():
                ops.adam_(*inputs, *attrs)
        else:
            optimizer.step()
        optimizer.clear_grad()
        yield p.numpy()


def record_optimizers(rng):
    def trajectory(name, h, dtype, why=None):
        h = {"learning_rate": pick(rng, [0.5, 0.125, 0.03125]), **h}
        table, steps = draw(rng, [8, 3], dtype), []
        for t in range(5):
            rows = rng.integers(7, size=rng.integers(2, 5)).tolist()
            rows = sorted(set(rows)) if t == 2 else [*rows, rows[0]]
            if why == "unsorted_unique_rows_dropped":
                rows = sorted(rng.permutation(7)[:3].tolist(), reverse=True)
            value = decode(draw(rng, [len(rows), 3], dtype)) / 16
            steps.append({"rows": rows, "value": encode(value)})
        adam_class = why == "adam_bias_correction_ahead"
        got = list(paddle_trajectory(name, h, table, steps, adam_class))
        want = list(numpy_trajectory(name, h, table, steps))
        tol = 1e-5 if dtype == "float32" else 1e-12
        assert np.allclose(got, want, tol, tol) == (why is None), (name, h, why)
        for step, a, b in zip(steps, got, want, strict=True):
            step |= {"table": encode(a)} | ({"numpy_table": encode(b)} if why else {})
        case = {"optimizer": name, "hyper": h, "table": table, "steps": steps}
        return case | ({"why": why} if why else {})

    agreed, divergent = [], []
    for dtype in FLOATS:
        for flag in (False, True):
            for eps in (2.0**-20, 0.125):
                mu, decay = pick(rng, [0.5, 0.875]), pick(rng, [0.75, 0.96875])
                adam = {"beta1": mu, "beta2": decay, "epsilon": eps, "lazy_mode": True}
                rms = {"rho": decay, "epsilon": eps, "centered": flag}
                configs = {
                    "sgd": {},
                    "momentum": {"momentum": mu, "use_nesterov": flag},
                    "adagrad": {"epsilon": eps, "initial_accumulator_value": flag / 4},
                    "rmsprop": rms | {"momentum": pick(rng, [0.0, mu])},
                    "adam": adam,
                }
                agreed += [trajectory(n, h, dtype) for n, h in configs.items()]
            divergent.append(trajectory("adam", adam, dtype, "adam_bias_correction_ahead"))
        for name, h, why in [
            ("adam", adam | {"lazy_mode": False}, "adam_idle_row_epsilon"),
            ("momentum", configs["momentum"], "unsorted_unique_rows_dropped"),
            ("rmsprop", configs["rmsprop"], "unsorted_unique_rows_dropped"),
        ]:
            divergent.append(trajectory(name, h, dtype, why))
    return {"optimizers": agreed, "optimizers_divergent": divergent}


# ---- Views, LoD and files


def record_views(rng):
    cases = []
    for _ in range(100):
        shape = rng.integers(2, 5, rng.integers(1, 4)).tolist()
        flat = np.arange(math.prod(shape), dtype="float32")
        want, steps = flat.reshape(shape), []
        view = base = paddle.to_tensor(want)
        if rng.random() < 0.2:
            dims, strides = rng.integers(1, 4, 2), rng.integers(-3, 5, 2)
            spans = (dims - 1) * strides
            low, high = -spans[spans < 0].sum(), flat.size - spans[spans > 0].sum()
            if low < high:
                offset = int(rng.integers(low, high))
                args = {"shape": dims.tolist(), "strides": strides.tolist()}
                view = view.as_strided(*args.values(), offset * 4)
                want = flat[offset + np.tensordot(strides, np.indices(dims), 1)]
                steps.append({"op": "as_strided", **args, "offset": offset})
        while want.ndim and want.size and (not steps or rng.random() < 0.45):
            if want.ndim > 1 and rng.random() < 0.35:
                perm = rng.permutation(want.ndim).tolist()
                view, want = view.transpose(perm), want.transpose(perm)
                steps.append({"op": "transpose", "perm": perm})
                continue
            key = []
            for n in want.shape:
                bounds = np.clip(draw_slice(rng, n), INT_MIN, INT_MAX).tolist()
                whole, index = [0, n, 1], int(rng.integers(-n, n))
                key.append(pick(rng, [bounds, bounds, whole, whole, index]))
            steps.append({"op": "index", "key": key})
            key = tuple(slice(*k) if isinstance(k, list) else k for k in key)
            view, want = view[key], np.asarray(want[key])
        offset, strides = view.offset // 4, np.array(view.strides, "int64")
        check(view.numpy(), want)
        check(flat[offset + np.tensordot(strides, np.indices(want.shape), 1)], want)
        assert view._is_shared_buffer_with(base)
        case = {"base_shape": shape, "steps": steps, "shape": list(view.shape)}
        case |= {"strides": view.strides, "offset": offset, "values": encode(view)}
        cases.append(case | {"is_contiguous": view.is_contiguous()})
    return {"views": cases}


def record_sequence_pool(rng):
    weights = {  # how much each row of a sequence counts towards its result
        "SUM": np.ones_like,
        "AVERAGE": lambda s: np.ones_like(s) / len(s),
        "SQRT": lambda s: np.ones_like(s) / math.sqrt(len(s)),
        "MAX": lambda s: np.indices(s.shape)[0] == s.argmax(0),
        "FIRST": lambda s: np.indices(s.shape)[0] == 0,
        "LAST": lambda s: np.indices(s.shape)[0] == len(s) - 1,
    }
    cases = []
    for kind in list(weights) * 8:
        lengths = [*rng.integers(0, 4, rng.integers(1, 4)), 4]
        lod = [[0, *np.cumsum(rng.permutation(lengths)).tolist()]]
        if rng.random() < 0.3:
            lod.insert(0, [0, int(rng.integers(len(lengths))), len(lengths)])
        dtype, tail = pick(rng, FLOATS), pick(rng, [[1], [3], [3], [2, 2]])
        data = np.floor(decode(draw(rng, [lod[-1][-1], *tail], dtype)) / 4) / 2
        pad = pick(rng, [0.0, 0.0, -1.5])
        case = {"x": encode(data), "lod": lod, "pooltype": kind, "pad_value": pad}
        case["out_grad"] = draw(rng, [len(lengths), *tail], dtype)
        x = tensor(case["x"], grad=True)
        x.get_tensor().set_lod(lod)
        out = ops.sequence_pool(x, False, kind, pad)
        out = out[0] if isinstance(out, (tuple, list)) else out
        out.backward(tensor(case["out_grad"]))
        want, grad = np.full(out.shape, pad, dtype), np.zeros_like(data)
        for i, row_grad in enumerate(decode(case["out_grad"])):
            span = slice(*lod[-1][i : i + 2])
            if len(data[span]):
                w = weights[kind](data[span])
                want[i], grad[span] = (w * data[span]).sum(0), w * row_grad
        check(out.numpy(), want, 1e-6)
        check(x.grad.numpy(), grad, 1e-6)
        case |= {"out": encode(out), "out_lod": out.get_tensor().lod()}
        cases.append(case | {"x_grad": encode(x.grad)})
    return {"sequence_pool": cases}


def write_files(rng, folder):
    folder.mkdir(exist_ok=True)
    params = {
        "linear.weight": draw(rng, [3, 2]),
        "norm.scale": draw(rng, [4], "bfloat16"),
        "embedding.codes": draw(rng, [2, 5], "int8"),
        "temperature": draw(rng, []),
    }
    state = {key: tensor(e) for key, e in params.items()}
    for i, t in enumerate(state.values()):
        t.name = f"param_{i}"
    paddle.save(state, str(folder / "model.pdparams"))
    loaded = paddle.load(str(folder / "model.pdparams"))
    assert {key: encode(t) for key, t in loaded.items()} == params
    names = {key: t.name for key, t in state.items()}
    expected = {"model.pdparams": {"tensors": params, "names": names}}

    lod = [[0, 1, 3], [0, *np.cumsum(rng.integers(1, 4, 3)).tolist()]]
    for name, value, offsets in [
        ("dense_lod.pdtensor", draw(rng, [lod[1][-1], 2]), lod),
        ("dense_int64.pdtensor", draw(rng, [1, 130], "int64"), []),
        ("dense_bfloat16.pdtensor", draw(rng, [2, 3], "bfloat16"), []),
        ("dense_scalar.pdtensor", draw(rng, [], "float64"), []),
    ]:
        t = tensor(value)
        if offsets:
            t.get_tensor().set_lod(offsets)
        paddle.save(t, str(folder / name), use_binary_format=True)
        loaded = core.DenseTensor()
        core.load_dense_tensor(loaded, str(folder / name))
        assert encode(paddle.to_tensor(np.array(loaded))) == value
        assert loaded.lod() == offsets
        expected[name] = {"value": value, "lod": offsets}

    rows, value = rng.integers(9, size=3).tolist(), draw(rng, [4, 2])
    sparse = core.SelectedRows([*rows, rows[0]], 9)
    sparse.get_tensor().set(decode(value), core.CPUPlace())
    name = "selected_rows.pdtensor"
    paddle.save(sparse, str(folder / name), use_binary_format=True)
    expected[name] = encode_rows(paddle.load(str(folder / name)))
    assert expected[name] == {"rows": [*rows, rows[0]], "height": 9, "value": value}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("--seed", type=int, required=True)
    args = parser.parse_args()
    paddle.set_device("cpu")
    args.out_dir.mkdir(parents=True, exist_ok=True)
    recorders = [record_set_value, record_dequantize_log, record_embedding]
    recorders += [record_merge, record_optimizers, record_views, record_sequence_pool]
    for i, recorder in enumerate(recorders, 1):
        for name, cases in recorder(np.random.default_rng([args.seed, i])).items():
            with open(args.out_dir / f"{name}.jsonl", "w") as file:
                for n, case in enumerate(cases):
                    line = {"id": n, **case}
                    json.dump(line, file, separators=(",", ":"), allow_nan=False)
                    file.write("\n")
            print(f"{name}: {len(cases)} cases")
    write_files(np.random.default_rng([args.seed, 0]), args.out_dir / "files")


if __name__ == "__main__":
    main()
