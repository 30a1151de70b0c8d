"""Record the runs in `runs/` with real Paddle (3.3.1, CPU). FORMAT.md describes them.

Usage: python record_runs.py OUT_DIR
"""

import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.optimizer import Adagrad, Adam, Adamax, AdamW, Momentum, lr

HEIGHT, WIDTH, STEPS = 12, 3, 4


class Model(nn.Layer):
    def __init__(self, sparse):
        super().__init__()
        self.items = nn.Embedding(HEIGHT, WIDTH, sparse=sparse)
        self.norm = nn.LayerNorm(WIDTH)
        self.hidden = nn.Linear(WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, 1)

    def forward(self, ids):
        x = self.norm(self.items(ids).mean(1))
        return self.out(paddle.tanh(self.hidden(x)))[:, 0]


def halving():
    return lr.ExponentialDecay(0.1, 0.5)


def record(path, optimizer, rate, *, sparse=False, epoch=1, idle=0, **options):
    """Save a checkpoint after `STEPS` steps and `idle` more, and the weights `STEPS` steps later.

    A scheduler advances once in `epoch` steps.
    """
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        model = Model(sparse)
        opt = optimizer(rate, parameters=model.parameters(), **options)
        rng = np.random.default_rng(0)
        ids = rng.integers(HEIGHT, size=(2 * STEPS, 4, 2))
        ids[:, 0, 0] = ids[:, 1, 0]  # Without a duplicate, Paddle's momentum loses rows.
        targets = rng.standard_normal((2 * STEPS, 4), np.float32)

        def step(i):
            opt.clear_grad(set_to_zero=False)
            outputs = model(paddle.to_tensor(ids[i]))
            nn.functional.mse_loss(outputs, paddle.to_tensor(targets[i])).backward()
            opt.step()
            if isinstance(rate, lr.LRScheduler) and (i + 1) % epoch == 0:
                rate.step()

        for i in range(STEPS):
            step(i)
        if idle:  # These repeat the last gradient at a rate of zero, which is quick.
            opt.set_lr(0.0)
            for _ in range(idle):
                opt.step()
            opt.set_lr(rate)
        paddle.save({"model": model.state_dict(), "opt": opt.state_dict()}, f"{path}.checkpoint")
        for i in range(STEPS, 2 * STEPS):
            step(i)
    later = {"ids": ids[STEPS:], "targets": targets[STEPS:], "weights": model.state_dict()}
    paddle.save(later, f"{path}.later")


def record_master_weights(source, path, dtype):
    """A float32 run as AdamW keeps it for a 16-bit model. No CPU kernel can step such a model."""
    run = paddle.load(str(source))
    with paddle.utils.unique_name.guard():
        model = Model(False)
        model.set_state_dict(run["model"])
        model.to(dtype=dtype)
        opt = AdamW(halving(), parameters=model.parameters(), multi_precision=True)
        opt._create_accumulators(
            paddle.base.framework.default_main_program().global_block(), model.parameters()
        )
    moments = {key: run["opt"].get(key.replace("_fp32_master_0", "")) for key in opt.state_dict()}
    masters = opt.state_dict()["master_weights"]
    for weight in run["model"].values():
        masters[weight.name].set_value(weight)
    opt.set_state_dict(moments | {"master_weights": masters})
    paddle.save({"model": model.state_dict(), "opt": opt.state_dict()}, str(path))


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    paddle.set_device("cpu")
    clip = nn.ClipGradByGlobalNorm(0.5)
    record(folder / "adam", Adam, 0.05, beta1=0.8, beta2=0.95, name="named", grad_clip=clip)
    record(folder / "adam_lazy", Adam, halving(), sparse=True, lazy_mode=True)
    record(folder / "adam_not_lazy", Adam, 0.05, sparse=True)
    record(folder / "adam_by_epoch", Adam, halving(), epoch=3)
    record(folder / "adam_2000", Adam, 0.05, idle=2000 - STEPS)
    record(folder / "adam_110000", Adam, 0.05, idle=110_000 - STEPS)
    record(folder / "adamw", AdamW, halving(), weight_decay=0.1)
    record(folder / "adagrad", Adagrad, halving(), sparse=True, initial_accumulator_value=0.1)
    record(folder / "momentum", Momentum, halving(), sparse=True, use_nesterov=True)
    record(folder / "amsgrad", Adam, 0.05, amsgrad=True)
    record(folder / "adamax", Adamax, 0.05)
    for refused in ("amsgrad", "adamax"):
        (folder / f"{refused}.later").unlink()
    for dtype in ("bfloat16", "float16"):
        record_master_weights(folder / "adamw.checkpoint", folder / f"{dtype}.checkpoint", dtype)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
