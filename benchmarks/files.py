"""Loading a 2 GB table from one of Paddle's binary streams, with the file in the page cache."""

import re
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxops
from benchmarks import measure
from benchmarks.measure import target
from benchmarks.sizes import sized

SHAPE = sized((2**22, 128), tiny=(2**10, 128))


def resident_bytes(field):
    """``VmRSS`` is what this process holds now, and ``VmHWM`` the most it has held. Linux only."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_of_loading(path):
    jax.device_put(0).block_until_ready()  # starts the back end
    before = resident_bytes("VmRSS")
    jax.block_until_ready(jaxops.load_paddle(path))
    return resident_bytes("VmHWM") - before


def loading(path):
    table = np.random.default_rng(0).random(SHAPE, np.float32)
    jaxops.save_paddle(table, path)
    calls = {"jaxops": lambda: jaxops.load_paddle(path).holder.block_until_ready()}
    if paddle := measure.peer("paddle"):
        calls["paddle.load"] = lambda: paddle.load(path)
    assert all(
        np.array_equal(np.reshape(np.asarray(call()), SHAPE), table) for call in calls.values()
    )

    peak = measure.in_fresh_process(peak_of_loading, path)
    yield target("loading a 2 GB stream, peak memory in tables", peak / table.nbytes, at_most=1.1)
    times = measure.race(calls, rounds=3)
    if paddle:
        name = f"  speed ({times['jaxops']:.0f} ms) over paddle.load"
        yield target(name, times["paddle.load"] / times["jaxops"], at_least=1)


def main():
    with tempfile.TemporaryDirectory() as folder:
        measure.targets([*loading(str(Path(folder, "table.pdtensor")))])
