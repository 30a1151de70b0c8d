"""Compiling for GPUs with JAX's CUDA plugin and ptxas."""

import dataclasses
import re

import jax
import numpy as np
import optax
import pytest

import jaxops
import ptx_machine
from compile_for_gpu import (
    GPUS,
    compile_for_gpu,
    needs_cuda_compiler,
    only_route,
    route_params,
)
from jaxops import optim
from jaxops.kernels_gpu.runtime.tiles import ELEMENTS
from kernel_calls import CALLS, like

pytestmark = [pytest.mark.exhaustive, pytest.mark.cuda, needs_cuda_compiler]


@pytest.fixture(params=route_params())
def route(request):
    with only_route(request.param):
        yield request.param


def ours(build, name=""):
    return [kernel for key, kernel in build.kernels.items() if key.startswith(f"jaxops_{name}")]


def is_vectorised(kernel, direction):
    return any(
        a.startswith(direction) and a.endswith((".v4.b32", ".v2.b64")) for a in kernel.accesses
    )


def has_float_atomics(kernel):
    return any(re.match(r"(atom|red)\..*(\.f\d|\.cas)", access) for access in kernel.accesses)


def assert_that_kernels_wait(build):
    """From sm_90, XLA may start a kernel before the one before it has ended. Its own then wait."""
    waiting = {name for name, x in build.kernels.items() if x.waits_for_the_launch_before}
    if waiting or jax.__version_info__ >= (0, 12, 1):
        assert waiting >= {kernel.name for kernel in ours(build)}


def call_types(width=128):
    return like(5000, width), like(300, dtype="int32"), like(300, width)


@pytest.mark.parametrize("name", CALLS)
def test_every_kernel_waits_and_moves_16_bytes_at_once_with_no_spill_or_atomic(name):
    build = compile_for_gpu(CALLS[name].run, *call_types())
    kernels = ours(build, name.split()[0])
    assert kernels
    assert not any(map(has_float_atomics, build.kernels.values()))
    assert not any(kernel.spill_bytes for kernel in kernels)
    assert_that_kernels_wait(build)
    # The first three step over columns, and the seed is one number.
    if name not in ("set_value", "read_view", "write_view", "rounding_seed"):
        assert all(is_vectorised(kernel, "st") for kernel in kernels)


def test_the_check_for_atomics_finds_those_of_a_scatter():
    build = compile_for_gpu(lambda table, ids, value: table.at[ids].add(value), *call_types())
    assert any(map(has_float_atomics, build.kernels.values()))


def test_the_check_for_waiting_finds_a_wait_that_is_missing_late_or_conditional():
    (kernel,) = ours(compile_for_gpu(CALLS["embedding"].run, *call_types()))
    wait = "griddepcontrol.wait;"
    rest = kernel.ptx.replace(wait, "")
    texts = [wait + rest, rest, rest + wait, f"@%p1 {wait}{rest}"]
    found = [dataclasses.replace(kernel, ptx=x).waits_for_the_launch_before for x in texts]
    assert found == [True, False, False, False]


def _one_call_of_each_kernel(*args):
    names = ["embedding quantized", "embedding_bag", "update_rows rowwise", "set_value traced"]
    return [CALLS[name].run(*args) for name in names]


@pytest.mark.parametrize("gpu", ["A100", pytest.param("L4", marks=pytest.mark.cuda_sample), "B200"])
def test_each_route_compiles_for_other_gpus(gpu, route):
    build = compile_for_gpu(_one_call_of_each_kernel, *call_types(), gpu=gpu)
    assert len(ours(build)) == 6
    capability = GPUS[gpu][1] if route == "xla-triton" else 80
    assert all(f".target sm_{capability}" in kernel.module for kernel in ours(build))
    if route == "xla-triton" and capability >= 90:
        assert_that_kernels_wait(build)


@pytest.mark.parametrize("route", route_params()[1:], indirect=True)
@pytest.mark.parametrize("gpu", ["H100", "B200"])
def test_the_ptx_of_the_triton_package_suits_every_card_in_the_machine(gpu, route):
    """The plugin compiles it for the card that runs it."""
    for kernel in ours(compile_for_gpu(_one_call_of_each_kernel, *call_types(), gpu=gpu)):
        # A later target would need a later version, as sm_110 needs 9.0.
        assert ".version 8.0" in kernel.module
        for architecture in ["sm_80", "sm_90a", "sm_100a", "sm_120a"]:
            assert f"for '{architecture}'" in kernel.assemble(architecture)


def test_a_gpu_before_ampere_takes_the_xla_lowering():
    build = compile_for_gpu(_one_call_of_each_kernel, *call_types(), gpu="T4")
    assert build.kernels and not ours(build)


