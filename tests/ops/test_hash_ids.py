import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxops import DenseTensor, hash_ids

# The hashes, from the mmh3 package. Checkpoints depend on them: never change one.
PINNED = {
    0: 1669671676,
    1: 1392991556,
    7: 4157363267,
    34: 2017239379,
    -1: 1651860712,
    -(2**31): 2221932504,
    2**31: 386683422,
    2**32 - 1: 689913327,
    2**32 + 7: 3926268470,
    2**63 - 1: 2188461247,
    -(2**63): 1366273829,
    2**64 - 1: 1651860712,
    2**64: 3041502499,
    -(2**63) - 1: 2886583771,
    "": 2166043163,
    "7": 3759647425,
    "seven": 2876021778,
    "Zoë": 63312603,
    "用户": 2418423570,
    b"\xff\0": 3484147132,
}
TALLEST = 2**31 - 1
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


def pinned(ids, height=TALLEST):
    return [PINNED[x] % height for x in ids]


@pytest.mark.parametrize("height", [1, 1000, np.int64(2**20), TALLEST])
def test_the_rows_are_pinned(height):
    rows = hash_ids(list(PINNED), height)
    assert (type(rows), rows.dtype, rows.tolist()) == (np.ndarray, "int32", pinned(PINNED, height))
    assert [hash_ids(x, height).item() for x in PINNED] == pinned(PINNED, height)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_only_the_value_of_an_id_counts(dtype, x64):
    info = np.iinfo(dtype)
    known = [x for x in PINNED if isinstance(x, int) and info.min <= x <= info.max]
    drawn = np.random.default_rng(0).integers(info.min, info.max, 99, dtype, endpoint=True)
    ids = np.concatenate([np.array(known, dtype), drawn])
    expected = pinned(known) + hash_ids(drawn.tolist(), TALLEST).tolist()
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
        assert hash_ids(ids, TALLEST).tolist() == expected
        assert hash_ids(ids.astype(ids.dtype.newbyteorder()), TALLEST).tolist() == expected
        if x64 or info.bits < 64:
            rows = jax.jit(hash_ids, static_argnums=1)(ids, TALLEST)
            assert (rows.dtype, rows.tolist()) == ("int32", expected)


def test_64_bit_ids_keep_their_bits_without_x64():
    ids = np.array([7, 2**32 + 7])
    with jax.enable_x64(True):
        on_device = jnp.asarray(ids)
    assert hash_ids(on_device, TALLEST).tolist() == pinned(ids)
    assert jax.jit(lambda: hash_ids(ids, TALLEST))().tolist() == pinned(ids)


@pytest.mark.parametrize(
    "container",
    [
        tuple,
        np.array,
        lambda words: np.array(words, "T"),
        lambda words: np.char.encode(words, "utf-8"),
        pd.Series,
        lambda words: pd.Series(words, dtype="category"),
    ],
)
def test_strings_in_any_container(container):
    words = ["seven", "", "用户", "Zoë"]
    assert hash_ids(container(words), TALLEST).tolist() == pinned(words)


def test_lists_that_numpy_would_convert_are_read_as_they_are():
    for ids in ([-1, 2**64 - 1, 2**63 - 1], [7, "7"], [np.uint64(7), np.int8(-1)]):
        assert hash_ids(ids, TALLEST).tolist() == pinned(ids)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (3, 1, 2)])
def test_the_shape_stays(shape):
    ids = np.full(shape, 7)
    for given in (ids, ids.tolist(), jnp.asarray(ids)):
        np.testing.assert_array_equal(
            hash_ids(given, 1000), np.full(shape, 267, np.int32), strict=True
        )


def test_a_tensor_keeps_its_lod():
    ids = DenseTensor.from_array([[7], [34], [-1]], [[0, 1, 3]])
    rows = jax.jit(lambda ids: hash_ids(ids, 1000))(ids)
    assert rows.to_array().tolist() == [[267], [379], [712]]
    assert rows.recursive_sequence_lengths() == [[1, 2]]


def test_transformations():
    ids, expected = jnp.array([0, 1, 7, 34]), pinned([0, 1, 7, 34], 1000)
    assert jax.vmap(lambda x: hash_ids(x, 1000))(ids).tolist() == expected
    assert jax.jit(lambda x: hash_ids([x, 34], 1000))(7).tolist() == expected[2:]

    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    split = jax.device_put(ids, NamedSharding(mesh, PartitionSpec("data")))
    with jax.set_mesh(mesh):
        rows = hash_ids(split, 1000)
    assert (rows.sharding, rows.tolist()) == (split.sharding, expected)

    any_table = jax.ShapeDtypeStruct(jax.export.symbolic_shape("height"), jnp.int32)
    look_up = jax.jit(lambda table: table[hash_ids(ids, table.shape[0])])
    assert jax.export.export(look_up)(any_table).call(jnp.arange(1000)).tolist() == expected


@pytest.mark.parametrize("stride", [1, 1024, 2**32, 2**32 + 1])
def test_regular_ids_are_spread_evenly(stride):
    counts = np.bincount(hash_ids(np.arange(102_400) * stride, 1024), minlength=1024)
    assert 85 < counts.var() < 115  # that of a Poisson count is its mean, 100


@pytest.mark.parametrize(
    ("ids", "height", "error", "message"),
    [
        ([1.0], 9, TypeError, "integers or strings.*got 1.0"),
        (["a", None], 9, TypeError, "got None"),
        ([True], 9, TypeError, "got True"),
        ([[1], [2, 3]], 9, TypeError, "lists of equal length"),
        (pd.Series(["a", None]), 9, TypeError, "got (nan|None)"),
        (np.ones(2), 9, TypeError, "must be integers, got float64"),
        (jnp.ones(2), 9, TypeError, "must be integers, got float32"),
        ([1], 0, ValueError, "height must be from 1"),
        ([1], 2**31, ValueError, "height must be from 1"),
        ([1], 1e6, TypeError, "height must be an integer"),
    ],
)
def test_bad_input(ids, height, error, message):
    with pytest.raises(error, match=f"hash_ids: .*{message}"):
        hash_ids(ids, height)
