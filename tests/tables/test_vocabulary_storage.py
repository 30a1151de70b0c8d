"""The saved form of a `Vocabulary`."""

import copy
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxops
from jaxops import Vocabulary
from jaxops.tables.ids import stored

# Version 1: `np.savez_compressed` of `used(ids).to_arrays()` for each of `IDS`, with its name and a
# dot before each key, and a pickle of `used(IDS["strings"])` under "pickle". Never rewrite it.
PINNED = Path(__file__).parents[1] / "data" / "vocabulary.npz"
IDS = {
    "integers": [-1, 2**64 - 1, 2**40, 0, -(2**63)],
    "strings": ["", "a\0", "\ud83d\ude00", "\U0001f600", "a"],
    "bytes": [b"", b"a\0", b"\xff" * 300, b"\0", b"a"],
}


def used(ids):
    a, b, c, d, _ = ids
    v = Vocabulary(3, min_count=2)
    for batch in ([a, a, b, b], [c, c, d], [a]):
        v.assign(batch)
    return v


def check_that_it_goes_on(v, ids):
    *_, d, e = ids
    assert (len(v), v.capacity, v.min_count) == (3, 3, 2)
    assert v.lookup(ids).tolist() == [0, 1, 2, -1, -1]
    assert v.assign([d, e])[0].tolist() == [1, -1]
    assert v.evict(2).tolist() == [2]


def through_npz(v, _):
    np.savez(file := io.BytesIO(), **v.to_arrays(), table=np.ones(3))
    file.seek(0)
    return Vocabulary.from_arrays(np.load(file, allow_pickle=False))


def through_orbax(v, folder, target=None):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", v.to_arrays())
        checkpointer.wait_until_finished()
        return Vocabulary.from_arrays(checkpointer.restore(folder / "saved", target))


