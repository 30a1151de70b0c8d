"""The kernels' source: results around block sizes, and every address that it touches."""

from collections import defaultdict

import jax
import numpy as np
import pytest

import jaxops
from harness import KERNELS
from jaxops.kernels_gpu.runtime import tiles
from jaxops.kernels_gpu.runtime.program import Program
from kernel_calls import CALLS, arguments, check


class Accesses:
    """Records the lanes of each load and store that are not masked off."""

    def __init__(self, monkeypatch):
        self.faults, self.refs = set(), []
        self.readers, self.writers = defaultdict(set), defaultdict(set)
        load, store = Program.load, Program.store

        def spy_load(program, ref, index, mask, other=0):
            self.watch(program, ref, index, mask, self.readers)
            return load(program, ref, index, mask, other)

        def spy_store(program, ref, index, value, mask):
            self.watch(program, ref, index, mask, self.writers)
            store(program, ref, index, value, mask)

        monkeypatch.setattr(Program, "load", spy_load)
        monkeypatch.setattr(Program, "store", spy_store)
        jax.clear_caches()

    def watch(self, program, ref, index, mask, users):
        self.refs.append(ref)  # alive, so that its id stays its own
        key, shape = id(ref), ref.shape

        def record(number, mask, *index):
            program_number = int(number)
            mask, *index = np.broadcast_arrays(mask, *index)
            live = np.stack([i[mask] for i in index], -1)
            if ((live < 0) | (live >= shape)).any():
                self.faults.add("out of bounds")
            if users is self.writers and len(np.unique(live, axis=0)) < len(live):
                self.faults.add("two lanes write one address")
            for address in live.tolist():
                users[key, *address].add(program_number)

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


def run(name, backend, *args):
    with jaxops.backend(backend):
        return jax.jit(CALLS[name].run)(*args)


# Most tiles have 2,048 elements. Those that sum runs have 4 by 128, or 16 rows if narrow, and a
# segment has 16 positions. A pool reads 8 by 128, and runs are numbered 1,024 at a time.
SIZES = [(1, 1), (7, 127), (16, 128), (17, 129), (256, 8), (1025, 2), (2, 2049)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_both_sides_of_each_block_size(name, size):
    args = arguments(*size)
    check(name, run(name, KERNELS, *args), *args)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "count", [8193, 20_000, pytest.param(2**18 + 1, marks=pytest.mark.real_gpu)]
)
def test_long_runs_among_many_slots(count):
    if count > 20_000 and KERNELS == "interpret":
        pytest.skip("too slow to interpret")
    args = arguments(count, 2)
    check("merge_selected_rows", run("merge_selected_rows", KERNELS, *args), *args)


# One call of each kernel is quick. The other optimizers differ only in what they compute.
_SLOW = [name for name in CALLS if name.startswith("update_rows") and "counts" not in name]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x in _SLOW)) for x in CALLS]
)
def test_no_access_is_out_of_bounds_or_races(name, accesses):
    args = arguments(35, 131)
    check(name, run(name, "interpret", *args), *args)
    assert not accesses.check()


def test_the_check_catches_an_unmasked_tail(accesses, monkeypatch):
    store = Program.store
    monkeypatch.setattr(Program, "store", lambda *args: store(*args[:-1], True))
    run("embedding", "interpret", *arguments(35, 131))
    assert accesses.check() == {"out of bounds"}


def test_the_check_catches_overlapping_programs(accesses, monkeypatch):
    monkeypatch.setattr(tiles.Tiling, "band", lambda self, number: number // 2)
    run("embedding", "interpret", *arguments(35, 131))
    assert accesses.check() == {"two programs share an address that is written"}
