"""Safetensors, and the weights of an inference model under the names in its program."""

import json
import pickle

import numpy as np
import pytest
import safetensors.numpy

from jaxops import load_paddle, save_paddle
from paddle_samples import DTYPES, EXPORTS, FLOAT8, SAVED, assert_same, counting, words


def test_safetensors_of_every_dtype():
    found = load_paddle(EXPORTS / "safetensors.pdparams")
    assert_same(found.pop("scalar"), np.array(2, "float32"))
    assert_same(found.pop("empty"), np.zeros((0, 3), "float32"))
    assert list(found) == sorted({*DTYPES, *FLOAT8} - {"complex128"})
    for dtype, array in found.items():
        assert_same(array, counting(dtype))
        assert type(array) is np.ndarray and array.flags.writeable


def test_safetensors_whose_first_byte_is_that_of_another_format(tmp_path):
    starts = set()
    for length in range(1, 257, 8):
        safetensors.numpy.save_file({"k" * length: counting("uint16")}, tmp_path / "file")
        starts.add((tmp_path / "file").read_bytes()[:1])
        assert_same(load_paddle(tmp_path / "file")["k" * length], counting("uint16"))
    assert {pickle.PROTO, b"\0"} <= starts


def test_safetensors_that_are_cut_or_of_a_foreign_dtype(tmp_path):
    header = json.dumps({"a": {"dtype": "F8_E8M0", "shape": [1], "data_offsets": [0, 1]}}).encode()
    for data, message in [
        ((EXPORTS / "safetensors.pdparams").read_bytes()[:-1], "truncated"),
        (words(len(header)) + header + b"\0", "'a' has the dtype F8_E8M0"),
    ]:
        (tmp_path / "file").write_bytes(data)
        with pytest.raises(ValueError, match=message):
            load_paddle(tmp_path / "file")


@pytest.mark.parametrize(
    ("program", "count"), [("deep.json", 19), ("static.json", 12), ("legacy.pdmodel", 12)]
)
def test_a_program_names_the_tensors(program, count, tmp_path):
    weights = (EXPORTS / program).with_suffix(".pdiparams")
    found = load_paddle(weights, program=EXPORTS / program)
    expected = load_paddle(weights.with_suffix(".expected"))
    assert len(found) == count
    for name, tensor in found.items():
        assert_same(tensor, expected[name])
    save_paddle(list(found.values()), tmp_path / weights.name)
    assert (tmp_path / weights.name).read_bytes() == weights.read_bytes()


def test_a_pdiparams_of_one_tensor_is_a_list_or_a_dict():
    (tensor,) = load_paddle(str(EXPORTS / "one.pdiparams"))
    (named,) = load_paddle(EXPORTS / "one.pdiparams", program=str(EXPORTS / "one.json")).items()
    assert (tensor.shape, named[0], named[1].shape) == ((5, 3), "embedding_0.w_0", (5, 3))


def test_a_length_that_the_program_leaves_open_and_one_that_differs(tmp_path):
    text = json.dumps(json.loads((EXPORTS / "one.json").read_text()), indent=4)
    compact = json.dumps(json.loads(text))
    for fitting in (text, compact.replace("[5, 3]", "[-1, 3]")):
        (tmp_path / "a.json").write_text(fitting)
        assert len(load_paddle(EXPORTS / "one.pdiparams", program=tmp_path / "a.json")) == 1
    for dims in ("[3, 5]", "[5, 3, 1]", "[5]"):
        (tmp_path / "a.json").write_text(compact.replace("[5, 3]", dims))
        with pytest.raises(ValueError, match=r"'embedding_0.w_0' has the shape \(5, 3\), but in"):
            load_paddle(EXPORTS / "one.pdiparams", program=tmp_path / "a.json")


@pytest.mark.parametrize(
    ("path", "program", "message"),
    [
        ("deep.pdiparams", "one.json", "deep.pdiparams: it has 19 tensors, but the program has 1"),
        ("one.pdiparams", "legacy.pdmodel", "it has 1 tensors, but the program has 12"),
        ("one.json", "one.pdiparams", "one.pdiparams: program must be a .json or a .pdmodel"),
        (SAVED / "inference.pdparams", "one.json", "not a .pdiparams, so leave out program"),
        ("safetensors.pdparams", "one.json", "not a .pdiparams"),
    ],
)
def test_files_that_do_not_go_together(path, program, message):
    with pytest.raises(ValueError, match=message):
        load_paddle(EXPORTS / path, program=EXPORTS / program)
