from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
import oracles
import recorded
from harness import close, normal, same_bits
from jaxops import set_value, setitem
from jaxops.lowering import set_value as lowering
from samples import DTYPES, random_index

s_ = np.s_
FORMS = ["update_slice", "split_axes", "select_in_box", "scatter_flat", "scatter"]


def call_of(case):
    """A recorded call as a function and its array arguments."""
    x, attrs = recorded.array(case["x"]), case["attrs"]
    if "value" in case:
        arrays = [x, recorded.array(case["value"])]
        return lambda x, v: jaxops.set_value_with_tensor(x, v, **attrs), arrays
    values = recorded.numbers(case["values"])
    return lambda x: set_value(x, values, shape=case["shape"], **attrs), [x]


def check_recorded(cases):
    """Compiling many cases as one program is much quicker than compiling each."""
    calls = [call_of(case) for case, _ in cases]

    @jax.jit
    def run(arguments):
        results = []
        for (case, expected), (fun, _), args in zip(cases, calls, arguments):
            if "x_grad" in expected:
                out, pullback = jax.vjp(fun, *args)
                results.append([out, *pullback(recorded.array(case["out_grad"]))])
            else:
                results.append([fun(*args)])
        return results

    for (_, expected), (out, *grads) in zip(cases, run([args for _, args in calls])):
        same_bits(out, recorded.array(expected["out"]))
        for grad, key in zip(grads, ["x_grad", "value_grad"]):
            close(grad, recorded.array(expected[key]), 0)


@pytest.mark.parametrize("part", range(10))
@pytest.mark.bit_exact
def test_recorded_cases(part, backend, x64):
    check_recorded([(c, c) for c in recorded.load("set_value")[part::10] if "error" not in c])


def test_where_paddle_diverges_numpy_is_right(backend, x64):
    cases = [(case, case["numpy"]) for case in recorded.load("set_value_divergent")]
    check_recorded(
        [(c, e) for c, e in cases if "error" not in e and c["why"] != "complex_promotes_x"]
    )


def test_recorded_errors(x64):
    divergent = recorded.load("set_value_divergent")
    cases = [case for case in recorded.load("set_value") if "error" in case]
    cases += [c for c in divergent if "error" in c["numpy"] or c["why"] == "complex_promotes_x"]
    assert len(cases) == 63
    for case in cases:
        fun, args = call_of(case)
        with pytest.raises((TypeError, ValueError, IndexError), match=r"^set_value"):
            jax.eval_shape(fun, *args)


