"""`load_paddle` on files that are truncated, damaged, foreign or hostile."""

import contextlib
import copy
import json
import os
import pickle
import random
import struct
import tracemalloc

import jax
import numpy as np
import pytest

from jaxops import Placeholder, load_paddle, save_paddle
from paddle_samples import EXPORTS, SAVED, SMALL, STREAMS, counting, stream, words

ONE_FLOAT = b"\x08\x05\x10\x01", bytes(4)
GIGABYTE = struct.pack("<I", 2**30)
PICKLES = [SAVED / "numpy1_protocol2.nested", SAVED / "numpy2_protocol4.nested"]
REBUILD_ARRAY = np.ones(1).__reduce__()[:2]


class Call:
    """Pickled as a call of ``function``."""

    def __init__(self, function, args, state=None):
        self.reduced = function, args, state

    def __reduce__(self):
        return self.reduced

    def __call__(self):
        """`pickle` writes a call only of what is callable."""


def forged_array(shape, dtype, data):
    return pickle.dumps(Call(*REBUILD_ARRAY, (1, shape, dtype, False, data)))


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "file").unlink(missing_ok=True)  # Overwriting would wait for the disk.
        (tmp_path / "file").write_bytes(data)
        return load_paddle(tmp_path / "file")

    return load


BAD = {
    "empty": (b"", "it is empty"),
    "text": (b"version https://git-lfs", "neither a pickle nor.*git-lfs"),
    "zip": (b"PK\x03\x04", "neither a pickle nor.*PK"),
    "zeros": (bytes(99), "does not describe a tensor"),
    "many levels": (stream([2**60], *ONE_FLOAT), "truncated or damaged.*levels or rows"),
    "a long level": (stream([1, 2**30], *ONE_FLOAT), "1,073,741,824 bytes.*a LoD level"),
    "a wrong LoD": (stream([1, 16, 0, 2], *ONE_FLOAT), "LoD level 0 must end at 1, got 2"),
    "a long descriptor": (bytes(16) + GIGABYTE, "descriptor of 1,073,741,824 bytes"),
    "many elements": (stream([0], b"\x08\x05\x10\x80\x80\x80\x80\x01"), "1,073,741,824 bytes"),
    "a negative length": (stream([0], b"\x08\x05\x10" + b"\xff" * 9 + b"\x01"), "has the dims"),
    "an unknown dtype": (stream([0], b"\x08\x63"), "dtype code 99"),
    "a bool of 2": (stream([0], b"\x08\x00", b"\x02"), "neither 0 nor 1"),
    "a row past the end": (stream([1, 2**32 + 1, 9], *ONE_FLOAT), "has the row 4294967297"),
    "a negative row": (stream([1, -1, 9], *ONE_FLOAT), "has the row -1"),
    "a great height": (stream([1, 0, 2**31], *ONE_FLOAT), r"height below 2\*\*31"),
    "too few values": (stream([2, 0, 1, 9], *ONE_FLOAT), r"2 rows, but values of shape \(1,\)"),
    "more after a stream": (stream([0], *ONE_FLOAT) + b"more", "expected version 0 at byte 28"),
    "more after a pickle": (pickle.dumps(1) * 2, "5 bytes follow the pickle"),
    "long bytes": (b"\x80\x04B" + GIGABYTE + b".", "1,073,741,824 bytes"),
    "a long frame": (b"\x80\x04\x95" + words(2**30) + b"N.", "1,073,741,824 bytes"),
    "a large memo": (b"\x80\x04Nr" + struct.pack("<I", 2**24) + b".", "no object number"),
    "a registered extension": (b"\x80\x04\x82\x01.", "has the opcode"),
    "deep lists": (b"\x80\x04" + b"]" * 5000 + b"a" * 4999 + b".", "nests too deeply"),
    "a large array": (forged_array((2**30,), np.dtype("i1"), b""), "has 0 bytes"),
    "a vast empty array": (forged_array((2**62, 2**62, 0), np.dtype("i1"), b""), "has the shape"),
    "an array with no state": (pickle.dumps(Call(*REBUILD_ARRAY)), "pickle is damaged"),
    "no such dtype": (pickle.dumps(np.ones(1)).replace(b"f8", b"x8"), "has the dtype 'x8'"),
    "a long header": (words(2**26) + b"{}", "safetensors are truncated or damaged"),
    "a program": ((EXPORTS / "one.json").read_bytes(), "it is a program.*as program="),
    "an old program": ((EXPORTS / "legacy.pdmodel").read_bytes(), "it is a program"),
    "other JSON": (b'{"rate": 0.1}', "neither a pickle nor.*rate"),
    "metadata": ((EXPORTS / "0.metadata").read_bytes(), "metadata of a distributed checkpoint"),
}