ROUTES = {
    "npz": through_npz,
    "orbax": through_orbax,
    "device": lambda v, _: Vocabulary.from_arrays(jax.device_put(v.to_arrays())),
    "big-endian": lambda v, _: Vocabulary.from_arrays(
        {name: x.astype(x.dtype.newbyteorder(">")) for name, x in v.to_arrays().items()}
    ),
    "pickle": lambda v, _: pickle.loads(pickle.dumps(v)),
    "copy": lambda v, _: copy.copy(v),
    "deepcopy": lambda v, _: copy.deepcopy(v),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", IDS)
def test_a_copy_goes_on_apart_from_its_original(kind, route, tmp_path):
    original = used(IDS[kind])
    check_that_it_goes_on(ROUTES[route](original, tmp_path), IDS[kind])
    check_that_it_goes_on(original, IDS[kind])


def test_a_new_vocabulary_can_be_saved_and_is_a_target_for_orbax(tmp_path):
    assert through_orbax(Vocabulary(2), tmp_path / "new").assign("a")[0] == 0
    target = Vocabulary(3, min_count=2).to_arrays()
    check_that_it_goes_on(through_orbax(used(IDS["integers"]), tmp_path, target), IDS["integers"])


def test_a_delta_ships_only_the_strings_that_are_new():
    ids = [f"item-{n}" for n in range(5000)] + ["long\0" * 999, "é" * 99]
    (v := Vocabulary(len(ids))).assign(ids)
    since = jaxops.fingerprint(base := v.to_arrays())
    v.assign("another length")
    delta = jaxops.changed_rows(v.to_arrays(), since)
    assert delta["data"].nbytes < 300 and since["data"].nbytes < 32 * len(ids)
    rebuilt = Vocabulary.from_arrays(jaxops.apply_delta(base, delta))
    assert rebuilt.lookup(["another length", *ids[1:]]).tolist() == list(range(len(ids)))


def test_the_arrays_are_a_snapshot():
    ids = IDS["integers"]
    arrays = (v := used(ids)).to_arrays()
    check_that_it_goes_on(v, ids)
    restored = Vocabulary.from_arrays(arrays)
    for array in arrays.values():
        array[...] = 0
    check_that_it_goes_on(restored, ids)


@pytest.mark.parametrize("kind", IDS)
def test_version_1_opens_with_ids_that_keep_their_vectors(kind):
    with np.load(PINNED) as file:
        arrays = {key.removeprefix(f"{kind}."): file[key] for key in file if key.startswith(kind)}
    check_that_it_goes_on(Vocabulary.from_arrays(arrays), IDS[kind])
    np.testing.assert_equal(Vocabulary.from_arrays(arrays).to_arrays(), used(IDS[kind]).to_arrays())
    if kind == "integers":  # So a new vocabulary is a target for Orbax.
        new = Vocabulary(3, min_count=2).to_arrays()
        assert jax.tree.map(np.shape, new) == jax.tree.map(np.shape, arrays)


def claimed():
    v = Vocabulary.from_ids(["a", "b" * 99], 40, min_count=2, evict_by="frequency", shards=4)
    for i in range(9):
        v.claim([f"{n * n % 83}" * (n % 20) for n in range(9 * i, 9 * i + 30)])
    return v


def test_version_2_opens_and_is_still_what_is_written():
    with np.load(PINNED.with_name("vocabulary_version2.npz")) as file:
        for v in (Vocabulary.from_arrays(file), claimed()):
            np.testing.assert_equal(v.to_arrays(), dict(file))


@pytest.mark.parametrize("capacity", [20_000, 40_000])
def test_a_snapshot_follows_the_text_and_a_delta_follows_the_new_ids(capacity):
    rng, v = np.random.default_rng(0), Vocabulary(capacity)

    def urls(n):
        return [rng.bytes(int(k)).hex() for k in np.minimum(4 + rng.lognormal(3, 1, n), 1000)]

    v.claim(old := urls(20_000))
    base = v.to_arrays()
    v.claim(new := urls(100))
    delta = jaxops.changed_rows(v.to_arrays(), jaxops.fingerprint(base))
    assert delta["data"].nbytes < 8 * len("".join(new))
    assert sum(x.nbytes for x in base.values()) < 2.5 * len("".join(old)) + 24 * capacity


def test_one_long_id_does_not_widen_every_row():
    (v := Vocabulary(200_000)).claim(["x" * 1000])
    assert sum(x.nbytes for x in v.to_arrays().values()) < 25 * 200_000


def test_a_stored_pickle_opens_and_names_only_the_public_module():
    with np.load(PINNED) as file:
        check_that_it_goes_on(pickle.loads(file["pickle"].tobytes()), IDS["strings"])
    assert b"jaxops." not in pickle.dumps(used(IDS["strings"]))


HISTORY = """
import jaxops
v = jaxops.Vocabulary(50, min_count=2)
rows = [v.assign([str(i * j % 211) for j in range(40)])[0].tolist() for i in range(60)]
result = f"{rows} {v.to_arrays()['checksum']}"
"""


@pytest.mark.slow
def test_another_hash_seed_gives_the_same_rows_and_arrays():
    exec(HISTORY, here := {})
    command, env = [sys.executable, "-c", f"{HISTORY}print(result)"], {"PYTHONHASHSEED": "12345"}
    output = subprocess.check_output(command, env=os.environ | env, text=True)
    assert output.splitlines()[-1] == here["result"]


def flipped(x):
    x = x.copy()
    x.flat[-1] ^= 1
    return x


@pytest.mark.parametrize("name", Vocabulary(1).to_arrays())
def test_damage_to_any_array_is_refused(name):
    arrays = used(IDS["strings"]).to_arrays()
    x = arrays.pop(name)
    damaged = [flipped(x), x.ravel()[:-1], x[None], x.astype(np.int8), x.astype(np.float32)]
    for entry in [{}, *({name: each} for each in damaged)]:
        with pytest.raises(ValueError, match=r"damaged|reads versions"):
            Vocabulary.from_arrays(arrays | entry)


def test_arrays_of_two_snapshots_or_of_a_later_version_are_refused():
    v = used(IDS["integers"])
    arrays = v.to_arrays()
    v.assign([2**40])
    with pytest.raises(ValueError, match="checksum"):
        Vocabulary.from_arrays(arrays | {"last_seen": v.to_arrays()["last_seen"]})
    with pytest.raises(ValueError, match="reads versions 1 and 2, got version 3"):
        Vocabulary.from_arrays({"version": np.uint32(3)})
    with pytest.raises(TypeError, match="the dict from to_arrays, got list"):
        Vocabulary.from_arrays(list(arrays.values()))


def edited(v, **edits):
    """The arrays of ``v`` with these elements changed, under a checksum that agrees."""
    arrays = v.to_arrays()
    for name, (at, value) in edits.items():
        arrays[name][at] = value
    return arrays | {"checksum": np.uint32(stored.checksum(arrays))}


@pytest.mark.parametrize(
    ("kind", "edits", "message"),
    [
        ("integers", dict(ids=(slice(2), [5, 0, 0])), "two rows"),
        ("integers", dict(ids=(0, [5, 0, 1])), "64 bits"),
        ("integers", dict(last_seen=(0, 4)), "after the last call"),
        ("integers", dict(counts=(0, 2)), "'counts'"),
        ("integers", dict(settings=(0, 4)), "its capacity"),
        ("integers", dict(settings=(1, 0)), "out of range"),
        ("integers", dict(settings=(2, 0)), "no kind"),
        ("integers", dict(settings=(2, 4)), "out of range"),
        ("strings", dict(settings=(2, 1)), "its text"),
        ("strings", dict(ids=((0, 0), 999)), "its text"),
        ("strings", dict(text=(1, 255)), "utf-8"),
    ],
)
def test_an_inconsistent_form_is_refused(kind, edits, message):
    with pytest.raises(ValueError, match=f"damaged.*{message}"):
        Vocabulary.from_arrays(edited(used(IDS[kind]), **edits))


def test_it_outlives_a_32_bit_clock():
    ids, late = IDS["integers"], 2**32 - 1
    arrays = edited(used(ids), settings=(3, late), last_seen=(..., [late, 1, late - 1]))
    v = Vocabulary.from_arrays(arrays)
    check_that_it_goes_on(v, ids)
    assert Vocabulary.from_arrays(v.to_arrays()).evict(1).tolist() == [0]
