"""Compiling for an H100 with JAX's CUDA plugin and ptxas. Nothing is run."""

from importlib.util import find_spec

import jax
import pytest

import jaxops
from compile_for_gpu import compile_for_h100
from jaxops.kernels_gpu.runtime import pallas
from kernel_calls import CALLS
from test_kernels import like
from test_training import OPTIMIZERS, step_of

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(
        not (pallas.AVAILABLE and any(find_spec(f"jax_cuda{n}_plugin") for n in (12, 13))),
        reason='needs Pallas Triton, the CUDA plugin and ptxas: pip install -e ".[offline-cuda]"',
    ),
]


def ours(build):
    """Our kernels, after checking that none spills or uses an atomic."""
    kernels = {name: k for name, k in build.kernels.items() if name.startswith("jaxops_")}
    for name, kernel in kernels.items():
        assert kernel.spill_bytes == 0, name
        assert not any(access.startswith(("atom", "red")) for access in kernel.accesses), name
    return kernels


def named(build, name):
    found = [kernel for key, kernel in ours(build).items() if key.startswith(f"jaxops_{name}")]
    assert found, list(build.kernels)
    return found


def is_vectorised(kernel, direction):
    return any(
        a.startswith(direction) and a.endswith((".v4.b32", ".v2.b64")) for a in kernel.accesses
    )


@pytest.mark.parametrize(("width", "dtype"), [(128, "float32"), (100, "bfloat16"), (1, "float16")])
@pytest.mark.parametrize("name", CALLS)
def test_every_kernel_compiles(name, width, dtype):
    args = like(5000, width, dtype=dtype), like(300, dtype="int32"), like(300, width, dtype=dtype)
    kernels = named(compile_for_h100(CALLS[name], *args), name.split()[0])
    if width == 128 and name.split()[0] not in ("set_value", "read_view", "write_view"):
        assert any(is_vectorised(k, "ld") or is_vectorised(k, "st") for k in kernels)


def test_kernels_compile_under_vmap():
    args = like(3, 50, 8), like(3, 30, dtype="int32"), like(3, 30, 8)
    named(compile_for_h100(jax.vmap(CALLS["update_rows adagrad"]), *args), "update_rows")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_assignment_is_in_place_past_two_to_the_31_elements(dtype):
    x, value = like(20_000_000, 128, dtype=dtype), like(128, dtype=dtype)
    build = compile_for_h100(
        lambda x, v: jaxops.setitem(x, slice(1, None, 2), v), x, value, donate_argnums=[0]
    )
    (kernel,) = named(build, "set_value")
    assert (build.alias_bytes, build.temp_bytes, build.copies) == (x.size * x.dtype.itemsize, 0, [])
    assert is_vectorised(kernel, "st")
    assert "mul.wide" in kernel.ptx or "s64" in kernel.ptx


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("name", ["sgd", "adagrad", "adam"])
def test_the_training_step_on_a_table_past_two_to_the_31_elements(name, devices):
    opt, table, y = OPTIMIZERS[name], like(20_000_000, 128), like(65_536, 128)
    step = step_of(opt, lambda table, ids, y: (jaxops.embedding(ids, table) * y).sum())
    state = jax.eval_shape(opt.init, table)
    args = table, state, like(65_536, dtype="int32"), y
    build = compile_for_h100(step, *args, donate_argnums=(0, 1), devices=devices)
    for kernel in [
        "embedding",
        "merge_selected_rows",
        "add_rows",
        *["update_rows"] * (name != "sgd"),
    ]:
        assert all(is_vectorised(k, "ld") and is_vectorised(k, "st") for k in named(build, kernel))
    tables = 1 + sum(x.shape == table.shape for x in jax.tree.leaves(state))
    assert build.alias_bytes >= tables * table.size * 4 // devices
    assert not [copy for copy in build.copies if f"[{len(table) // devices}," in copy]
    assert build.temp_bytes <= 4 * y.size * 4
