"""Loading what Paddle saved, and saving what it loads."""

import itertools
import json
import os
import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import recorded
from harness import plain_leaves
from jaxops import DenseTensor, SelectedRows, load_paddle, save_paddle
from paddle_samples import (
    DTYPES,
    FLOAT8,
    RUNS,
    SAVED,
    SMALL,
    STREAMS,
    assert_same,
    counting,
    stream,
)

EXPECTED = json.loads((SMALL / "expected.json").read_text())
NAME_TABLE = "StructuredToParameterName@@"
PICKLES = [f"numpy{numpy}_protocol{protocol}" for numpy in (1, 2) for protocol in (2, 4)]
WITH_LOD = DenseTensor.from_array(counting("float32"), [[0, 2], [0, 0, 2]])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def offsets(tensor):
    return [level.tolist() for level in tensor.lod]


class TestPickles:
    def test_a_state_dict_and_its_names(self):
        expected = EXPECTED["model.pdparams"]
        state = load_paddle(str(SMALL / "model.pdparams"))
        assert list(state) == list(expected["tensors"])
        for key, entry in expected["tensors"].items():
            assert_same(state[key], recorded.array(entry))
        named = load_paddle(SMALL / "model.pdparams", keep_name_table=True)
        assert named[NAME_TABLE] == expected["names"]

    @pytest.mark.parametrize("name", PICKLES)
    def test_every_dtype_even_without_x64(self, name):
        state = load_paddle(SAVED / f"{name}.pdparams")
        for dtype in DTYPES:
            assert_same(state[dtype], counting(dtype))
            assert type(state[dtype]) is np.ndarray and state[dtype].flags.writeable

    @pytest.mark.parametrize("name", PICKLES)
    def test_tensors_among_other_things(self, name):
        found = load_paddle(SAVED / f"{name}.nested")
        tensor, (dense_tensor, nothing) = found["list"]
        for array in (tensor, dense_tensor, found["fortran"]):
            assert_same(array, counting("float32"))
        assert_same(found["model"]["weight"], counting("bfloat16"))
        assert_same(found["empty"], np.zeros((0, 3), "float32"))
        assert (nothing, found["epoch"], found["best"], found["note"]) == (None, 3, 0.25, "Zoë")

    def test_split_arrays_are_joined(self, path):
        bits = counting("bfloat16").view(np.uint16).ravel()
        split = {"w": {"OriginShape": (2, 3), "slices": ["w@@.0", "w@@.1"]}}
        state = {"w@@.0": bits[:4], "w@@.1": bits[4:], "UnpackBigParamInfor@@": split}
        path.write_bytes(pickle.dumps(state, 2))
        found = load_paddle(path)
        assert list(found) == ["w"]
        assert_same(found["w"], counting("bfloat16"))

    @pytest.mark.parametrize("protocol", [2, 3, 4, 5])
    def test_any_protocol_byte_order_and_plain_value(self, protocol, path):
        table = np.arange(600, dtype="float32").reshape(20, 30)
        plain = [{1, 2}, frozenset("a"), 1j, b"\xff", 2**70, ("a", 1), np.str_("a")]
        path.write_bytes(pickle.dumps([table.T, table.astype(">f4"), table, plain], protocol))
        transposed, swapped, same, found = load_paddle(path)
        for array in (transposed.T, swapped, same):
            assert_same(array, table)
        assert found == plain

    @pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
    def test_protocol_5_with_the_axes_in_any_order(self, axes, path):
        array = np.arange(24.0).reshape(2, 3, 4).transpose(axes)
        path.write_bytes(pickle.dumps({"a": array}, 5))
        assert_same(load_paddle(path)["a"], array)

    def test_a_nested_state_dict_has_its_names_too(self):
        path = RUNS / "adam.checkpoint"
        assert NAME_TABLE not in load_paddle(path)["model"]
        names = load_paddle(path, keep_name_table=True)["model"][NAME_TABLE]
        assert (len(names), names["out.bias"]) == (7, "linear_1.b_0")

    def test_a_tied_array_is_built_once(self, path):
        path.write_bytes(pickle.dumps([counting("int8")] * 2))
        first, second = load_paddle(path)
        assert first is second

    def test_what_is_saved_is_plain_python_and_numpy(self, path):
        state = optax.ScaleByRssState([jnp.asarray(counting("bfloat16")), np.float32(0.5)])
        save_paddle({"state": state, "view": WITH_LOD.transpose()}, path)
        found = pickle.loads(path.read_bytes())
        assert type(found["state"]) is tuple and found["state"][0][1] == 0.5
        assert_same(found["state"][0][0], counting("bfloat16").view(np.uint16))
        assert_same(found["view"], counting("float32").T)


