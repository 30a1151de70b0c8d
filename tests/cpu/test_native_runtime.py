"""When the native kernels are chosen, and how they live with threads, caches and processes."""

import os
import platform
import re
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
from jaxops._base.target import Target
from jaxops.lowering.native.runtime import bands, builder, ffi, launch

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


def _bags(ids, table):
    return jaxops.embedding_bag(ids.reshape(-1, 4), table)


_LOOKUP, _BAGS = (jaxops.embedding, like(500, 64)), (_bags, like(500, 64))
_UPDATE = _update(jnp.tanh), like(2000, 64)


@pytest.mark.parametrize(
    ("fun", "x", "taken", "reason"),
    [
        (jaxops.embedding, like(500, 64, dtype="int4"), _LOOKUP, "do not handle int4"),
        (_bags, like(500, 64, dtype="int32"), _BAGS, "in int32"),
        (_update(lambda g: jax.lax.cumsum(g, 1)), like(2000, 64), _UPDATE, "not compute cumsum"),
        (
            _update(lambda g: g * g.sum(1, keepdims=True)),
            like(2000, 8, 8),
            _UPDATE,
            "part of a row",
        ),
    ],
)
def test_auto_falls_back_where_native_raises(fun, x, taken, reason):
    """``taken`` is a call of the same size that has its kernel."""
    ids = like(2000, dtype="int32")
    assert kernels_in(fun, ids, x) == kernels_in(taken[0], ids, taken[1]) - 1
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


def test_a_small_call_does_not_import_llvmlite():
    script = """
jaxops.embedding(ids[:500], table) + jaxops.SelectedRows(ids[:9], 500, table[:9])
jax.jit(jaxops.embedding)(ids[:50], table)
print("llvmlite" in sys.modules)
jaxops.embedding(ids, table)
print("llvmlite" in sys.modules)
"""
    assert run(script).split() == ["False", "True"]


BROKEN_LLVMLITE = """
import importlib.machinery, types
sys.modules["llvmlite"] = types.ModuleType("llvmlite")
sys.modules["llvmlite"].__spec__ = importlib.machinery.ModuleSpec("llvmlite", None)
"""
CHANGED_FFI = """
from jaxops.lowering.native.runtime import ffi
header = ffi.installed_header().replace("void* data;", "void* earlier; void* data;")
ffi.installed_header = lambda: header
"""


@pytest.mark.parametrize(
    ("sabotage", "warnings", "reason"),
    [
        ('sys.modules["llvmlite"] = None', 0, "llvmlite is not installed"),
        pytest.param(BROKEN_LLVMLITE, 1, "failed to load", marks=pytest.mark.exhaustive),
        pytest.param(CHANGED_FFI, 1, "changed XLA_FFI_Buffer.data", marks=pytest.mark.exhaustive),
    ],
    ids=["absent", "broken", "changed FFI"],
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
@pytest.mark.skipif(platform.machine() != "x86_64", reason="not an x86 processor")
def test_no_kernel_leaves_its_buffers_without_avx512():
    """CI checks every access of all native tests, but only with the processor's widest vectors."""
    command = [sys.executable, "-m", "pytest", "-q", "tests/cpu/test_native_kernels.py"]
    env = os.environ | {"JAXOPS_CHECK_BOUNDS": "1", "JAXOPS_CPU_FEATURES": "-avx512f"}
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env)
    assert result.returncode == 0, result.stdout


def _copy_kernel(start, stop, place, x, out):
    band = bands.Band(64, 16, place[1], 24)
    for i in builder.loop(start, stop):
        bands.store(out, i, bands.Band(24, 16, 0, 24), bands.load(x, place[0], band))


@pytest.mark.parametrize("parts", [1, 4])
def test_the_bounds_check_fails_a_stray_access(parts, monkeypatch):
    monkeypatch.setenv("JAXOPS_CHECK_BOUNDS", "1")
    table = normal(np.random.default_rng(0), 200, 64)

    def copy(*place):
        buffers = (launch.Words(place), table), (like(4, 24),)
        sizes = dict(items=4, elements=parts * 2**15, target=Target())
        return np.asarray(launch.launch(_copy_kernel, {}, *buffers, **sizes)[0])

    same_bits(copy(199, 40), np.tile(table[199, 40:], (4, 1)))
    for place in [(200, 0), (-1, 0), (5, 41), (5, -1)]:
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="outside a buffer"):
            copy(*place)


def test_heights_and_batch_sizes_share_their_kernels():
    def names(height, count):
        def step(table, ids):
            opt = optim.adam(0.1)
            grad = jaxops.grad(lambda table: jaxops.embedding(ids, table).sum())(table)
            return table + opt.update(grad, opt.init(table))[0]

        text = jax.jit(step).lower(like(height, 24), like(count, dtype="int32")).as_text()
        return set(re.findall(r"custom_call @(jaxops_\w+)", text))

    assert names(10_000, 2000) == names(3_000_000, 5001) != set()


@pytest.mark.parametrize(
    ("pattern", "replacement", "changed"),
    [
        (r"(API_MINOR) \d+", r"\1 99", None),
        (r"XLA_FFI_Attrs attrs;", r"\g<0> Novel novel[3];", None),
        (r"FIELD\(XLA_FFI_RunId_Get\);", r"\g<0> void* later;", None),
        (r"XLA_FFI_DataType dtype;", r"\g<0> int32_t in_the_padding;", None),
        (r"XLA_FFI_Stream_Get\b", "XLA_FFI_Renamed", None),
        (r"XLA_FFI_DataType dtype;", r"\g<0> int64_t earlier;", "XLA_FFI_Buffer.data"),
        (r"XLA_FFI_DataType dtype;", "Novel dtype;", "XLA_FFI_Buffer.data"),
        (r"XLA_FFI_DataType dtype;", "int dtype[4];", "XLA_FFI_Buffer.data"),
        (r"void\*\* args;", r"\g<0> void* more;", "XLA_FFI_CallFrame.rets.size"),
        (r"int64_t size;", "int32_t size;", "XLA_FFI_CallFrame.rets.size"),
        (r"\w+\(XLA_FFI_Stream_Get\);", "", "XLA_FFI_Api.XLA_FFI_ThreadPool_Schedule"),
        (r"XLA_FFI_Task\* task;", "", "XLA_FFI_ThreadPool_Schedule_Args.task"),
        (r"(Extension_Metadata) = 1", r"\1 = 2", "XLA_FFI_Extension_Metadata"),
    ],
)
def test_a_header_is_judged_by_the_fields_that_are_used(pattern, replacement, changed):
    header, edits = re.subn(pattern, replacement, ffi.installed_header())
    assert edits
    assert ffi.disagreement(header) == changed