@pytest.mark.parametrize("name", BAD)
def test_the_error_names_the_file_and_the_cause_and_little_is_allocated(name, load):
    data, message = BAD[name]
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"load_paddle: cannot load .*file: .*{message}"):
            load(data)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_files_code_is_never_run(protocol, load, tmp_path):
    marker = str(tmp_path / "ran")
    for call in [
        Call(os.mkdir, (marker,)),
        Call(eval, (f"open({marker!r}, 'w')", {"data": 1})),
        Call(np.save, (marker, 1)),
        Call(Call(pickle.loads, (pickle.dumps(os.mkdir),)), (marker,)),
    ]:
        found = load(pickle.dumps({"call": call, "weight": np.ones(2)}, protocol))
        assert isinstance(found["call"], Placeholder) and marker in str(found["call"].args)
        assert found["weight"].tolist() == [1, 1]
    assert os.listdir(tmp_path) == ["file"]


def test_a_files_modules_are_never_imported(load, tmp_path, monkeypatch):
    (tmp_path / "its_own.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    assert load(b"\x80\x02cits_own\nModel\n)\x81.").name == "its_own.Model"


def test_a_file_cannot_name_classes_without_end(load):
    with pytest.raises(ValueError, match="more than 10,000 classes"):
        load(b"\x80\x02" + b"".join(b"cm\nC%d\n" % i for i in range(10_001)) + b".")


def test_a_forged_dtype_cannot_turn_bytes_into_pointers(load):
    holds_objects = Call(np.dtype, ("i8", False, True), (3, "<", None, None, None, -1, -1, 63))
    found = load(forged_array((1,), holds_objects, words(8)))
    assert (found.tolist(), found.dtype.hasobject) == ([8], False)


def test_a_file_cannot_change_how_the_next_is_read(load):
    """It sets an attribute on what it gets for `numpy.dtype`."""
    with contextlib.suppress(ValueError):
        load(b"\x80\x02cnumpy\ndtype\nN}V__setstate__\nNs\x86b.")
    assert load(pickle.dumps(counting("int8"))).shape == (2, 3)


@pytest.mark.parametrize(
    "sample", [*sorted(SMALL.glob("*.pdtensor")), *PICKLES], ids=lambda path: path.name
)
def test_every_truncation_is_refused(sample, load):
    data = sample.read_bytes()
    for size in range(1, len(data)):
        with pytest.raises(ValueError, match="truncated"):
            load(data[:size])


def mutants(samples, seed, count):
    """Samples with one to three changes: to a bit, a byte, a word or the length."""
    rng, originals = np.random.default_rng(seed), [path.read_bytes() for path in samples]
    edges = [words(n) for n in (0, 1, 8, 16, -1, 2**31, 2**32, 2**63 - 1)]
    for _ in range(count):
        data = bytearray(originals[rng.integers(len(originals))])
        for _ in range(rng.integers(1, 4)):
            # Half of the changes fall in the header.
            at = rng.integers(min(len(data), rng.choice([48, len(data)])))
            match rng.integers(5):
                case 0:
                    data[at] ^= 1 << rng.integers(8)
                case 1:
                    data[at] = rng.integers(256)
                case 2:
                    data[at // 4 * 4 : at // 4 * 4 + 8] = edges[rng.integers(len(edges))]
                case 3:
                    del data[at + 1 : at + rng.integers(2, 9)]
                case 4:
                    data[at:at] = rng.bytes(rng.integers(1, 9))
        yield bytes(data)


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 5))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_fuzzed_stream_is_refused_or_read_exactly(seed, load, tmp_path):
    read = 0
    for data in mutants(STREAMS, seed, 1000):
        try:
            with jax.enable_x64(True):
                found = load(data)
        except ValueError as error:
            assert str(error).startswith("load_paddle: cannot load"), data
        else:
            save_paddle(found, tmp_path / "again", use_binary_format=True)
            assert (tmp_path / "again").read_bytes() == data
            read += 1
    assert 50 < read < 950, "the mutants must reach both outcomes"


