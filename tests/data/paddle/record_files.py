"""Record the files in `saved/` by running real Paddle (3.3.1, CPU). FORMAT.md describes them.

Usage: python record_files.py OUT_DIR

Run it under NumPy 1 and then under NumPy 2, whose pickles name other modules.
"""

import collections
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle

core = paddle.base.core

DTYPES = ["bool", "int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32"]
DTYPES += ["float64", "complex64", "complex128"]
FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]
HEIGHT, WIDTH = 20, 4


def counting(dtype):
    return paddle.arange(6, dtype="float32").reshape([2, 3]).astype(dtype)


def record_pickles(folder):
    state = {dtype: counting(dtype) for dtype in DTYPES}
    for protocol in (2, 4):
        name = f"numpy{np.__version__[0]}_protocol{protocol}"
        paddle.save(state, str(folder / f"{name}.pdparams"), protocol)
        tensor = counting("float32")
        nested = {
            "model": collections.OrderedDict(weight=counting("bfloat16")),
            "list": [tensor, (tensor.get_tensor(), None)],
            "fortran": np.asfortranarray(tensor.numpy()),
            "empty": np.zeros((0, 3), "float32"),
            "epoch": 3,
            "best": np.float32(0.25),
            "note": "Zoë",
        }
        paddle.save(nested, str(folder / f"{name}.nested"), protocol)


def record_streams(folder):
    with tempfile.TemporaryDirectory() as scratch, open(folder / "dtypes.streams", "wb") as file:
        for dtype in DTYPES + FLOAT8:
            paddle.save(counting(dtype), f"{scratch}/one", use_binary_format=True)
            file.write(Path(scratch, "one").read_bytes())


def record_inference_model(folder):
    layers = paddle.nn.Sequential(paddle.nn.Embedding(5, 3), paddle.nn.Linear(3, 2))
    paddle.save(layers.state_dict(), str(folder / "inference.pdparams"))
    with tempfile.TemporaryDirectory() as scratch:
        paddle.jit.save(layers, f"{scratch}/m", [paddle.static.InputSpec([None], "int64")])
        (folder / "inference.pdiparams").write_bytes(Path(scratch, "m.pdiparams").read_bytes())


class Model(paddle.nn.Layer):
    """The model of docs/migrating.md: a table that trains, and a frozen, log-quantized one."""

    def __init__(self, rng):
        super().__init__()
        self.items = paddle.nn.Embedding(HEIGHT, WIDTH, sparse=True)
        codes = rng.integers(-128, 128, (HEIGHT, WIDTH), np.int8)
        self.register_buffer("codes", paddle.to_tensor(codes))
        self.register_buffer("dict", paddle.to_tensor(np.exp2(np.arange(-127, 1) / 8), "float32"))
        self.norm = paddle.nn.LayerNorm(WIDTH)
        self.dropout = paddle.nn.Dropout(0.1)
        self.out = paddle.nn.Linear(WIDTH, 1)

    def forward(self, ids):
        frozen = paddle._C_ops.dequantize_log(self.codes, self.dict)
        x = (self.items(ids) + paddle.nn.functional.embedding(ids, frozen)).mean(1)
        return self.out(self.dropout(paddle.nn.functional.relu(self.norm(x))))[:, 0]


def record_training(folder):
    rng = np.random.default_rng(0)
    model = Model(rng)
    opt = paddle.optimizer.Adam(0.01, parameters=model.parameters(), lazy_mode=True)
    ids, targets = rng.integers(HEIGHT, size=(10, 6, 3)), rng.standard_normal((10, 6), np.float32)

    def step(i):
        outputs = model(paddle.to_tensor(ids[i]))
        loss = paddle.nn.functional.mse_loss(outputs, paddle.to_tensor(targets[i]))
        loss.backward()
        opt.step()
        opt.clear_grad(set_to_zero=False)
        return loss.item()

    for i in range(5):
        step(i)
    paddle.save(model.state_dict(), str(folder / "model.pdparams"))
    paddle.save(opt.state_dict(), str(folder / "model.pdopt"))
    model.eval()  # No other library draws the same dropout masks.
    later = {"ids": ids[5:], "targets": targets[5:], "outputs": model(paddle.to_tensor(ids[5]))}
    later["losses"] = [step(i) for i in range(5, 10)]
    later["weights"] = model.state_dict()
    paddle.save(later, str(folder / "next_steps.pdparams"))


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    paddle.set_device("cpu")
    paddle.seed(0)
    for record in (record_training, record_pickles, record_streams, record_inference_model):
        record(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
