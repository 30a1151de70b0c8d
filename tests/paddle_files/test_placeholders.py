"""Objects in a pickle that only the file's own code could rebuild."""

import argparse
import collections
import dataclasses
import enum
import pathlib
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import Placeholder, load_paddle, save_paddle
from paddle_samples import EXPORTS, assert_same, counting


class Config(dict):
    pass


class Layers(list):
    pass


class Mode(enum.Enum):
    TRAIN = "train"


@dataclasses.dataclass(frozen=True, slots=True)
class Shard:
    offset: int


class Keyed:
    def __new__(cls, *, cls_name):
        return super().__new__(cls)

    def __getnewargs_ex__(self):
        return (), {"cls_name": "a"}


@pytest.fixture(params=[2, 4, 5])
def reloaded(request, tmp_path):
    def reloaded(obj):
        (tmp_path / "file").write_bytes(pickle.dumps(obj, request.param))
        return load_paddle(tmp_path / "file")

    return reloaded


def test_the_weights_beside_objects_and_all_that_those_hold():
    found = load_paddle(EXPORTS / "objects.pd")
    assert_same(found["model"]["weight"], counting("float32"))
    (generator,) = found["random"]
    assert generator.name.endswith(".GeneratorState") and generator.state[0] == -1
    assert repr(found["args"]) == "<Placeholder for argparse.Namespace>"
    assert found["args"].state == {"rate": 0.1, "layers": [2, 3]}

    average = found["average"].state
    assert_same(average["shadow"]["weight"], counting("bfloat16"))
    assert average["itself"] is found["average"]
    # Neither of these pairs of a string and an array is a tensor.
    assert (average["counts"][0], average["best"].args[0]) == ("seen", "auc")
    assert_same(average["counts"][1], np.uint16([1, 2]))
    assert_same(average["best"].args[1], np.float32([0.5, 0.75]))


def test_a_defaultdict_is_a_dict(tmp_path):
    found = load_paddle(EXPORTS / "history.pd")
    assert type(found["history"]) is dict and found["history"] == {"loss": [0.5, 0.25]}
    save_paddle(found, tmp_path / "again")
    assert_same(load_paddle(tmp_path / "again")["weight"], counting("float32"))


def test_containers_of_the_files_own_keep_their_contents(reloaded):
    config, ordered = Config(weight=counting("int8")), collections.OrderedDict(a=1)
    config.version = ordered.version = 2
    config, ordered, layers, queue, counter = reloaded(
        [config, ordered, Layers(range(1500)), collections.deque([1]), collections.Counter("aa")]
    )
    assert (config.name, config.state) == (f"{__name__}.Config", {"version": 2})
    assert_same(config.entries["weight"], counting("int8"))
    assert (ordered.entries, ordered.state) == ({"a": 1}, {"version": 2})
    assert (layers.elements, queue.elements) == (list(range(1500)), [1])
    assert counter.args == ({"a": 2},)


def test_objects_as_keys_and_classes_as_values(reloaded):
    found = reloaded({Shard(1): np.float32, Shard(2): {Shard(3)}})
    assert [key.state for key in found] == [[1], [2]]
    dtype, (shard,) = found.values()
    assert (dtype.name, dtype.args, shard.state) == ("numpy.float32", None, [3])


def test_other_ways_in_which_python_pickles(reloaded):
    others = [Mode.TRAIN, pathlib.PurePosixPath("a"), np.random.default_rng(0), np.dtype("f4")]
    *found, weight = reloaded([*others, range(3), Keyed(cls_name="a"), counting("float32")])
    assert all(isinstance(x, Placeholder) for x in found)
    assert found[4].args == (0, 3, 1)
    assert_same(weight, counting("float32"))


def test_keyword_arguments_are_kept(tmp_path):
    (tmp_path / "file").write_bytes(pickle.dumps(Keyed(cls_name="a"), 4))
    assert load_paddle(tmp_path / "file").kwargs == {"cls_name": "a"}


def test_arrays_that_are_not_of_numbers_or_text(reloaded):
    bits = counting(jnp.bfloat16)
    objects, foreign, time = reloaded([np.array([None, "a"]), bits, np.datetime64(1, "s")])
    assert objects.state[-1] == [None, "a"]
    assert bits.tobytes() in [*foreign.args, *(foreign.state or ())]
    assert time.args[1] == np.int64(1).tobytes()


def test_a_cycle_through_plain_containers(reloaded):
    root = {"children": []}
    root["children"].append(argparse.Namespace(root=root, siblings=root["children"]))
    found = reloaded(root)
    (child,) = found["children"]
    assert child.state["root"] is found and child.state["siblings"] is found["children"]


@pytest.mark.parametrize("binary", [False, True])
def test_save_paddle_refuses_one(binary, tmp_path):
    args = load_paddle(EXPORTS / "objects.pd")["args"]
    with pytest.raises(TypeError, match=r"obj\[1\] is a placeholder for argparse.Namespace"):
        save_paddle([np.ones(2), args], tmp_path / "file", use_binary_format=binary)
    with pytest.raises(TypeError, match="a key of obj is a placeholder"):
        save_paddle({args: 1}, tmp_path / "file")
    assert not list(tmp_path.iterdir())


def test_a_stored_placeholder_opens():
    stored = (EXPORTS.parents[1] / "placeholder.pickle").read_bytes()
    assert b"paddle_files" not in stored + pickle.dumps(Placeholder("a"))
    assert pickle.loads(stored).state == {"rate": 0.1, "layers": [2, 3]}
