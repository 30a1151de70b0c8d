import pickle
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType

import jaxops
import oracles
from harness import close, normal, same_bits
from jaxops import RowQuantized, quantize_rows

# `{bits: quantize_rows(STORED_VALUES, bits=bits)}`, as first released. Never rewrite it.
STORED = Path(__file__).parents[1] / "data" / "row_quantized.pickle"
STORED_VALUES = np.float32([[[-8, 7, 0]], [[0.5, 0.5, 0.5]], [[30, 0, 18]]])
both_sizes = pytest.mark.parametrize("bits", [8, 4])
exhaustive = pytest.mark.exhaustive


def decoded(table):
    """By NumPy, from the documented bytes."""
    floats = "<f8" if table.dtype == np.float64 else "<f4"
    values = oracles.dequantize_rows(table.data, table.size // table.shape[0], table.bits, floats)
    return values.astype(table.dtype).reshape(table.shape)


def row_errors(x, bits=8):
    found = np.float64(quantize_rows(x, bits=bits).to_dense())
    return np.linalg.norm(found - x, axis=1) / np.linalg.norm(np.float64(x), axis=1)


@pytest.mark.parametrize("width", [2, 7, 64, 512])
@pytest.mark.bit_exact
def test_the_worst_row_is_within_a_percent_at_any_scale(width):
    scales = 10 ** np.linspace(-35, 37, 2000, dtype=np.float32)
    assert row_errors(normal(np.random.default_rng(0), 2000, width) * scales[:, None]).max() < 0.01


@both_sizes
def test_no_element_is_off_by_more_than_half_a_step(bits):
    rng, top = np.random.default_rng(0), np.finfo(np.float32).max
    uniform = rng.uniform(-1, 1, (100, 33))
    uniform[:, :2] = -1, 1
    kinds = [rng.standard_cauchy((100, 33)), 1000 + uniform, top * uniform, top * abs(uniform)]
    x = np.concatenate([*kinds, -top * abs(uniform), 1e-33 * uniform]).astype(np.float32)
    error = abs(np.float64(quantize_rows(x, bits=bits).to_dense()) - x)
    half_step = np.ptp(np.float64(x), 1, keepdims=True) / (2**bits - 1) / 2
    assert (error <= half_step + 2**-23 * abs(x).max(1, keepdims=True)).all()


@both_sizes
def test_it_is_closer_than_levels_from_the_least_element_to_the_greatest(bits):
    x = np.float64(normal(np.random.default_rng(0), 500, 32))
    low, step = x.min(1, keepdims=True), np.ptp(x, 1, keepdims=True) / (2**bits - 1)
    plain = np.linalg.norm(low + step * np.rint((x - low) / step) - x, axis=1)
    assert row_errors(x, bits).mean() < 0.97 * (plain / np.linalg.norm(x, axis=1)).mean()


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [("bfloat16", 8), ("float16", 4), ("float32", 8), ("float32", 4), ("float64", 4)],
)
def test_constant_rows_are_exact(dtype, bits, x64):
    info = jnp.finfo(dtype)
    x = np.array([[0, 0.1, -1 / 3, info.max, info.min, info.tiny]] * 5, info.dtype).T
    same_bits(quantize_rows(x, bits=bits).to_dense(), x)


@pytest.mark.parametrize(("shape", "bits"), [((5,), 4), ((5, 3, 3), 4), ((0, 4), 8), ((5, 0), 8)])
def test_rows_of_any_shape(shape, bits):
    x = normal(np.random.default_rng(0), *shape)
    table, ids = quantize_rows(x, bits=bits), jnp.array([[4, -1], [0, 2]])
    assert (table.shape, table.dtype, table.bits) == (shape, np.float32, bits)
    close(table.to_dense(), x, 2.0 ** (2 - bits))
    same_bits(jaxops.embedding(ids, table), jaxops.embedding(ids, table.to_dense()))
    close(jaxops.embedding_bag(ids, table), jaxops.embedding_bag(ids, table.to_dense()))


@both_sizes
def test_the_parts_give_the_values(bits):
    table = quantize_rows(normal(np.random.default_rng(0), 9, 5), bits=bits)
    assert table.data.shape == (9, 8 + {8: 5, 4: 3}[bits])
    levels = np.asarray(table.codes) / 2 ** (bits - 1)
    close(table.bias[:, None] + table.scale[:, None] * levels, decoded(table), 1e-6)
    same_bits(table.to_dense(), decoded(table))


