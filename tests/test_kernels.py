"""The kernels, interpreted: their results around block sizes, and every address they touch."""

import subprocess
import sys
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from harness import KERNELS, normal, trees_close
from jaxops.kernels_gpu.runtime import pallas, tiles
from kernel_calls import CALLS


class Accesses:
    """Records the lanes of each load and store that are not masked off."""

    def __init__(self, monkeypatch):
        self.faults, self.refs = set(), []
        self.readers, self.writers = defaultdict(set), defaultdict(set)
        load, store = pallas.Program.load, pallas.Program.store

        def spy_load(program, ref, index, mask, other=0):
            self.watch(program, ref, index, mask, self.readers)
            return load(program, ref, index, mask, other)

        def spy_store(program, ref, index, value, mask):
            self.watch(program, ref, index, mask, self.writers)
            store(program, ref, index, value, mask)

        monkeypatch.setattr(pallas.Program, "load", spy_load)
        monkeypatch.setattr(pallas.Program, "store", spy_store)
        jax.clear_caches()

    def watch(self, program, ref, index, mask, users):
        self.refs.append(ref)  # alive, so that its id stays its own
        key, shape = id(ref), ref.shape

        def record(number, mask, *index):
            mask, *index = np.broadcast_arrays(mask, *index)
            live = np.stack([i[mask] for i in index], -1)
            if ((live < 0) | (live >= shape)).any():
                self.faults.add("out of bounds")
            if users is self.writers and len(np.unique(live, axis=0)) < len(live):
                self.faults.add("two lanes write one address")
            for address in live.tolist():
                users[key, *address].add(int(number))

        jax.debug.callback(record, program.number, mask, *index)

    def check(self):
        jax.effects_barrier()
        assert self.writers, "no kernel ran"
        for address, programs in self.writers.items():
            if len(programs | self.readers.get(address, set())) > 1:
                self.faults.add("two programs share an address that is written")
        return self.faults


@pytest.fixture
def accesses(monkeypatch):
    yield Accesses(monkeypatch)
    jax.clear_caches()


def arguments(count, width):
    rng = np.random.default_rng(count)
    ids = np.where(rng.random(count) < 0.5, 3, rng.integers(-2, 42, count)).astype(np.int32)
    return normal(rng, 40, width), ids, normal(rng, count, width)


def run(name, backend, *args):
    with jaxops.backend(backend):
        return jax.jit(CALLS[name])(*args)


# Tiles have 2,048 or 1,024 elements, 16 rows in a merge, and 8 by 128 in a pool.
SIZES = [
    (7, 127),
    (8, 128),
    (9, 129),
    (15, 128),
    (16, 128),
    (17, 128),
    (255, 8),
    (256, 8),
    (257, 8),
]
SIZES += [(1, 1), (3, 1025), (2, 2047), (2, 2049)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_both_sides_of_each_block_size(name, size):
    args = arguments(*size)
    trees_close(run(name, KERNELS, *args), run(name, "xla", *args), 1e-4)


@pytest.mark.parametrize("name", CALLS)
def test_no_access_is_out_of_bounds_or_races(name, accesses):
    args = arguments(35, 131)
    trees_close(run(name, "interpret", *args), run(name, "xla", *args), 1e-4)
    assert not accesses.check()


def test_the_check_catches_an_unmasked_tail(accesses, monkeypatch):
    store = pallas.Program.store
    monkeypatch.setattr(pallas.Program, "store", lambda *args: store(*args[:-1], True))
    run("embedding", "interpret", *arguments(35, 131))
    assert accesses.check() == {"out of bounds"}


def test_the_check_catches_overlapping_programs(accesses, monkeypatch):
    monkeypatch.setattr(tiles.Tiling, "band", lambda self, number: number // 2)
    run("embedding", "interpret", *arguments(35, 131))
    assert accesses.check() == {"two programs share an address that is written"}


def lower_for_cuda(backend, fun, *args):
    h100 = jax.sharding.AbstractDevice("NVIDIA H100", None, "gpu")
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=h100)
    with jaxops.backend(backend), jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(fun).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def like(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


@pytest.mark.skipif(not pallas.AVAILABLE, reason="this JAX has no Pallas Triton backend")
@pytest.mark.parametrize(
    ("table", "reason"),
    [
        (like(4, 2, dtype="complex64"), "does not handle complex64"),
        (like(4, 0), "an array is empty"),
        (like(2**24 + 1, 128, dtype="int8"), "2 to 4 GiB"),
    ],
)
def test_auto_falls_back_where_pallas_raises(table, reason):
    ids = like(3, dtype="int32")
    assert "triton" in lower_for_cuda("auto", jaxops.embedding, ids, like(4, 2))
    assert "triton" not in lower_for_cuda("auto", jaxops.embedding, ids, table)
    with pytest.raises(NotImplementedError, match=reason):
        lower_for_cuda("pallas", jaxops.embedding, ids, table)


def test_export_uses_xla_and_pallas_needs_cuda():
    args = like(3, dtype="int32"), like(4, 2)
    exported = jax.export.export(jax.jit(jaxops.embedding), platforms=["cuda"])(*args)
    assert "triton" not in exported.mlir_module()
    with jaxops.backend("pallas"), pytest.raises(NotImplementedError, match="compiled for CUDA"):
        jax.jit(jaxops.embedding).trace(*args).lower(lowering_platforms=("cpu",))


def test_xla_takes_over_without_triton():
    script = """
import sys
sys.modules["jax.experimental.pallas.triton"] = None
import jax, jaxops, numpy as np
traced = jax.jit(jaxops.embedding).trace(np.arange(2), np.ones(4))
assert "gather" in traced.lower(lowering_platforms=("cuda",)).as_text()
with jaxops.backend("pallas"):
    jax.jit(jaxops.embedding).trace(np.arange(2), np.ones(4)).lower(lowering_platforms=("cuda",))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "because this JAX has no Pallas Triton backend" in result.stderr
