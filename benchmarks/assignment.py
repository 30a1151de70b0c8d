"""Slice assignment into a donated array, beside ``.at[].set`` and in-place assignment elsewhere."""

import statistics

import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import measure
from benchmarks.measure import Stepper, target

LAST_AXIS, SHORT_RUNS, LONG_RUNS = 8, 2, 0.9
# The shape, the index, and the speed over `.at[].set` to reach.
PATTERNS = [
    ((2**24,), "::2", LAST_AXIS),
    ((16_777_213,), "5::3", SHORT_RUNS),
    ((4096, 4096), "512:2560, 512:2560", LONG_RUNS),
    ((4096, 4096), "::2, :", LONG_RUNS),
    ((4096, 4096), ":, ::2", LAST_AXIS),
    ((4096, 4096), "::-2, ::-2", SHORT_RUNS),
    ((4096, 4096), "::-1, 100:3000", LONG_RUNS),
    ((4099, 4093), ":, ::2", LAST_AXIS),
    ((4099, 4093), "::2, 1::3", SHORT_RUNS),
    ((4099, 4093), "::3, :", LONG_RUNS),
    ((256, 256, 256), ":, ::2, ::-1", SHORT_RUNS),
    ((251, 257, 263), "1::2, :, ::5", SHORT_RUNS),
    ((32, 64, 96, 96), ":, :, ::2, ::2", LAST_AXIS),
    ((31, 61, 97, 89), ":, 3:40, ::-3, :", LONG_RUNS),
]
OTHERS = [".at[].set", "NumPy", "PyTorch", "Paddle"]


def parse(text):
    return tuple(
        slice(*(int(n) if n else None for n in part.strip().split(":"))) for part in text.split(",")
    )


def compare(shape, index):
    rng = np.random.default_rng(0)
    x = rng.random(shape, np.float32)
    value = rng.random(x[index].shape, np.float32)
    ours = Stepper(lambda x, v: jaxops.setitem(x, index, v), jnp.array(x), [(value,)])
    plain = Stepper(lambda x, v: x.at[index].set(v), jnp.array(x), [(value,)])
    arrays = {"NumPy": (x.copy(), value)}
    if (torch := measure.peer("torch")) and all((s.step or 1) > 0 for s in index):
        arrays["PyTorch"] = torch.tensor(x), torch.tensor(value)
    if paddle := measure.peer("paddle"):
        arrays["Paddle"] = paddle.to_tensor(x), paddle.to_tensor(value)
    calls = {who: lambda x=x, v=v: x.__setitem__(index, v) for who, (x, v) in arrays.items()}
    x[index] = value
    for step in (ours, plain):
        assert np.array_equal(step(), x)
    for who, call in calls.items():
        call()
        assert np.array_equal(arrays[who][0], x), who
    assert ours.temp_bytes < x.nbytes
    return measure.race({"jaxops": ours, ".at[].set": plain} | calls, 0.08, 8)


def main():
    rows, goals, over = [], [], {who: [] for who in OTHERS}
    for shape, text, goal in PATTERNS:
        times = compare(shape, parse(text))
        label = f"{' x '.join(map(str, shape))} `[{text}]`"
        for who in filter(times.get, OTHERS):
            over[who].append(times[who] / times["jaxops"])
        rows.append([label, times["jaxops"], *map(times.get, OTHERS)])
        goals.append(
            target(f"{label}, speed over `.at[].set`", over[".at[].set"][-1], at_least=goal)
        )
    measure.table("Slice assignment (ms)", ["", "jaxops", *OTHERS], rows)
    if over["Paddle"]:
        goals.append(target("least speed over Paddle", min(over["Paddle"]), at_least=1))
    mean = statistics.geometric_mean(over["NumPy"])
    measure.targets([*goals, target("geometric mean of speed over NumPy", mean, at_least=1)])