@pytest.mark.parametrize(
    ("width", "dtype", "bits"),
    [
        (131, "float32", 4),
        pytest.param(27, "bfloat16", 8, marks=exhaustive),
        *(
            pytest.param(*row, marks=exhaustive)
            for row in [
                (1, "float32", 4),
                (809, "float32", 8),
                (809, "float16", 4),
                (21, "float64", 4),
            ]
        ),
    ],
)
@pytest.mark.bit_exact
def test_every_back_end_reads_the_same_bits(width, dtype, bits, backend, x64):
    rng = np.random.default_rng(0)
    x = normal(rng, 20, width) * np.logspace(-30, 36, 20)[:, None] ** (dtype != "float16")
    table = quantize_rows(x.astype(jnp.dtype(dtype)), bits=bits)
    ids = rng.integers(-1, 20, (6, 5))
    ids[0] = 19, 19, 20, 3, 0
    found = jaxops.embedding(jnp.array(ids), table, padding_idx=3)
    expected = oracles.embedding(ids, decoded(table), 3)
    np.testing.assert_array_equal(np.float64(found), np.float64(expected))
    pooled = jaxops.embedding_bag(jnp.array(ids), table, mode="max")
    expected = oracles.bag(ids.ravel(), np.float64(decoded(table)), range(0, 31, 5), "max")
    np.testing.assert_array_equal(np.float64(pooled), expected)


@pytest.mark.parametrize(
    ("width", "bits", "dtype"),
    [
        (300, 8, "float32"),
        *(pytest.param(*x, marks=exhaustive) for x in [(75, 4, "float32"), (41, 8, "float64")]),
    ],
)
def test_native_sums_of_rows_of_any_scale(width, bits, dtype, native, x64):
    rng, scales = np.random.default_rng(0), np.array([3e-37, 1e-30, 1, 1e37])
    x = (2 + rng.uniform(-1, 1, (4, 5, width))) * scales[:, None, None]
    x[:, 0] = scales[:, None]
    table = quantize_rows(x.reshape(20, width).astype(dtype), bits=bits)
    ids, weights = np.arange(20).reshape(4, 5), rng.uniform(1, 2, (4, 5)).astype(dtype)
    ids[:, 3] = -1
    for given in (None, weights):
        found = jaxops.embedding_bag(ids, table, mode="mean", per_sample_weights=given)
        terms = np.float64(decoded(table))[ids] * (1 if given is None else given[..., None])
        np.testing.assert_allclose(found, terms[:, [0, 1, 2, 4]].mean(1), 1e-6)


@both_sizes
def test_a_rows_bytes_depend_on_that_row_alone(bits):
    x = normal(np.random.default_rng(0), 3000, 45).astype(jnp.bfloat16)
    whole, rows = np.asarray(quantize_rows(x, bits=bits).data), [2999, 7, 1456, 1457]
    for some in (x[rows], jnp.asarray(x[rows]), np.asfortranarray(x[rows], np.float64)):
        same_bits(quantize_rows(some, bits=bits).data, whole[rows])


def test_a_delta_of_a_requantized_table_has_only_the_trained_rows():
    x = normal(np.random.default_rng(0), 5000, 16)
    served = quantize_rows(x)
    x[[5, 4000]] += 1
    fresh = quantize_rows(x)
    delta = jaxops.changed_rows(fresh, jaxops.fingerprint(served))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(delta)) < fresh.data.nbytes / 50
    same_bits(jaxops.apply_delta(served, delta).to_dense(), decoded(fresh))


def test_encoding_holds_no_copy_of_the_table():
    x = jnp.asarray(normal(np.random.default_rng(0), 40_000, 64))
    tracemalloc.start()
    quantize_rows(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.5 * x.nbytes


@pytest.mark.parametrize("kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=exhaustive)])
@pytest.mark.parametrize("split", [jax.P("x"), pytest.param(jax.P("x", "y"), marks=exhaustive)])
def test_a_sharded_table(split, kind):
    rng = np.random.default_rng(0)
    x, ids = normal(rng, 16, 2, 3), rng.integers(-1, 16, (4, 3))
    expected = quantize_rows(x, bits=4)
    rows = oracles.embedding(ids, decoded(expected))
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        table = quantize_rows(jax.device_put(x, split), bits=4)
        same_bits(table.data, expected.data)
        assert table.data.sharding.shard_shape(table.data.shape) == (8, 11)
        same_bits(table.to_dense(), decoded(expected))
        read = jax.jit(lambda *a: (jaxops.embedding(*a), jaxops.embedding_bag(*a)))
        for batch in (jax.P(), jax.P("x")):
            found, pooled = read(jax.device_put(ids, batch), table)
            close(found, rows)
            close(pooled, rows.sum(1))


def test_a_stack_of_tables_under_vmap():
    x = normal(np.random.default_rng(0), 2, 5, 3)
    stack = jax.tree.map(lambda *data: jnp.stack(data), *map(quantize_rows, x))
    assert stack.shape == x.shape
    close(jax.vmap(jaxops.embedding)(jnp.array([4, 1]), stack), x[[0, 1], [4, 1]], 0.01)
    with pytest.raises(ValueError, match=r"put jax\.vmap around"):
        jaxops.embedding([0], stack)


def test_it_is_shown_without_being_read():
    table = quantize_rows(jnp.ones((1000, 64), "bfloat16"), bits=4)
    assert repr(table) == "RowQuantized(bfloat16[1000, 64], bits=4, data=uint8[1000, 40])"
    assert "40 kB, against 128 kB as bfloat16" in table._repr_html_()
    assert repr(jax.tree.map(str, table)).startswith("RowQuantized(bfloat16[?, 64]")


def test_it_is_stored_and_restored(tmp_path):
    table = quantize_rows(normal(np.random.default_rng(0), 6, 5).astype(jnp.bfloat16), bits=4)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"table": table})
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(
            tmp_path / "saved", {"table": jax.tree.map(jnp.zeros_like, table)}
        )
    rebuilt = RowQuantized(np.asarray(table.data), [5], bits=4, dtype="bfloat16")
    for copy in (restored["table"], pickle.loads(pickle.dumps(table)), rebuilt):
        same_bits(copy.to_dense(), decoded(table))