def test_random_indices_agree_with_numpy_in_every_form(monkeypatch):
    chosen, choose = set(), lowering.choose_form

    def spy(*args):
        chosen.add((form := choose(*args)).__name__)
        return form

    monkeypatch.setattr(lowering, "choose_form", spy)
    rng = np.random.default_rng(0)
    for _ in range(6):
        xs = [normal(rng, *rng.choice([1, 6, 12, 37], rng.integers(1, 4))) for _ in range(30)]
        indices = [random_index(rng, x.shape) for x in xs]
        shapes = [[n if rng.random() < 0.8 else 1 for n in x[i].shape] for x, i in zip(xs, indices)]
        values = [normal(rng, *shape) for shape in shapes]
        with jaxops.backend("xla"):
            results = jax.jit(lambda xs, vs, at=indices: list(map(setitem, xs, at, vs)))(xs, values)
        for result, *arguments in zip(results, xs, indices, values):
            same_bits(result, oracles.assign(*arguments))
    assert chosen == set(FORMS)  # float8 takes the sixth, in the test below


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.bit_exact
def test_values_arrive_bit_for_bit(dtype, backend, x64):
    dtype, rng = jnp.dtype(dtype), np.random.default_rng(0)
    top = 2 if dtype.kind == "b" else 256
    x, v = rng.integers(0, top, (2, 38, 38 * dtype.itemsize), np.uint8).view(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        v[0, :2] = np.nan, -0.0
    indices = [s_[1:, 2:], s_[::-2], s_[:, ::3], s_[::13, ::17], s_[::17, 1:]]
    values = [v[: x[i].shape[0], : x[i].shape[1]] for i in indices]
    results = jax.jit(lambda x, vs: [setitem(x, i, v) for i, v in zip(indices, vs)])(x, values)
    for result, index, value in zip(results, indices, values):
        same_bits(result, oracles.assign(x, index, value))


@pytest.mark.parametrize(
    ("shape", "index", "value", "expected"),
    [
        (8, s_[6:1:-3], [7, 9], [0, 0, 0, 9, 0, 0, 7, 0]),
        (5, s_[3:-1:-1], 7, [0] * 5),
        (5, s_[3:-6:-1], 7, [7, 7, 7, 7, 0]),
        (5, s_[20:-20:-2], [1, 2, 3], [3, 0, 2, 0, 1]),
        ((2, 4), 1, [[[5, 6, 7, 8]]], [[0] * 4, [5, 6, 7, 8]]),
        ((2, 3), s_[..., None, ::2, None], [[4], [5]], [[4, 0, 5], [4, 0, 5]]),
        ((), ..., 3, 3),
        (4, [0, 3], [[1, 2]], [1, 0, 0, 2]),
        (2, [], 1, [0, 0]),
        (3, np.array([True, False, True]), 2, [2, 0, 2]),
    ],
)
def test_small_assignments(shape, index, value, expected, backend):
    close(setitem(jnp.zeros(shape), index, value), expected, 0)


def test_python_numbers_are_exact(x64):
    assert setitem(jnp.zeros(1, jnp.int32), 0, 16777217)[0] == 16777217
    assert setitem(jnp.zeros(1, jnp.int64), s_[:], 2**53 + 1).tolist() == [2**53 + 1]
    assert setitem(jnp.zeros(2, jnp.uint64), ..., [2**64 - 1, 1.5]).tolist() == [2**64 - 1, 1]
    # Through a double this would be a tie, and round down.
    assert setitem(jnp.zeros(1, jnp.float32), 0, 2**60 + 2**36 + 1).tolist() == [2**60 + 2**37]


def nearest(number, dtype):
    """The float nearest to a Python number, ties to even, in exact arithmetic."""
    info, exact = jnp.finfo(dtype), Fraction(number)
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    return float(round(exact / unit) * unit)


@pytest.mark.parametrize("dtype", [name for name in DTYPES if "float" in name] + ["complex64"])
def test_python_numbers_are_rounded_once(dtype, x64):
    """Each number is a tie between two floats, or so near one that rounding twice makes it one."""
    info, rng, numbers = jnp.finfo(dtype), np.random.default_rng(0), []
    for _ in range(100):
        exponent = int(rng.integers(info.minexp, info.maxexp - 1))
        # Half of these have no leading bit, which at the lowest exponent makes them subnormal.
        odd = 2 * int(rng.integers(2 ** (info.nmant + 1))) + 1
        tie = int(rng.choice([-1, 1])) * odd * Fraction(2) ** (exponent - info.nmant - 1)
        numbers += [float(tie), *np.nextafter(float(tie), [-np.inf, np.inf]).tolist()]
        numbers += [int(tie) + step for step in (-1, 0, 1)]
    expected = np.array([nearest(number, dtype) for number in numbers])
    result = setitem(jnp.zeros(len(numbers), dtype), ..., numbers)
    np.testing.assert_array_equal(np.asarray(result).astype(complex), expected)


def test_special_python_floats_keep_their_meaning():
    numbers = [np.inf, -np.inf, np.nan, -0.0, -1e-300, 65519.0]
    same_bits(setitem(jnp.zeros(6, jnp.float16), ..., numbers), np.float16(numbers))
    same_bits(setitem(jnp.zeros(2, jnp.complex64), ..., [1, 2 - 3j]), np.complex64([1, 2 - 3j]))


def test_gradient_of_a_broadcast_value(backend):
    _, pullback = jax.vjp(lambda x, v: setitem(x, s_[::-2], v), jnp.zeros(4), jnp.ones(1))
    dx, dv = pullback(jnp.array([1.0, 2, 3, 4]))
    close(dx, [1, 0, 3, 0])
    close(dv, [6])


@pytest.mark.parametrize("length", [4, 5])
def test_an_overwritten_nan_reaches_nothing(length, backend):
    x = jnp.ones(length).at[::2].set(jnp.nan)
    loss, grads = jax.value_and_grad(lambda x, v: (setitem(x, s_[::2], v) ** 2).sum(), (0, 1))(
        x, 1.0
    )
    close(loss, length)
    close(grads[0], 2 * (np.arange(length) % 2))
    close(grads[1], 2 * ((length + 1) // 2))


@pytest.mark.parametrize(("size", "step"), [(3, 1), (1, 1), (3, 2), (50, 1), (3, 19)])
def test_traced_windows_drop_what_is_outside_and_never_shift(size, step, backend):
    rng = np.random.default_rng(0)
    x, value = normal(rng, 40), normal(rng, size)
    starts = np.array([-(2**31), -60, -19, -2, -1, 0, 3, 38, 39, 40, 2**31 - 1], np.int32)
    expected = [oracles.assign_window(x, int(start), step, value) for start in starts]

    def write(start):
        return setitem(x, jax.ds(start, size, step), value)

    close(jax.lax.map(write, starts), expected, 0)
    close(jax.vmap(write)(starts), expected, 0)


def test_a_traced_window_at_the_end():
    close(jax.jit(lambda i: setitem(jnp.zeros(5), jax.ds(i, 3), [1, 2, 3]))(3), [0, 0, 0, 1, 2])


@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_a_traced_integer_wraps_once(dtype, backend):
    write = jax.vmap(lambda i: setitem(jnp.zeros((2, 3)), s_[1, i], 1)[1])
    expected = [[0, 0, 0], [1, 0, 0], [0, 0, 1], [0, 1, 0], [0, 0, 0]]
    close(write(jnp.array([-4, -3, -1, 1, 3], dtype)), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: setitem(x, s_[2:2], [1, 2, 3]), ValueError, r"shape \(0,\), got \(3,\)"),
        (lambda x: setitem(x, 4, 1), IndexError, "index 4 is out of range for axis 0 of length 4"),
        (lambda x: setitem(x, jax.ds(3, 2), 1), IndexError, "index 4 is out of range"),
        (lambda x: setitem(x, np.array([2**32 + 1]), 1), IndexError, "setitem: index 4294967297"),
        (lambda x: setitem(x * 1.0, 0, 1.7976931348623157e308), ValueError, "does not fit"),
        (lambda x: setitem(x, s_[0, 0], 1), IndexError, "2 entries"),
        (lambda x: setitem(x, s_[::0], 1), ValueError, "step must not be 0"),
        (lambda x: setitem(x, 1.0, 1), TypeError, "index must be an integer"),
        (lambda x: setitem(x, 0, 300), ValueError, "300 does not fit int8"),
        (lambda x: setitem(x, 0, float("nan")), ValueError, "nan does not fit"),
        (lambda x: setitem(x.astype("float16"), 0, 1e9), ValueError, "does not fit float16"),
        (lambda x: setitem(x.astype("float16"), ..., [1, 65520]), ValueError, "65520 does not fit"),
        (lambda x: setitem(x * 1.0, ..., [np.nan, -(2**1024)]), ValueError, r"-1797\d+ does not"),
        (lambda x: setitem(x, ..., [-128.5, 128]), ValueError, ": 128 does not fit int8"),
        (lambda x: setitem(x, 0, -129), ValueError, "-129 does not fit int8"),
        (lambda x: setitem(x, ..., np.ones((2, 4))), ValueError, r"shape \(4,\), got \(2, 4\)"),
        (lambda x: setitem(x, 0, 1j), TypeError, "complex"),
        (lambda x: setitem(x, 0, "1"), TypeError, "holds a str"),
        (lambda x: jax.jit(lambda i: setitem(x, s_[i:], 1))(1), TypeError, "use jax.ds"),
        (lambda x: set_value(x, 1, starts=[0], ends=[1, 2]), ValueError, "equal lengths"),
        (lambda x: set_value(x, 1, starts=[0], ends=[1], axes=[1]), ValueError, "out of range"),
        (lambda x: set_value(x, 1, starts=[0, 0], ends=[1, 1], axes=[0, -1]), ValueError, "repeat"),
        (lambda x: set_value(x, [1, 2], shape=[4]), ValueError, "must fill shape"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(jnp.zeros(4, jnp.int8))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("index", [s_[5:, 7:], s_[::2], s_[::-1, ::2], s_[::40, 1::30], s_[::30]])
@pytest.mark.parametrize("shape", [(1024, 1024), (1021, 1019)])
def test_a_donated_array_is_not_copied_and_no_mask_is_baked_in(shape, index, dtype):
    x = jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
    value = jax.ShapeDtypeStruct(np.broadcast_to(0, shape)[index].shape, x.dtype)
    lowered = jax.jit(lambda x, v: setitem(x, index, v), donate_argnums=0).lower(x, value)
    memory = lowered.compile().memory_analysis()
    assert memory.alias_size_in_bytes == x.size * x.dtype.itemsize
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 2
    assert len(lowered.as_text()) < 20_000


@pytest.mark.slow
def test_positions_past_two_to_the_31():
    size = 2**31 + 11

    @jax.jit
    def run(start):
        x = setitem(jnp.zeros(size, jnp.int8), s_[7 :: 2**30], [1, 2, 3])
        x = setitem(setitem(x, s_[-2:], 4), start, 5)
        return set_value(x, [6, 7], starts=[start - 3], ends=[start - 2])[-6:]

    assert run(-3).tolist() == [6, 0, 3, 5, 4, 4]
