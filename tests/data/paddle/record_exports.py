"""Record the files in `exports/` with real Paddle (3.3.1, CPU). FORMAT.md describes them.

Usage: python record_exports.py OUT_DIR

Run it again with FLAGS_enable_pir_api=0, which writes only the program in the older format.
"""

import argparse
import collections
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

DTYPES = ["bool", "int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32"]
DTYPES += ["float64", "complex64", "float8_e4m3fn", "float8_e5m2"]

Best = collections.namedtuple("Best", ["metric", "scores"])


class Average:
    def __init__(self, weight):
        self.shadow = {"weight": weight}
        self.counts = ("seen", np.uint16([1, 2]))
        self.best = Best("auc", np.float32([0.5, 0.75]))
        self.itself = self


def counting(dtype):
    return paddle.arange(6, dtype="float32").reshape([2, 3]).astype(dtype)


def record_objects(folder):
    checkpoint = {
        "model": {"weight": counting("float32")},
        "random": paddle.get_rng_state(),
        "args": argparse.Namespace(rate=0.1, layers=[2, 3]),
        "average": Average(counting("bfloat16")),
    }
    paddle.save(checkpoint, str(folder / "objects.pd"))
    history = collections.defaultdict(list, loss=[0.5, 0.25])
    paddle.save({"weight": counting("float32"), "history": history}, str(folder / "history.pd"))


def record_safetensors(folder):
    state = {dtype: counting(dtype) for dtype in DTYPES}
    state |= {"scalar": paddle.to_tensor(2.0), "empty": paddle.zeros([0, 3])}
    paddle.save(state, str(folder / "safetensors.pdparams"), safetensors=True)


def record_distributed_checkpoint(folder):
    with tempfile.TemporaryDirectory() as scratch:
        paddle.distributed.save_state_dict({"weight": counting("float32")}, scratch)
        shutil.copy(Path(scratch, "0.metadata"), folder)


class Deep(nn.Layer):
    """Layers whose names sort out of order, buffers, a branch, and a layer that is never used."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(2, 2, bias_attr=False) for _ in range(11)))
        self.norm = nn.BatchNorm1D(2)
        self.branch = nn.Linear(2, 2)
        self.unused = nn.Linear(2, 5)
        self.register_buffer("scale", paddle.to_tensor(3.0))
        self.register_buffer("shift", paddle.to_tensor([4.0, 5.0]), persistable=False)

    def forward(self, x):
        x = self.norm(self.layers(x)) * self.scale + self.shift
        if x.sum() > 0:
            x = self.branch(x)
        return x


def record_layers(folder):
    model = Deep()
    for weight in model.parameters():
        weight.set_value(paddle.rand(weight.shape))
    tensors = [*model.parameters(), *model.buffers()]
    paddle.save({x.name: x for x in tensors}, str(folder / "deep.expected"))
    paddle.jit.save(model, str(folder / "deep"), [paddle.static.InputSpec([None, 2])])
    paddle.jit.save(
        nn.Embedding(5, 3), str(folder / "one"), [paddle.static.InputSpec([2], "int64")]
    )


def record_static_graph(folder, name):
    paddle.enable_static()
    program = paddle.static.default_main_program()
    x = y = paddle.static.data("x", [None, 2])
    for _ in range(11):
        y = paddle.static.nn.fc(y, 2, bias_attr=False)
    if paddle.framework.use_pir_api():
        seven = nn.initializer.Constant(7.0)
        y += paddle.pir.core.create_persistable_value("float32", [2], "offset", initializer=seven)
    else:
        y += paddle.static.create_global_var([2], 7.0, "float32", persistable=True, name="offset")
    executor, scope = paddle.static.Executor(), paddle.static.global_scope()
    executor.run(paddle.static.default_startup_program())
    paddle.static.save_inference_model(str(folder / name), [x], [y], executor)
    names = [var.name for var in program.list_vars() if var.persistable]
    values = {key: np.array(scope.find_var(key).get_tensor()) for key in names}
    paddle.disable_static()
    paddle.save(values, str(folder / f"{name}.expected"))


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    paddle.set_device("cpu")
    paddle.seed(0)
    if not paddle.framework.use_pir_api():
        return record_static_graph(folder, "legacy")
    for record in (
        record_layers,
        record_objects,
        record_safetensors,
        record_distributed_checkpoint,
    ):
        record(folder)
    record_static_graph(folder, "static")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