class TestStreams:
    @pytest.mark.parametrize("name", [name for name in EXPECTED if name.startswith("dense")])
    def test_a_dense_tensor(self, name, x64):
        found = load_paddle(SMALL / name)
        assert_same(found, recorded.array(EXPECTED[name]["value"]))
        assert offsets(found) == EXPECTED[name]["lod"]

    def test_selected_rows(self):
        found, expected = (
            load_paddle(SMALL / "selected_rows.pdtensor"),
            EXPECTED["selected_rows.pdtensor"],
        )
        assert (found.rows.tolist(), found.height) == (expected["rows"], expected["height"])
        assert_same(found.value, recorded.array(expected["value"]))

    def test_every_dtype(self, x64):
        found = load_paddle(SAVED / "dtypes.streams")
        for tensor, dtype in zip(found, DTYPES + FLOAT8, strict=True):
            assert_same(tensor, counting(dtype))

    def test_an_inference_model_is_in_the_order_of_its_internal_names(self):
        state = load_paddle(SAVED / "inference.pdparams", keep_name_table=True)
        keys = sorted(state[NAME_TABLE], key=state[NAME_TABLE].get)
        for tensor, key in zip(load_paddle(SAVED / "inference.pdiparams"), keys, strict=True):
            assert_same(tensor, state[key])

    @pytest.mark.parametrize("sample", [*STREAMS, SAVED / "dtypes.streams"], ids=lambda p: p.name)
    def test_read_and_written_again_it_is_the_same_bytes(self, sample, tmp_path):
        with jax.enable_x64(True):
            found = load_paddle(sample)
        save_paddle(found, tmp_path / sample.name, use_binary_format=sample.suffix == ".streams")
        assert (tmp_path / sample.name).read_bytes() == sample.read_bytes()

    def test_the_two_kinds_are_told_apart(self, path):
        """Rows that look like a LoD, and elements that look like a header."""
        saved = [
            SelectedRows([], 0, np.zeros((0, 2), "float32")),
            SelectedRows([8], 9, [1.0]),
            SelectedRows([16, 0], 17, [1.0, 2.0]),
            SelectedRows([0, 0, 0], 2**31 - 1, [0, 2, 8]),
            DenseTensor.from_array(np.zeros(0, "int32"), [[0, 0]]),
            DenseTensor.from_array(np.zeros(0, "int32"), [[0]]),
            DenseTensor.from_array([0, 2, 8], [[0, 0, 3]]),
            DenseTensor.from_array(0),
        ]
        save_paddle(saved, path, use_binary_format=True)
        found = load_paddle(path)
        assert list(map(repr, found)) == list(map(repr, saved))
        jax.tree.map(np.testing.assert_array_equal, *map(plain_leaves, (found, saved)))

    def test_a_view_is_saved_as_its_elements(self, path):
        array = counting("bfloat16")
        tensor = DenseTensor.from_array(array)
        for saved, expected in [
            (tensor[::-1, 1:], array[::-1, 1:]),
            (tensor[1, 2], array[1, 2, ...]),
            (tensor[2:], array[2:]),
            (tensor.as_strided((2, 3), (0, 1)), array[[0, 0]]),
            (array.T, array.T),
            (counting(">i4")[0, ::2], counting("int32")[0, ::2]),
        ]:
            save_paddle(saved, path)
            assert_same(load_paddle(path), expected)

    def test_empty_slots_are_not_saved(self, path):
        save_paddle(SelectedRows([3, 9, -1, 1], 9, [1.0, np.nan, np.nan, 2.0]), path)
        assert path.read_bytes() == stream(
            [2, 3, 1, 9], b"\x08\x05\x10\x02", np.float32([1, 2]).data
        )

    def test_without_x64_what_fits_is_narrowed(self, path):
        for wide, narrow in [
            (np.arange(-(2**31), 2**31, 8191), "int32"),
            (np.array([0.1, np.inf, np.nan]), "float32"),
        ]:
            save_paddle(wide, path)
            assert_same(load_paddle(path), wide.astype(narrow))

    @pytest.mark.parametrize("number", [2**31, -(2**31) - 1, 2**32 + 1, 1e300, 1e300j])
    def test_without_x64_what_does_not_fit_is_refused(self, number, path):
        save_paddle(wide := np.append(np.zeros(300_000, type(number)), number), path)
        with pytest.raises(ValueError, match=r"does not fit \w+\. .*jax_enable_x64"):
            load_paddle(path)
        with jax.enable_x64(True):
            assert_same(load_paddle(path), wide)

    def test_the_elements_are_held_once(self, path):
        """On a CPU, the memory that NumPy read into is the array's own."""
        save_paddle(table := np.ones((2**16, 32), "float32"), path)
        with jax.default_device(jax.devices("cpu")[0]):
            tracemalloc.start()
            found = load_paddle(path)
            held, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        assert table.nbytes <= held <= peak <= 1.1 * table.nbytes
        doubled = jax.jit(lambda x: 2 * x.to_array().ravel(), donate_argnums=0)(found)
        assert doubled.min() == 2