def test_a_fused_update_converts_between_any_floats(route):
    def convert(g, params):
        for dtype in ["bfloat16", "float64", "float16", "bfloat16", "float16", "float64"]:
            g = g.astype(dtype) + (g > 0).astype(dtype)
        return g

    def update(table, ids, value):
        opt = optim.lazy(optax.stateless(convert))
        return opt.update(jaxops.SelectedRows(ids, len(table), value), opt.init(table))[0].value

    with jax.enable_x64(True):
        types = like(9, 8, dtype="float64"), like(4, dtype="int32"), like(4, 8, dtype="float64")
        assert ours(compile_for_gpu(update, *types), "update_rows")


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_assignment_is_in_place_past_two_to_the_31_elements(dtype, route):
    x, value = like(20_000_000, 128, dtype=dtype), like(128, dtype=dtype)
    build = compile_for_gpu(
        lambda x, v: jaxops.setitem(x, slice(1, None, 2), v), x, value, donate_argnums=[0]
    )
    (kernel,), size = ours(build, "set_value"), x.size * x.dtype.itemsize
    assert (build.alias_bytes, build.temp_bytes, build.copies) == (size, 0, [])
    assert is_vectorised(kernel, "st")
    # The last program writes the last row, which a 32-bit position would miss.
    assert _end_of_writes(kernel.ptx, program=x.size // 2 // ELEMENTS - 1) == size


def test_a_batch_may_pass_two_to_the_31_elements_where_no_example_does():
    x, value = like(3, 2**23 - 16, 128, dtype="int8"), like(128, dtype="int8")
    assign = jax.vmap(lambda x, v: jaxops.setitem(x, slice(None, None, 2), v), (0, None))
    (kernel,) = ours(compile_for_gpu(assign, x, value, donate_argnums=[0]), "set_value")
    programs = 3 * -(-x.size // 6 // ELEMENTS)
    assert _end_of_writes(kernel.ptx, program=programs - 1) == x.size - 128


def _end_of_writes(ptx, program):
    """Execute one program on arrays at address zero, which read as zeros and take no memory."""
    ends = []

    class Recorder(ptx_machine.Machine):
        def access(self, space, operand, size, data=None):
            if space == "global" and data is not None:
                ends.append(self.address(operand).max() + size)
            return np.zeros((self.active.size, size), np.uint8)

    machine = Recorder((1, 1, 1), 128, [0] * 3, [])
    machine.registers["%ctaid.x"] += program
    machine.run(*ptx_machine.parse(ptx), range(4))
    return max(ends)


def test_a_table_that_is_not_donated_shows_as_a_copy():
    build = compile_for_gpu(lambda x: jaxops.setitem(x, slice(1, None, 2), 0), like(1000, 128))
    assert build.copies == ["f32[1000,128]"]


def compile_step(opt, look_up, table, ids, y, **options):
    def step(table, state, ids, y):
        grad = jaxops.grad(lambda table: ((look_up(ids, table) - y) ** 2).sum())(table)
        updates, state = opt.update(grad, state, table)
        return optax.apply_updates(table, updates), state

    state = jax.eval_shape(opt.init, table)
    return compile_for_gpu(step, table, state, ids, y, donate_argnums=(0, 1), **options)


@pytest.mark.parametrize("devices", [1, 4])
def test_an_adam_step_on_a_table_past_two_to_the_31_elements(devices):
    table, ids, y = like(20_000_000, 128), like(65_536, dtype="int32"), like(65_536, 128)
    build = compile_step(optim.adam(0.1), jaxops.embedding, table, ids, y, devices=devices)
    for name in ["embedding", "sum_carries", "update_rows"]:
        assert any(is_vectorised(kernel, "ld") for kernel in ours(build, name))
    assert build.alias_bytes >= 3 * table.size * 4 // devices
    assert not [copy for copy in build.copies if f"[{len(table) // devices}," in copy]
    assert build.temp_bytes <= 4 * y.size * 4


def test_the_backward_pass_of_a_bag_has_no_row_for_each_id():
    table, ids, y = like(1000, 128), like(512, 64, dtype="int32"), like(512, 128)
    build = compile_step(optim.adam(0.1), jaxops.embedding_bag, table, ids, y)
    assert ours(build, "update_rows")
    assert build.temp_bytes < ids.size * 128 * 4 / 8


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_a_fixed_length_bag_is_one_launch(backend):
    with jaxops.backend(backend):
        build = compile_for_gpu(jaxops.embedding_bag, like(512, 20, dtype="int32"), like(5000, 64))
    assert len(build.launches) == 1
    assert not any(map(has_float_atomics, build.kernels.values()))
