"""When the native kernels are chosen, and how they live with threads, caches and processes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from harness import kernels_in, normal, same_bits
from jaxops import SelectedRows, optim

ROOT = Path(__file__).parents[2]
PREAMBLE = """
import os, sys, warnings, jax, jax.numpy as jnp, numpy as np, optax, jaxops
table, ids = np.arange(12_800.0, dtype="f").reshape(200, 64), np.arange(20_000) % 10
"""


def run(script, **environment):
    """What a script prints, in a process of its own."""
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"} | environment
    command = [sys.executable, "-c", PREAMBLE + script]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def like(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


@pytest.fixture(autouse=True)
def _on_a_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def test_auto_takes_a_kernel_for_a_large_call_or_batch():
    table, many, few = like(100, 131), like(1000, dtype="int32"), like(10, dtype="int32")
    assert kernels_in(jaxops.embedding, many, table) == 1
    assert kernels_in(jaxops.embedding, few, table) == 0
    assert kernels_in(jax.vmap(jaxops.embedding, (None, 0)), few, like(100, 100, 131)) == 1
    assert kernels_in(jaxops.embedding, many, like(10, 131)) == 0
    with jaxops.backend("xla"):
        assert kernels_in(jaxops.embedding, many, table) == 0


def _update(function):
    opt = optim.lazy(optax.stateless_with_tree_map(lambda g, _: function(g)))
    return lambda ids, x: opt.update(SelectedRows(ids, 5000, x), optax.EmptyState())[0].value


@pytest.mark.parametrize(
    ("fun", "x", "reason"),
    [
        (jaxops.embedding, like(9, 64, dtype="int4"), "do not handle int4"),
        (lambda i, t: jaxops.embedding_bag(i[None], t), like(9, 64, dtype="int32"), "in int32"),
        (_update(lambda g: jax.lax.cumsum(g, 1)), like(2000, 64), "does not compute cumsum"),
        (_update(lambda g: g * g.sum(1, keepdims=True)), like(2000, 8, 8), "part of a row"),
    ],
)
def test_auto_falls_back_where_native_raises(fun, x, reason):
    ids = like(2000, dtype="int32")
    assert "stablehlo" in jax.jit(fun).lower(ids, x).as_text()
    with jaxops.backend("native"), pytest.raises(NotImplementedError, match=reason):
        jax.jit(fun).lower(ids, x)


def test_an_exported_program_holds_no_kernel():
    table, ids = normal(np.random.default_rng(0), 100, 131), np.arange(1000, dtype=np.int32) % 10
    exported = jax.export.export(jax.jit(jaxops.embedding), platforms=["cpu"])(ids, table)
    assert "jaxops_lookup" not in exported.mlir_module()
    same_bits(exported.call(ids, table), table[ids])


def test_another_platform_never_gets_a_kernel():
    traced = jax.jit(jaxops.embedding).trace(like(1000, dtype="int32"), like(100, 131))
    assert "@jaxops_lookup" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "@jaxops_lookup" not in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_python_threads_compile_and_call_at_once():
    def work(seed):
        rng = np.random.default_rng(seed)
        table = normal(rng, 500 + seed, 24)
        with jax.default_device(jax.devices("cpu")[0]):
            for ids in rng.integers(0, 50, (30, 5000)):
                same_bits(jax.jit(jaxops.embedding)(ids, table), table[ids])

    with ThreadPoolExecutor(6) as pool:
        assert len(list(pool.map(work, range(6)))) == 6


def test_a_small_call_does_not_import_numba():
    script = """