class TestAFailedSave:
    @pytest.mark.parametrize(
        ("obj", "error", "message"),
        [
            ({"a": [counting("uint16")]}, TypeError, r"obj\['a'\]\[0\] has dtype uint16"),
            (counting("uint32"), TypeError, "obj has dtype uint32"),
            ({"a": np.array([print])}, TypeError, "has dtype object"),
            ({"a": print}, TypeError, "must be an array, got builtin"),
            ("model.pdparams", TypeError, "must be an array, got str"),
            ([counting("float8_e5m2")], TypeError, "float8_e5m2.*use_binary_format"),
            ([SelectedRows([0], 1, [1.0])], TypeError, "SelectedRows.*use_binary_format"),
            ([WITH_LOD], ValueError, "LoD.*use_binary_format"),
            ([("label", np.ones(2))], ValueError, "Make the tuple a list"),
            (np.ones((1,) * 10), ValueError, "10 axes"),
            (jax.vmap(DenseTensor.from_array)(jnp.ones((2, 2))), ValueError, "batch axes"),
            (SelectedRows([[0]], 1, [[1.0]]), ValueError, "batch axes"),
        ],
    )
    def test_of_what_paddle_would_not_read_back(self, obj, error, message, path):
        path.write_bytes(b"old")
        with pytest.raises(error, match=f"save_paddle: .*{message}"):
            save_paddle(obj, path)
        assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", ["file"])

    @pytest.mark.parametrize(
        ("obj", "message"),
        [([np.ones(9), None], r"obj\[1\] must be"), ([], "at least one"), ({}, "no keys")],
    )
    def test_of_several_streams(self, obj, message, path):
        with pytest.raises((TypeError, ValueError), match=message):
            save_paddle(obj, path, use_binary_format=True)
        assert not os.listdir(path.parent)

    @pytest.mark.parametrize("error", [OSError("No space left"), KeyboardInterrupt()])
    def test_on_the_way_to_the_disk(self, error, path, monkeypatch):
        def fail(descriptor):
            raise error

        path.write_bytes(b"old")
        monkeypatch.setattr(os, "fsync", fail)
        with pytest.raises(type(error)):
            save_paddle({"a": np.ones(2)}, path)
        assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", ["file"])

    def test_over_a_folder(self, tmp_path):
        with pytest.raises(OSError, match="not a regular file"):
            save_paddle({}, tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="needs links and permissions")