@pytest.mark.filterwarnings("ignore:.*invalid (octal )?escape")  # in a mutant's STRING opcode
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("samples", "count"),
    [
        (PICKLES, 1000),
        ([EXPORTS / "objects.pd", EXPORTS / "history.pd"], 200),
        ([EXPORTS / "safetensors.pdparams"], 500),
    ],
    ids=["tensors", "objects", "safetensors"],
)
def test_a_fuzzed_dict_is_read_or_refused_clearly(samples, count, seed, load):
    refused = 0
    for data in mutants(samples, seed, count):
        try:
            load(data)
        except ValueError as error:
            assert str(error).startswith("load_paddle: cannot load"), data
            refused += 1
    assert count / 2 < refused < count


class TestPrograms:
    @pytest.fixture
    def load_with(self, tmp_path):
        def load_with(data, weights="one"):
            (tmp_path / "program").unlink(missing_ok=True)
            (tmp_path / "program").write_bytes(data)
            return load_paddle(EXPORTS / f"{weights}.pdiparams", program=tmp_path / "program")

        return load_with

    @pytest.mark.parametrize("seed", SEEDS[:3])
    @pytest.mark.parametrize("name", ["one.json", "legacy.pdmodel"])
    def test_a_fuzzed_one_gives_names_or_is_refused_clearly(self, name, seed, load_with):
        stem, refused = name.partition(".")[0], 0
        shapes = [x.shape for x in load_paddle(EXPORTS / f"{stem}.pdiparams")]
        for data in mutants([EXPORTS / name], seed, 300):
            try:
                found = load_with(data, stem)
            except ValueError as error:
                assert str(error).startswith("load_paddle: cannot load"), data
                refused += 1
            else:
                assert [x.shape for x in found.values()] == shapes
                assert all(type(key) is str for key in found)
        assert 100 < refused < 300

    def test_any_value_in_any_place_of_its_json(self, load_with):
        """Changed bytes seldom leave valid JSON."""
        document, rng = json.loads((EXPORTS / "one.json").read_text()), random.Random(0)
        refused = 0
        for _ in range(400):
            mutant = holder = copy.deepcopy(document)
            while True:
                key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
                if not (holder[key] and isinstance(holder[key], dict | list)) or rng.random() < 0.1:
                    break
                holder = holder[key]
            holder[key] = rng.choice([None, True, -2, 1.5, 2**70, "", "p", [], [[]], {}, {"D": 1}])
            try:
                assert list(map(type, load_with(json.dumps(mutant).encode()))) == [str]
            except ValueError as error:
                assert str(error).startswith("load_paddle: cannot load"), mutant
                refused += 1
        assert 50 < refused < 350

    @pytest.mark.parametrize("name", ["one.json", "legacy.pdmodel"])
    def test_a_truncated_one(self, name, load_with):
        data = (EXPORTS / name).read_bytes()
        for size in range(40, len(data) * 3 // 4, 41):
            with pytest.raises(ValueError, match="program: its program is truncated"):
                load_with(data[:size], name.partition(".")[0])

    def test_the_limit_of_nesting(self, load_with):
        def nested(depth):
            notes = b"[" * (depth - 1) + b"]" * (depth - 1)
            return (EXPORTS / "one.json").read_bytes().rstrip()[:-1] + b',"notes":' + notes + b"}"

        assert len(load_with(nested(400))) == 1
        for depth in (401, 10**6):
            with pytest.raises(ValueError, match="deeper than the 400 levels"):
                load_with(nested(depth))

    def test_the_limit_of_size(self, load_with, tmp_path):
        load_with((EXPORTS / "one.json").read_bytes())
        os.truncate(tmp_path / "program", 64 * 2**20 + 1)
        with pytest.raises(ValueError, match="67,108,865 bytes, and a program may have 67,108,864"):
            load_paddle(EXPORTS / "one.pdiparams", program=tmp_path / "program")
