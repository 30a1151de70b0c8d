import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
import oracles
import recorded
from harness import close, normal, same_bits
from jaxops import dequantize_log, quantize_log

ALL_CODES = np.arange(-128, 128).astype(np.int8)
methods = pytest.mark.parametrize("method", ["fitted", "log2"])


def round_trip(x, method):
    return np.asarray(dequantize_log(*quantize_log(x, method=method)))


@pytest.mark.bit_exact
def test_recorded_cases(backend):
    for case in recorded.load("dequantize_log"):
        x, dictionary, out = (recorded.array(case[key]) for key in ("x", "dict", "out"))
        same_bits(dequantize_log(x, dictionary.ravel()[:128]), out)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.bit_exact
def test_all_codes_bit_for_bit(dtype, backend, x64):
    dictionary = normal(np.random.default_rng(0), 128).astype(jnp.dtype(dtype))
    dictionary[:2] = 0, np.inf
    same_bits(dequantize_log(ALL_CODES, dictionary), oracles.dequantize(ALL_CODES, dictionary))


def test_a_code_past_a_short_dictionary_reads_nan_and_has_no_derivative(backend):
    codes, dictionary = [1, -127, 2, -1], jnp.array([3.0, 4.0])
    close(dequantize_log(codes, dictionary), [4, -4, np.nan, np.nan])
    close(jax.jacfwd(lambda d: dequantize_log(codes, d))(dictionary)[:, 1], [1, -1, 0, 0])
    close(jax.grad(lambda d: dequantize_log(codes[1:], d).sum())(dictionary), [0, -1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dequantize_log(np.int32([1]), [1.0]), TypeError, "must be int8, got int32"),
        (lambda: dequantize_log([200], [1.0]), ValueError, "200 does not fit int8"),
        (lambda: dequantize_log(ALL_CODES, [1]), TypeError, "dict must be floating"),
        (lambda: dequantize_log(ALL_CODES, np.ones(129)), ValueError, "at most 128"),
        (lambda: dequantize_log(ALL_CODES, np.ones((2, 2))), ValueError, "must be a vector"),
        (lambda: quantize_log([1.0, np.nan]), ValueError, "got NaN"),
        (lambda: quantize_log([-np.inf], method="log2"), ValueError, "got infinity"),
        (lambda: quantize_log([1j]), TypeError, "real numbers"),
        (lambda: quantize_log([1.0], method="linear"), ValueError, "method must be"),
        (lambda: jax.jit(quantize_log)(1.0), TypeError, "outside jit"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_log2_keeps_the_largest_eighths_of_an_octave():
    x = normal(np.random.default_rng(0), 300, 200) ** 3
    levels = np.round(8 * np.log2(np.abs(x))) / 8
    kept = np.unique(levels)[-128:]
    assert levels.min() < kept[0]
    np.testing.assert_allclose(
        round_trip(x, "log2"), np.sign(x) * 2 ** np.maximum(levels, kept[0]), 1e-6
    )


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_fitted_is_near_the_optimum_for_a_normal(scale):
    x = normal(np.random.default_rng(0), 500_000) * np.float32(scale)
    error = np.linalg.norm(np.float64(round_trip(x, "fitted") - x)) / np.linalg.norm(np.float64(x))
    # The best quantizer with 256 levels has this error, by the Panter-Dite formula.
    assert error < 1.03 * (np.sqrt(3) * np.pi / 2) ** 0.5 / 256


def test_each_fitted_magnitude_is_the_mean_of_those_it_stands_for():
    x = normal(np.random.default_rng(0), 50_000) ** 3
    codes, dictionary = map(np.asarray, quantize_log(x))
    means = [np.abs(x[codes & 127 == entry]).mean(dtype=float) for entry in range(128)]
    np.testing.assert_allclose(dictionary, means, 1e-6)


def _uneven_tables():
    rng = np.random.default_rng(0)
    x = normal(rng, 4000, 16)
    return {
        "three decades": x * np.logspace(-3, 0, 4000)[:, None],
        "one small row": x * np.append(1e-3, np.ones(3999))[:, None],
        "heavy tails": rng.standard_t(2, x.shape) * rng.lognormal(0, 1, (4000, 1)),
        "narrow rows": x[:, :2],
        "eighths of an octave": np.exp2(np.rint(8 * x) / 8),
    }


def row_errors(x, method):
    return np.linalg.norm(round_trip(x, method) - x, axis=1) / np.linalg.norm(x, axis=1)


@pytest.mark.parametrize("name", _uneven_tables())
def test_fitted_gives_up_no_row(name):
    x = np.float64(np.float32(_uneven_tables()[name]))
    assert row_errors(x, "fitted").max() <= 1.5 * row_errors(x, "log2").max()


@pytest.mark.parametrize("name", ["three decades", "one small row"])
def test_fitted_stays_closer_than_log2_on_the_usual_row(name):
    x = _uneven_tables()[name]
    assert row_errors(x, "fitted").mean() < 0.8 * row_errors(x, "log2").mean()


def test_fitted_serves_rows_far_below_the_range_of_log2():
    x = normal(np.random.default_rng(0), 500, 64) * np.logspace(-20, 20, 500)[:, None]
    assert row_errors(x, "fitted").max() < 0.4


@methods
def test_an_array_of_more_than_one_chunk(method):
    x = np.append(np.full(2**20, -0.5, np.float32), np.float32([4, 0]))
    same_bits(round_trip(x, method), x)


@methods
def test_zeros_stay_zero(method):
    x = normal(np.random.default_rng(0), 50_000) ** 3
    x[::7] = 0
    decoded = round_trip(x, method)
    assert not decoded[::7].any()
    assert decoded[np.abs(x) > 0.1].all()


@methods
@pytest.mark.parametrize(
    "x", [np.zeros(3), np.full((2, 2), -0.25), np.zeros((0, 3)), np.array(4.0)]
)
def test_constant_and_empty_arrays(x, method):
    same_bits(round_trip(x, method), x.astype(np.float32))


@methods
def test_layout_and_dtype_do_not_matter(method):
    x = normal(np.random.default_rng(0), 40, 30).astype(jnp.bfloat16)
    expected = round_trip(x.astype(np.float32), method)
    for other in (x, jnp.asarray(x), np.asfortranarray(x.astype(np.float64))):
        same_bits(round_trip(other, method), expected)


def test_a_lookup_decodes_only_its_rows():
    table = jaxops.LogQuantized(jax.ShapeDtypeStruct((100_000, 64), jnp.int8), jnp.ones(128))
    compiled = jax.jit(jaxops.embedding).lower(np.arange(8), table).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000
