"""A pass of `fingerprint` and of `changed_rows` over a table, beside copies of it."""

import ctypes
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import measure
from benchmarks.files import resident_bytes
from benchmarks.measure import target
from benchmarks.sizes import sized

TABLE_BYTES = sized(2**28, tiny=2**18)
CHANGED = 0.01
TABLES = [
    *(("float32", width) for width in (1, 4, 8, 16, 64, 100, 1024)),
    *(("bfloat16", width) for width in (32, 128)),
    *(("int8", width) for width in (64, 256)),
]
TABLES = sized(TABLES, tiny=[("float32", 16), ("int8", 256)])


def tables(dtype, width):
    """A table, and the same with a hundredth of its rows changed."""
    rng, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    height = TABLE_BYTES // (width * dtype.itemsize)
    words = rng.bit_generator.random_raw(TABLE_BYTES // 8)
    host = words.view(dtype)[: height * width].reshape(height, width)
    base = jnp.array(host).block_until_ready()
    host[rng.choice(height, int(CHANGED * height), replace=False)] = 1
    return base, jnp.array(host).block_until_ready()


def extra_memory(call):
    """The rise in the peak of this process during a call, less the result. Linux only."""
    ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse what earlier ones have freed
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    result = call()
    return max(0, resident_bytes("VmHWM") - before - sum(x.nbytes for x in jax.tree.leaves(result)))


def copy_into(destination, table):
    return jax.lax.dynamic_update_slice(destination, table, (0, 0))


def compare(dtype, width):
    base, table = tables(dtype, width)
    since = jaxops.fingerprint(base)
    delta = jaxops.changed_rows(table, since)
    rebuilt = jaxops.apply_delta(base, delta)
    assert np.array_equal(*(np.asarray(x).view(np.uint8) for x in (rebuilt, table)))
    del rebuilt

    passes = {
        "fingerprint": lambda: jaxops.fingerprint(table),
        "changed_rows": lambda: jaxops.changed_rows(table, since),
        "both": lambda: jaxops.changed_rows(table, since, return_fingerprint=True),
    }
    memory = max(map(extra_memory, passes.values())) / table.nbytes
    # As words, since XLA:CPU is slower to move narrow floats.
    words = jnp.array(np.asarray(table).view(np.uint32))
    others = {
        "mapped": measure.Stepper(copy_into, jnp.zeros_like(words), [(words,)]),
        "fresh": lambda: jnp.copy(words).block_until_ready(),
        "apply_delta": lambda: jaxops.apply_delta(base, delta).block_until_ready(),
    }
    times = measure.race(passes | others, seconds=0.05, rounds=3)
    size = sum(x.nbytes for x in delta.values()) / (int(CHANGED * len(table)) * table[0].nbytes)
    return times, memory, size


def main():
    results = {f"{dtype} x {width}": compare(dtype, width) for dtype, width in TABLES}
    order = ["mapped", "fresh", "fingerprint", "changed_rows", "both", "apply_delta"]
    measure.table(
        "Milliseconds for 256 MB, with a hundredth of the rows changed",
        ["Table", "Copy, mapped", "Copy, fresh", *order[2:], "Delta over its rows"],
        [[name, *map(times.get, order), size] for name, (times, _, size) in results.items()],
    )
    rows = []
    for name, (times, memory, _) in results.items():
        slower = max(times["fingerprint"], times["changed_rows"])
        rows += [
            target(f"{name}: speed over a mapped copy", times["mapped"] / slower, at_least=0.5),
            target("  over a fresh copy", times["fresh"] / slower, at_least=0.5),
            target("  extra memory in tables", memory, at_most=0.1),
        ]
    measure.targets(rows)
