"""Executing the PTX that each route compiles, against NumPy. Interpreting the source cannot."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxops
from compile_for_gpu import needs_cuda_compiler, route_params
from emulated_route import emulated, emulating
from jaxops.kernels_gpu import self_check
from jaxops.kernels_gpu.runtime.launch import launch
from jaxops.kernels_gpu.runtime.program import INTEGERS
from kernel_calls import CALLS, arguments, check

pytestmark = [pytest.mark.exhaustive, pytest.mark.cuda, needs_cuda_compiler]


@pytest.fixture(params=route_params())
def route(request):
    with emulating(request.param):
        yield


def compiled(fun):
    """``jit``, with a cache that no other route has filled."""
    return jax.jit(lambda *args: fun(*args))


# The calls take these in turn: odd widths, padded ones, and ones that fill 16-byte accesses.
_SHAPES = [(128, "float32"), (131, "bfloat16"), (12, "float16"), (5, "float64"), (100, "float32")]


# Both routes take the same IR, so the second gets one call of each kernel.
_ONE_OF_EACH = {name.split()[0]: name for name in CALLS}.values()


@pytest.mark.parametrize(
    ("route", "name"),
    [
        pytest.param(*param.values, name, marks=param.marks)
        for param in route_params()
        for name in (CALLS if param.values == ("xla-triton",) else _ONE_OF_EACH)
    ],
    indirect=["route"],
)
def test_every_call(name, route):
    width, dtype = _SHAPES[list(CALLS).index(name) % len(_SHAPES)]
    if name == "update_rows counts":  # CUDA's float64 pow is a call, which the emulator lacks.
        dtype = "float32"
    with jax.enable_x64(dtype == "float64"):
        args = arguments(67, width, dtype)
        check(name, compiled(CALLS[name].run)(*args), *args)


@pytest.mark.parametrize("name", route_params())
def test_compiled_kernels_pass_the_check_of_a_gpus_first_use(name):
    def subtracting(ptx):
        return re.sub(r"\badd(\.rn)?\.f32", r"sub\1.f32", ptx)

    with jax.default_device(jax.devices("cpu")[0]):
        self_check.check(emulated(name))
        with pytest.raises(RuntimeError, match="wrong result for a small bag"):
            self_check.check(emulated(name, subtracting))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "uint64"])
def test_moving_integers(dtype, route):
    table, ids, _ = arguments(35, 48)
    table = (8 * abs(table)).astype(dtype)

    def move(table, ids):
        return jaxops.embedding(ids, table), jaxops.setitem(table, np.s_[::-3], table[0])

    with jax.enable_x64(True):
        rows, assigned = compiled(move)(table, ids)
    live = (ids >= 0) & (ids < len(table))
    np.testing.assert_array_equal(rows, table[ids % len(table)] * live[:, None])
    table[::-3] = table[0].copy()
    np.testing.assert_array_equal(assigned, table)


def _every_step(g):
    """Each primitive that the fused update computes. A NaN must survive the bounds."""
    size, is_big = abs(g) + 1, (g >= 1) | ~(g > -1) ^ (g == 0)
    smooth = jnp.tanh(g) + lax.logistic(g) + jnp.expm1(g) * jnp.exp(-g) + jnp.log1p(size)
    powers = size**-2 + size**0.3 + lax.rsqrt(size) + jnp.log(size) + jnp.square(g)
    chosen = jnp.where(is_big & jnp.isfinite(g), jnp.sign(g), g - g.min(1, keepdims=True))
    bounded = lax.clamp(-1.0, g, 0.5) + jnp.maximum(g, 0) + jnp.minimum(g, 1)
    return jnp.where(jnp.isnan(g), bounded, smooth + powers + chosen + bounded)


@pytest.mark.cuda_sample
def test_every_step_of_a_row_program(route):
    _, _, grad = arguments(5, 20)
    grad[1, 2] = np.nan
    opt = jaxops.optim.lazy(optax.stateless(lambda g, params: _every_step(g)))
    state, rows = opt.init(grad), np.arange(5)
    update = compiled(lambda g: opt.update(jaxops.SelectedRows(rows, 5, g), state)[0].value)
    np.testing.assert_allclose(update(grad), jax.jit(_every_step)(grad), rtol=1e-5, atol=1e-5)


def _every_integer_step(g):
    """Each primitive that it computes on integers, in each dtype that it takes."""
    total = g
    for dtype in sorted(INTEGERS):
        a, b = (g > 0).astype(dtype), (g > 1).astype(dtype)
        n = (a + b) * a - b - b - b
        if dtype in ("int32", "int64"):
            n = jnp.maximum(-n, b) + jnp.minimum(abs(n), a)
        tests = [n == a, n != b, n < a, n <= b, n > a, n >= b, n.astype(bool)]
        total += n.astype("int8").astype(g.dtype) + sum(jnp.where(x, g, 1) for x in tests)
    return total


def test_every_integer_step_of_a_row_program():
    _, _, grad = arguments(5, 20)
    opt = jaxops.optim.lazy(optax.stateless(lambda g, params: _every_integer_step(g)))
    with jax.enable_x64(True), emulating():
        state, rows = opt.init(grad), np.arange(5)
        update = compiled(lambda g: opt.update(jaxops.SelectedRows(rows, 5, g), state)[0].value)
        np.testing.assert_array_equal(update(grad), _every_integer_step(jnp.asarray(grad)))


def test_a_hot_row_among_many_slots(route):
    args = arguments(9300, 1)
    check("add_rows", compiled(CALLS["add_rows"].run)(*args), *args)


@pytest.mark.parametrize("name", ["embedding_bag fixed", "update_rows rowwise", "set_value traced"])
def test_nested_vmap(name, route):
    tables, ids, values = map(np.stack, zip(*(arguments(21, 6, seed=i) for i in range(3))))
    over_batches = jax.vmap(CALLS[name].run, (None, 0, 0))
    results = compiled(jax.vmap(over_batches, (0, None, None)))(tables[:2], ids, values)
    for i, j in np.ndindex(2, 3):
        check(name, jax.tree.map(lambda x, at=(i, j): x[at], results), tables[i], ids[j], values[j])


def _increment(rows, edit=lambda ptx: ptx):
    """Add one to ``rows`` of a table of zeros, with no mask. A program has four, one a warp."""

    def kernel(program, rows, table):
        slots = (4 * program.number + lax.iota(jnp.int32, 4))[:, None]
        index = program.load(rows, (slots,), True), lax.iota(jnp.int32, 128)[None]
        program.store(table, index, program.load(table, index, True) + 1, True)

    route = emulated(edit=edit)
    with jax.default_device(jax.devices("cpu")[0]):
        operands = jnp.array(rows, jnp.int32), [jnp.zeros((9, 128))]
        return np.asarray(launch("planted", kernel, len(rows) // 4, *operands, route=route)[0])


def test_the_emulator_passes_the_kernel_in_which_faults_are_planted():
    np.testing.assert_array_equal(_increment([0, 1, 2, 3, 4, 5, 6, 8]).mean(1), [1] * 7 + [0, 1])


@pytest.mark.parametrize(
    ("rows", "fault"),
    [
        ([0, 1, 2, 9], "out of bounds"),
        ([-1, 1, 2, 3], "out of bounds"),
        ([0, 1, 2, 3, 4, 5, 6, 0], "two programs share"),
    ],
)
def test_the_emulator_catches_stray_rows(rows, fault):
    with pytest.raises(Exception, match=fault):
        _increment(rows)


def test_the_emulator_catches_warps_that_race():
    def kernel(program, _, out):
        slots = lax.iota(jnp.int32, 128)
        program.store(out, (slots,), program.load(out, (127 - slots,), True), True)

    route = emulated()
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Exception, match="order of the"):
        np.asarray(launch("planted", kernel, 1, None, [jnp.arange(128.0)], route=route)[0])


def test_the_emulator_catches_a_misaligned_access():
    def misalign(ptx):
        return re.sub(r"(ld\.global\S*\.v4[^[]*\[ ?%rd\d+)[^]]*", r"\1+4", ptx)

    with pytest.raises(Exception, match="misaligned"):
        _increment([0, 1, 2, 3], misalign)
