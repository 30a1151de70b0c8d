"""Slice assignment into a donated array, beside ``.at[].set`` and in-place assignment elsewhere."""

import statistics

import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import measure
from benchmarks.measure import Stepper, target
from benchmarks.sizes import sized
from benchmarks.step import PLAIN

PATTERNS = [
    ((2**24,), "::2"),
    ((16_777_213,), "5::3"),
    ((4096, 4096), "512:2560, 512:2560"),
    ((4096, 4096), "::2, :"),
    ((4096, 4096), ":, ::2"),
    ((4096, 4096), "::-2, ::-2"),
    ((4096, 4096), "::-1, 100:3000"),
    ((4099, 4093), ":, ::2"),
    ((4099, 4093), "::2, 1::3"),
    ((4099, 4093), "::3, :"),
    ((256, 256, 256), ":, ::2, ::-1"),
    ((251, 257, 263), "1::2, :, ::5"),
    ((32, 64, 96, 96), ":, :, ::2, ::2"),
    ((31, 61, 97, 89), ":, 3:40, ::-3, :"),
    ((64, 224, 224, 3), ":, ::2, ::2, :"),
    ((32, 331, 331, 4), ":, 1::2, ::3, :"),
    ((2048, 2047, 2), "::2, ::-2, :"),
    ((64, 224, 224, 4), ":, :, :, :3"),
]
PATTERNS = sized(PATTERNS, tiny=[((301, 257), "::2, 1::3"), ((64, 63, 32), ":, ::2, ::-1")])
OTHERS = [PLAIN, ".at[].set", "NumPy", "PyTorch", "Paddle"]
# The speed over a peer to reach in every pattern.
GOALS = {".at[].set": 1, "NumPy": 1, "PyTorch": 0.95}


def parse(text):
    return tuple(
        slice(*(int(n) if n else None for n in part.strip().split(":"))) for part in text.split(",")
    )


def compare(shape, index):
    rng = np.random.default_rng(0)
    x = rng.random(shape, np.float32)
    value = rng.random(x[index].shape, np.float32)
    steps = {}
    for who, backend in {"jaxops": "auto", PLAIN: "xla"}.items():
        with jaxops.backend(backend):
            steps[who] = Stepper(lambda x, v: jaxops.setitem(x, index, v), jnp.array(x), [(value,)])
        assert steps[who].temp_bytes < x.nbytes
    steps[".at[].set"] = Stepper(lambda x, v: x.at[index].set(v), jnp.array(x), [(value,)])
    arrays = {"NumPy": (x.copy(), value)}
    if (torch := measure.peer("torch")) and all((s.step or 1) > 0 for s in index):
        arrays["PyTorch"] = torch.tensor(x), torch.tensor(value)
    if paddle := measure.peer("paddle"):
        arrays["Paddle"] = paddle.to_tensor(x), paddle.to_tensor(value)
    calls = {who: lambda x=x, v=v: x.__setitem__(index, v) for who, (x, v) in arrays.items()}
    x[index] = value
    for step in steps.values():
        assert np.array_equal(step(), x)
    for who, call in calls.items():
        call()
        assert np.array_equal(arrays[who][0], x), who
    return measure.race(steps | calls, 0.04, 4)


def main():
    results = {
        f"{' x '.join(map(str, shape))} `[{text}]`": compare(shape, parse(text))
        for shape, text in PATTERNS
    }
    rows = [[label, times["jaxops"], *map(times.get, OTHERS)] for label, times in results.items()]
    means, goals = ["Geometric mean of the time over jaxops's", 1.0], []
    for who in OTHERS:
        ratios = [times[who] / times["jaxops"] for times in results.values() if who in times]
        means.append(statistics.geometric_mean(ratios) if ratios else None)
        if ratios and who in GOALS:
            goals.append(target(f"least speed over {who}", min(ratios), at_least=GOALS[who]))
    measure.table("Slice assignment (ms)", ["", "jaxops", *OTHERS], [*rows, means])
    measure.targets(goals)
