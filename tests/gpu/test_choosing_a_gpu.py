"""Which GPU decides whether there are kernels, on machines whose cards can only be compiled for."""

import warnings

import jax
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, Mesh, NamedSharding, make_single_device_sharding

import jaxops
from compile_for_gpu import absent_gpus, needs_cuda_compiler, route_params
from jaxops.kernels_gpu import rules, self_check
from jaxops.kernels_gpu.runtime import gpu, routes
from kernel_calls import like

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.cuda,
    pytest.mark.cuda_sample,
    needs_cuda_compiler,
]


@pytest.fixture
def machine(monkeypatch):
    """Puts GPUs of the named models in the machine, whose default device stays the CPU."""

    def install(*models):
        devices = [device for model in models for device in absent_gpus(model)]
        monkeypatch.setattr(gpu, "_local_gpus", lambda: devices)
        return devices

    monkeypatch.setattr(rules, "_warned", set())
    monkeypatch.setattr(self_check, "check", lambda route: None)  # These GPUs run nothing.
    with jax.default_device(jax.devices("cpu")[0]):
        yield install


def has_kernel(sharding, look_up=jaxops.embedding):
    types = [x.update(sharding=sharding) for x in (like(300, dtype="int32"), like(5000, 128))]
    return "triton" in jax.jit(lambda *args: look_up(*args)).lower(*types).compile().as_text()


def test_arrays_on_a_gpu_while_the_default_device_is_the_cpu(machine):
    (h100,) = machine("H100")
    assert has_kernel(make_single_device_sharding(h100))


def test_a_display_card_turns_the_kernels_off_with_one_warning(machine):
    h100, _ = machine("H100", "T4")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert not has_kernel(make_single_device_sharding(h100))
        with jax.default_device(h100):  # The arrays might still be on the other card.
            assert not has_kernel(make_single_device_sharding(h100))
    (warning,) = caught
    assert "Tesla T4" in str(warning.message) and "CUDA_VISIBLE_DEVICES" in str(warning.message)
    with jaxops.backend("pallas"), pytest.raises(NotImplementedError, match="Tesla T4"):
        has_kernel(make_single_device_sharding(h100))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_the_mesh_of_the_arrays_decides(axis_type, machine):
    for device, is_new in zip(machine("H100", "T4"), [True, False]):
        mesh = Mesh(np.array([device]), ("x",), (axis_type,))
        assert has_kernel(NamedSharding(mesh, jax.P())) == is_new


def test_under_set_mesh_a_whole_step_has_kernels_beside_a_display_card(machine):
    h100, _ = machine("H100", "T4")
    opt, table = jaxops.optim.adam(0.1), like(5000, 128)
    step = jaxops.make_step(lambda table, ids: table[ids].sum(), opt)
    with jax.set_mesh(jax.make_mesh((1,), ("x",), devices=[h100])):
        text = step.lower(table, jax.eval_shape(opt.init, table), like(9, dtype="int32")).as_text()
    assert "@jaxops_find_runs" in text and "@jaxops_update_rows" in text


def test_the_devices_decide_where_jax_names_them(machine):
    @custom_partitioning
    def needs_devices(x):
        return x

    needs_devices.def_partition(None, sharding_rule="... -> ...")
    for device, is_new in zip(machine("H100", "T4"), [True, False]):
        sharding = make_single_device_sharding(device)
        assert has_kernel(sharding, lambda *a: needs_devices(jaxops.embedding(*a))) == is_new


def test_a_machine_of_old_cards_has_nothing_to_warn_of(machine):
    t4, _ = machine("T4", "V100")
    assert not has_kernel(make_single_device_sharding(t4))


@pytest.mark.parametrize("name", route_params())
def test_the_probe_and_the_check_compile_for_the_oldest_gpu_in_the_machine(name, machine):
    def compile_check(route):
        check = jax.jit(lambda *args: self_check.run_kernels(route, *args))
        assert "triton" in check.lower(*self_check.arguments()).compile().as_text()

    machine("H100", "L4")
    oldest, _ = gpu.candidates(None)
    assert oldest.capability == 89
    assert routes.try_route(routes.ROUTES[name], oldest, compile_check) is None


def test_among_equal_cards_the_default_device_is_checked(machine):
    first, second = machine("H100", "H100")
    assert gpu.candidates(None)[0].device is first
    with jax.default_device(second):
        assert gpu.candidates(None)[0].device is second


def test_the_probe_finds_a_launcher_that_xla_lacks(machine):
    def missing(launch, *operands):
        return jax.ffi.ffi_call("__gpu$xla.gpu.no_such_launcher", launch.results)(*operands)

    machine("H100")
    failure = routes.try_route(lambda _: missing, *gpu.candidates(None), self_check.check)
    assert "no_such_launcher" in failure