jaxops.embedding(ids[:5000], table) + jaxops.SelectedRows(ids[:9], 5000, table[:9])
jax.jit(jaxops.embedding)(ids[:100], table)
print("numba" in sys.modules)
jaxops.embedding(ids, table)
print("numba" in sys.modules)
"""
    assert run(script).split() == ["False", "True"]


BROKEN_NUMBA = """
import importlib.machinery, types
sys.modules["numba"] = types.ModuleType("numba")
sys.modules["numba"].__spec__ = importlib.machinery.ModuleSpec("numba", None)
"""
NEW_FFI = """
from jaxops.lowering.native.runtime import ffi
ffi.KNOWN_VERSIONS.remove(ffi.installed_version())
"""


@pytest.mark.parametrize(
    ("sabotage", "warnings", "reason"),
    [
        ('sys.modules["numba"] = None', 0, "Numba is not installed"),
        pytest.param(BROKEN_NUMBA, 1, "failed to load", marks=pytest.mark.exhaustive),
        pytest.param(NEW_FFI, 1, "which they do not know", marks=pytest.mark.exhaustive),
    ],
    ids=["absent", "broken", "unknown FFI"],
)
def test_without_the_bridge_xla_takes_over(sabotage, warnings, reason):
    script = """
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert (jaxops.embedding(ids, table) == table[ids]).all()
    assert (jaxops.embedding_bag(ids[:, None], table) == table[ids]).all()
print(len(caught), *(w.message for w in caught))
try:
    with jaxops.backend("native"):
        jaxops.embedding(ids, table)
except NotImplementedError as error:
    print(error)
"""
    warned, raised = run(sabotage + script).splitlines()
    assert (int(warned[0]), reason in warned) == (warnings, bool(warnings))
    assert reason in raised


@pytest.mark.exhaustive
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot limit the cores")
def test_a_cached_step_gives_the_same_bits_on_one_thread(tmp_path):
    script = """
import hashlib
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append("cache_hits" in event))
rng, opt = np.random.default_rng(0), jaxops.optim.rowwise_adagrad(0.1)
scales = 10.0 ** rng.integers(-42, 2, (20000, 1))  # down to subnormal numbers
ids, value = rng.zipf(1.3, 20000) % 9999, np.float32(rng.standard_normal((20000, 64)) * scales)

@jax.jit
def step(table, ids, value):
    grad = jaxops.SelectedRows(ids, 9999, value)
    return table + opt.update(grad, opt.init(table))[0], jaxops.embedding_bag(ids[:, None], value)

results = {hashlib.sha256(np.vstack(step(value[:9999], ids, value))).hexdigest() for _ in range(20)}
print(any(hits), *results)
"""
    cache = dict(
        JAX_COMPILATION_CACHE_DIR=str(tmp_path), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0"
    )
    one_core = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    first, again, alone = (run(start + script, **cache).split() for start in ("", "", one_core))
    assert (first[0], again[0], len(first)) == ("False", "True", 2)
    assert first[1:] == again[1:] == alone[1:]


@pytest.mark.exhaustive
def test_no_kernel_leaves_its_buffers():
    """The tests of bad ids, offsets and starts, with every access checked."""
    command = [sys.executable, "-m", "pytest", "-q", "tests/cpu/test_native_kernels.py"]
    env = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env)
    assert result.returncode == 0, result.stdout


@pytest.mark.exhaustive
def test_the_bounds_check_catches_a_stray_access():
    """Numba reports the error as an unraisable exception, which fails a test here."""
    script = """
from jaxops._base.target import Target
from jaxops.lowering.native.runtime import bands, launch, vectors
sys.unraisablehook = lambda report: print(report.exc_type.__name__, flush=True)
band_at = bands.band_maker(vectors.Banding.of(64))

def _copy_kernel(row):
    def kernel(start, stop, x, out):
        bands.store(out, 0, band_at(0), bands.load(x, row, band_at(0)))
    return kernel

for row in (199, 200, -1):
    print(row, flush=True)
    launch.launch(
        _copy_kernel, (row,), (table,), (jnp.zeros((1, 64)),), items=1, elements=1, target=Target()
    )[0].block_until_ready()
"""
    assert run(script, NUMBA_BOUNDSCHECK="1").split() == [
        "199",
        "200",
        "IndexError",
        "-1",
        "IndexError",
    ]