def test_saving_makes_folders_and_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "new" / "file", tmp_path / "link"
    save_paddle([1], target)
    target.chmod(0o600)
    link.symlink_to(target)
    save_paddle([2], link)
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o600)
    assert load_paddle(target) == [2]


class TestWithPaddle:
    @staticmethod
    def assert_counting(tensor, dtype):
        assert tensor.dtype.name.lower() == dtype
        assert tensor.astype("float32").tolist() == counting(dtype).real.astype("float32").tolist()

    @pytest.mark.parametrize("protocol", [2, 3, 4])
    def test_pickles_there_and_back(self, protocol, paddle, path):
        save_paddle({dtype: counting(dtype) for dtype in DTYPES}, path)
        state = paddle.load(str(path))
        for dtype in DTYPES:
            self.assert_counting(state[dtype], dtype)
        for obj in (state, list(state.values())):
            paddle.save(obj, str(path), protocol)
            found = load_paddle(path)
            for array, dtype in zip(found.values() if obj is state else found, DTYPES, strict=True):
                assert_same(array, counting(dtype))

    def test_a_name_table_outlives_a_removed_tensor(self, paddle, path):
        state = load_paddle(SMALL / "model.pdparams", keep_name_table=True)
        del state["temperature"]
        save_paddle(state, path)
        assert [x.name for x in paddle.load(str(path)).values()] == [f"param_{i}" for i in range(3)]

    def test_a_dense_tensor_there_and_back(self, paddle, path):
        save_paddle(WITH_LOD, path)
        ours, tensor = path.read_bytes(), paddle.base.core.DenseTensor()
        paddle.base.core.load_dense_tensor(tensor, str(path))
        assert_same(tensor, counting("float32"))
        assert tensor.lod() == offsets(WITH_LOD)
        paddle.save(tensor, str(path), use_binary_format=True)
        assert path.read_bytes() == ours

    def test_selected_rows_there_and_back(self, paddle, path):
        save_paddle(SelectedRows([7, 7], 9, counting("float32")), path)
        ours, found = path.read_bytes(), paddle.load(str(path))
        assert (found.rows(), found.height()) == ([7, 7], 9)
        assert_same(found.get_tensor(), counting("float32"))
        paddle.save(found, str(path), use_binary_format=True)
        assert path.read_bytes() == ours

    @pytest.mark.filterwarnings("ignore")
    def test_an_inference_model_runs_on_edited_weights(self, paddle, tmp_path):
        model, inputs = paddle.nn.Linear(3, 2), paddle.ones([1, 3])
        paddle.jit.save(model, str(tmp_path / "model"), [inputs])
        weights = tmp_path / "model.pdiparams"
        save_paddle([2 * x.to_array() for x in load_paddle(weights)], weights)
        edited = paddle.jit.load(str(tmp_path / "model"))
        np.testing.assert_allclose(edited(inputs).numpy(), 2 * model(inputs).numpy(), 1e-6)


def test_a_numpy_array_of_uint16_beside_tensors_is_not_bfloat16(tmp_path):
    """Paddle 3.3.1 saved the first file from a dict of a tensor and ``np.uint16([0, 1, 2])``."""
    assert_same(load_paddle(SAVED / "uint16_beside_tensors.pd")["ids"], np.uint16([0, 1, 2]))
    bits = counting("bfloat16").view(np.uint16)
    (tmp_path / "a").write_bytes(pickle.dumps({"w": bits, "ids": bits, NAME_TABLE: {"w": "w_0"}}))
    found = load_paddle(tmp_path / "a")
    assert (found["w"].dtype, found["ids"].dtype) == (jnp.bfloat16, np.uint16)


def test_bfloat16_that_is_saved_beside_a_name_table_comes_back_or_is_refused(tmp_path):
    save_paddle({"new": counting("bfloat16"), NAME_TABLE: {}}, tmp_path / "a")
    assert_same(load_paddle(tmp_path / "a")["new"], counting("bfloat16"))
    with pytest.raises(ValueError, match="would read as uint16"):
        save_paddle({"new": [counting("bfloat16")], NAME_TABLE: {}}, tmp_path / "a")
