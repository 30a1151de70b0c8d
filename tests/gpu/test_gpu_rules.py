"""Which calls get a GPU kernel, read from programs that are lowered for CUDA. This needs no GPU."""

import inspect
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental.compute_on import compute_on

import jaxops
from jaxops import optim
from jaxops.kernels_gpu import rules
from jaxops.kernels_gpu.runtime import gpu, routes, triton_ir
from jaxops.kernels_gpu.runtime.interpreter import interpreted
from kernel_calls import CALLS, arguments, check, like

IDS = like(3, dtype="int32")


def named_gpu(name):
    device = None if name is None else jax.sharding.AbstractDevice(name, None, "gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def lower_for_cuda(backend, fun, *args, model="NVIDIA H100 80GB HBM3"):
    with jaxops.backend(backend), named_gpu(model):
        traced = jax.jit(lambda *args: fun(*args)).trace(*args)
        return traced.lower(lowering_platforms=("cuda",)).as_text()


def lazily(rule):
    def update(table):
        opt = optim.lazy(optax.stateless(lambda g, params: rule(g)))
        grad = jaxops.SelectedRows([1, 0], len(table), table[:2])
        return opt.update(grad, opt.init(table))[0]

    return update


@pytest.mark.parametrize(
    ("fun", "args", "reason"),
    [
        (jaxops.embedding, (IDS, like(4, 2, dtype="complex64")), "does not handle complex64"),
        (jaxops.embedding, (IDS, like(4, 0)), "an array is empty"),
        (jaxops.embedding, (like(2**30, dtype="int32"), like(4)), "ids or more"),
        (jax.vmap(jaxops.embedding, (None, 0)), (IDS, like(0, 4, 2)), "an array is empty"),
        (
            lambda x, i: jaxops.setitem(x, jax.ds(i[0], 2, 2**28), 1),
            (like(9, 8), IDS),
            "past the array",
        ),
        (
            lazily(lambda g: lax.select_n((g > 0).astype(jnp.int32), g, -g, g)),
            (like(4, 2),),
            "select_n of int32",
        ),
        (
            lazily(lambda g: g.astype(jnp.float8_e4m3fn).astype(g.dtype)),
            (like(4, 2),),
            "does not handle float8",
        ),
        (lazily(lambda g: lax.exp(g, accuracy=lax.AccuracyMode.HIGHEST)), (like(4, 2),), "options"),
        (lazily(lambda g: g - g.sum(2, keepdims=True)), (like(4, 2, 3),), "only whole rows"),
        (lazily(lambda g: g - g.sum(1, keepdims=True)), (like(4, 1025),), "more than 1024"),
        (lazily(lambda g: g * np.arange(2, dtype=np.float32)), (like(4, 2),), "neither a scalar"),
    ],
)
def test_auto_falls_back_where_pallas_raises(fun, args, reason):
    assert "func.func" in lower_for_cuda("auto", fun, *args)
    with pytest.raises(NotImplementedError, match=reason):
        lower_for_cuda("pallas", fun, *args)


@pytest.mark.parametrize("model", [None, "NVIDIA H100 80GB HBM3", "NVIDIA of next year"])
def test_lowering_for_cuda_gives_a_kernel_whatever_gpu_is_named(model):
    assert "triton" in lower_for_cuda("auto", jaxops.embedding, IDS, like(4, 2), model=model)


def test_a_gpu_before_ampere_gets_no_kernel():
    args = jaxops.embedding, IDS, like(4, 2)
    assert "triton" not in lower_for_cuda("auto", *args, model="Tesla T4")
    with pytest.raises(NotImplementedError, match="older than sm_80"):
        lower_for_cuda("pallas", *args, model="Tesla T4")


@pytest.mark.parametrize(
    ("model", "capability"),
    [
        ("Tesla V100-SXM2-16GB", 70),
        ("NVIDIA GeForce RTX 2080 Ti", 75),
        ("NVIDIA A10G", 80),
        ("NVIDIA RTX 2000 Ada Generation", 89),
        ("NVIDIA GH200 480GB", 90),
    ],
)
def test_the_capability_of_a_named_gpu(model, capability):
    assert [x.capability for x in gpu.candidates(model)] == [capability]


@pytest.fixture
def caught(monkeypatch):
    """The warnings that a new process would give."""
    monkeypatch.setattr(rules, "_warned", set())
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield caught


def _broken_route(launch, *operands):
    raise RuntimeError("no such custom call")


def test_a_route_that_fails_gives_way_to_the_next(monkeypatch):
    monkeypatch.setattr(routes, "ROUTES", {"broken": lambda _: _broken_route, **routes.ROUTES})
    assert "tt.func" in lower_for_cuda("pallas", jaxops.embedding, IDS, like(4, 2))


def test_with_no_route_auto_warns_once_and_pallas_raises(monkeypatch, caught):
    monkeypatch.setattr(routes, "ROUTES", {"broken": lambda _: _broken_route})
    for width in (2, 3):
        assert "triton" not in lower_for_cuda("auto", jaxops.embedding, IDS, like(4, width))
    (warning,) = caught
    assert "no such custom call" in str(warning.message)
    with pytest.raises(NotImplementedError, match=r"jaxops\[triton\]"):
        lower_for_cuda("pallas", jaxops.embedding, IDS, like(4, 2))


@pytest.fixture
def no_update_kernel(monkeypatch):
    """The probe and the other kernels lower, and ``update_rows`` fails at its last launch."""
    to_text = triton_ir.to_text

    def fail(name, *args):
        if name == "jaxops_update_rows":
            raise RuntimeError("no such operation")
        return to_text(name, *args)

    monkeypatch.setattr(triton_ir, "to_text", fail)


def test_a_kernel_that_fails_to_lower_warns_once_and_pallas_raises(no_update_kernel, caught):
    update, args = CALLS["update_rows adagrad"].run, arguments(35, 4)
    for fun in (update, lambda t, i, v: jax.vmap(update, (None, None, 0))(t, i, v[None])):
        text = lower_for_cuda("auto", fun, *args)
        assert "jaxops_find_runs" in text and "stablehlo.scatter" in text
    (warning,) = caught
    assert re.search("lowering of update_rows.*no such operation", str(warning.message))
    with pytest.raises(RuntimeError, match="no such operation"):
        lower_for_cuda("pallas", update, *args)


@pytest.mark.slow
def test_what_takes_the_place_of_such_a_kernel_is_right(monkeypatch, caught):
    """The CPU stands in for the GPU. Every launch before the one that fails is left in vain."""

    def route(launch, *operands):
        chosen = _broken_route if launch.name == "jaxops_update_rows" else interpreted
        return chosen(launch, *operands)

    monkeypatch.setattr(rules, "_target_refusal", lambda target: None)
    monkeypatch.setattr(rules, "_route", lambda target: route)
    name, args = "update_rows adagrad", arguments(35, 4)
    check(name, jax.jit(lambda *args: CALLS[name].run(*args))(*args), *args)
    assert len(caught) == 1


def test_export_uses_xla_and_pallas_needs_cuda():
    args = IDS, like(4, 2)
    exported = jax.export.export(jax.jit(jaxops.embedding), platforms=["cuda"])(*args)
    assert "triton" not in exported.mlir_module()
    with jaxops.backend("pallas"), pytest.raises(NotImplementedError, match="compiled for CUDA"):
        jax.jit(jaxops.embedding).trace(*args).lower(lowering_platforms=("cpu",))


def test_the_host_part_of_a_cuda_program_calls_no_native_kernel():
    """The CUDA plugin compiles it with an XLA:CPU of its own, which would abort on the name."""
    if "out_memory_spaces" in inspect.signature(compute_on).parameters:
        space = jax.memory.Space.Device
        look_up = compute_on(jaxops.embedding, compute_type="device_host", out_memory_spaces=space)
    else:
        look_up = compute_on("device_host")(jax.jit(jaxops.embedding))
    traced = jax.jit(lambda *a: look_up(*a) * 2).trace(like(3000, dtype="int32"), like(5000, 128))
    for platform in ("cpu", "cuda"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("custom_call @jaxops_" in text) == (platform == "cpu")