@both_sizes
def test_the_stored_pickle_opens(bits):
    close(
        pickle.loads(STORED.read_bytes())[bits].to_dense(), STORED_VALUES, {8: 0.06, 4: 1e-6}[bits]
    )


def _of_float64():
    with jax.enable_x64(True):
        return quantize_rows(np.ones((2, 2)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize_rows([[1.0], [np.nan]]), ValueError, "got NaN in row 1"),
        (lambda: quantize_rows(np.append(np.ones(2**17), -np.inf)), ValueError, "in row 131072"),
        (lambda: quantize_rows(np.array([[1e39]])), ValueError, "finite in float32, got infinity"),
        (lambda: quantize_rows(1.0), ValueError, "row axis"),
        (lambda: quantize_rows([[1j]]), TypeError, "real numbers"),
        (lambda: quantize_rows(jnp.ones(2, "float8_e5m2")), TypeError, "dtype must be one of"),
        (lambda: quantize_rows([[1.0]], bits=2), ValueError, "bits must be 8 or 4, got 2"),
        (lambda: quantize_rows([[1.0]], bits=8.0), TypeError, "bits must be an integer"),
        (lambda: jax.jit(quantize_rows)(np.ones(2)), TypeError, "outside jit"),
        (lambda: RowQuantized(np.zeros((2, 12), "int8"), [4]), TypeError, "must be uint8"),
        (lambda: RowQuantized(np.zeros((2, 12), "uint8"), [4], bits=4), ValueError, "10 bytes"),
        (lambda: jaxops.embedding([0], _of_float64()), TypeError, "needs x64"),
        (lambda: jaxops.embedding([2], quantize_rows([1, 2])), IndexError, "below the height 2"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@both_sizes
def test_pytorchs_bytes_convert_both_ways(bits):
    """Recorded from PyTorch 2.13's `embedding_bag_byte_prepack`, `4bit_prepack` and `unpack`."""
    with np.load(STORED.with_name("torch_rows.npz")) as file:
        packed, expected = file[f"packed{bits}"], file[f"decoded{bits}"]
    table = RowQuantized.from_torch(packed, bits=bits)
    scale = abs(expected).max(1, keepdims=True) + 1e-30
    close(jaxops.embedding(np.arange(6), table) / scale, expected / scale, 3e-7)
    same_bits(table.to_torch(), packed)


@both_sizes
def test_pytorch_reads_our_tables(bits, torch):
    table = quantize_rows(normal(np.random.default_rng(0), 50, 16), bits=bits)
    unpack = getattr(torch.ops.quantized, f"embedding_bag_{'byte' if bits == 8 else '4bit'}_unpack")
    close(
        unpack(torch.from_numpy(table.to_torch())).numpy(),
        table.to_dense(),
        {8: 1e-6, 4: 3e-3}[bits],
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: RowQuantized.from_torch(np.ones((2, 12), "f")), TypeError, "must be uint8"),
        (lambda: RowQuantized.from_torch(np.ones((2, 8), "u1")), ValueError, "then 8 bytes"),
        (lambda: RowQuantized.from_torch(np.full((2, 12), 255, "u1")), ValueError, "step of nan"),
        (lambda: RowQuantized.from_torch(np.ones((2, 12), "u1"), bits=2), ValueError, "8 or 4"),
        (lambda: quantize_rows(np.ones((2, 3)), bits=4).to_torch(), ValueError, "even width"),
        (lambda: quantize_rows(np.full((2, 4), 1e6), bits=4).to_torch(), ValueError, "float16"),
    ],
)
def test_what_cannot_be_converted_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
