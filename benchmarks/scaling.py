"""How the step's time follows the table, the batch, the dtype and the number of threads."""

import functools

import jax.numpy as jnp

from benchmarks import measure, step
from benchmarks.measure import target
from benchmarks.sizes import sized
from benchmarks.workload import COUNT, HEIGHT, RATES, dense_trainer, optimizer, trainer, workload

# The workload, and the most that its time may be over the reference step's.
VARIANTS = {
    "10M rows": (dict(height=10 * HEIGHT), 1.5),
    "ten times the ids": (dict(count=10 * COUNT), 12),
    "bfloat16": (dict(dtype=jnp.bfloat16), 1),
    "float16": (dict(dtype=jnp.float16), 1),
    "256 ids": (dict(count=256), None),
    "uniform ids": (dict(ids="uniform"), None),
    "equal ids": (dict(ids="equal"), None),
}
VARIANTS = sized(VARIANTS, tiny={"bfloat16": VARIANTS["bfloat16"]})


def variants():
    """Each variant races a reference step of its own."""
    references = {name: trainer(optimizer(name), workload()) for name in RATES}
    rows, goals = [], []
    for label, (options, goal) in VARIANTS.items():
        data, ratios = workload(**options), []
        for name, reference in references.items():
            times = measure.race({0: reference, 1: trainer(optimizer(name), data)}, rounds=6)
            ratios.append(times[1] / times[0])
        rows.append([label, *ratios])
        if goal:
            goals.append(
                target(f"{label}, worst time over the reference", max(ratios), at_most=goal)
            )
    measure.table("Time over the reference step", ["", *RATES], rows)
    return goals


def small_table():
    data = workload(height=32, width=12, count=sized(262_144, tiny=2048), ids="uniform")
    steps = {"jaxops": trainer(optimizer("adam"), data), "dense optax": dense_trainer("adam", data)}
    times = step.check_and_race(
        "adam", data, {who: step.with_reader(x) for who, x in steps.items()}
    )
    name = f"Adam on 32 x 12 with 262,144 ids ({times['jaxops']:.1f} ms), time over dense optax"
    return target(name, times["jaxops"] / times["dense optax"], at_most=1.3)


def adam_ms():
    return measure.race({0: trainer(optimizer("adam"), workload())}, rounds=8)[0]


def threads():
    """XLA sizes its pool when it starts, so each count needs a process. They take turns."""
    measure_on = functools.partial(measure.in_fresh_process, adam_ms)
    times = [[measure_on(cores=cores) for cores in (1, 2)] for _ in range(sized(2, tiny=1))]
    one, two = map(min, zip(*times))
    return target(f"Adam, speed of two threads over one ({one:.1f} ms)", one / two, at_least=1.6)


def main():
    measure.targets([*variants(), small_table(), threads()])
