"""Timing contenders side by side, and printing the results."""

import importlib
import json
import os
import platform
import statistics
import subprocess
import sys
import time
from importlib import metadata, util
from pathlib import Path

import jax
import numpy as np

from benchmarks.sizes import sized


def peer(name):
    """An optional library, or None if it is not installed."""
    return importlib.import_module(name) if util.find_spec(name) else None


def race(contenders, seconds=0.12, rounds=10):
    """Milliseconds for a call of each function: the best of several rounds' medians.

    The contenders take turns, so that a slow spell of the machine falls on them all. Each must
    return only when its work is done.
    """
    best = dict.fromkeys(contenders, float("inf"))
    seconds, rounds = sized((seconds, rounds), tiny=(0, 1))
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(0.03)  # lets the threads of the one before stop spinning
            call()
            times, deadline = [], time.perf_counter() + seconds
            while not times or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], 1000 * statistics.median(times))
    return best


def in_fresh_process(function, *args, environment=None, cores=None):
    """``function(*args)`` with nothing compiled yet, on at most so many cores."""
    if not (environment or cores) and sized(False, tiny=True):  # Imports would take all the time.
        return json.loads(json.dumps(function(*args)))
    limit = f"os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}])" if cores else ""
    script = f"""import json, os
{limit}
from {function.__module__} import {function.__name__} as function
print(json.dumps(function(*{args})))"""
    command, env = [sys.executable, "-c", script], os.environ | (environment or {})
    return json.loads(subprocess.check_output(command, env=env).splitlines()[-1])


class Stepper:
    """Calls a jitted ``state, *batch -> state`` function with the state donated."""

    def __init__(self, fun, state, batches=((),)):
        self.batches, self.state, self.calls = jax.device_put(list(batches)), state, 0
        start = time.perf_counter()
        self.compiled = jax.jit(fun, donate_argnums=0).lower(state, *self.batches[0]).compile()
        self.compile_seconds = time.perf_counter() - start
        self.temp_bytes = self.compiled.memory_analysis().temp_size_in_bytes

    def __call__(self):
        self.state = self.compiled(self.state, *self.batches[self.calls % len(self.batches)])
        self.calls += 1
        return jax.block_until_ready(self.state)


def jitted(fun, *args):
    """A call of ``jit(fun)`` that waits for its result."""
    fun, args = jax.jit(fun), jax.device_put(args)
    return lambda: jax.block_until_ready(fun(*args))


def zipf_ids(rng, height, shape):
    """Zipf(1.05) over shuffled rows."""
    return rng.permutation(height).astype(np.int32)[(rng.zipf(1.05, shape) - 1) % height]


def table(title, header, rows):
    def cell(x):
        return "" if x is None else f"{float(f'{x:.3g}'):g}" if isinstance(x, float) else str(x)

    print(f"\n### {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(cell, row)) + " |", flush=True)


def target(name, measured, *, at_least=None, at_most=None):
    """A row of a table of targets."""
    met = measured >= at_least if at_most is None else measured <= at_most
    bound = f"at least {at_least}" if at_most is None else f"at most {at_most}"
    return [name, bound, float(measured), "met" if met else "**missed**"]


def targets(rows):
    table("Targets", ["", "Target", "Measured", ""], rows)


def describe_machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    installed = {d.name.lower().replace("_", "-"): d.version for d in metadata.distributions()}
    wanted = ["jax", "optax", "numpy", "llvmlite", "torch", "paddlepaddle", "fbgemm-gpu-cpu"]
    versions = ", ".join(f"{name} {installed[name]}" for name in wanted if name in installed)
    cpu = names[0] if names else platform.processor()
    return f"{cpu}, {os.cpu_count()} cores; device {jax.devices()[0].device_kind}; {versions}"
