"""What users store must open in every later release."""

import os
import pickle
import pickletools
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxops
import two_hosts
from harness import same_bits, trees_close, with_int_rows
from jaxops import optim
from steps import OPTIMIZERS, step_of

DATA = Path(__file__).parents[1] / "data"
# Written once, by `np.savez(STORED, **by_path(everything()))`. Add to it; never rewrite it.
STORED = DATA / "checkpoint.npz"
# Format version 1, as the release wrote it. Never rewrite it either.
PICKLED = DATA / "checkpoint.pickle"
# Format version 2: `everything()`, and states that have the dtype of their bfloat16 tables.
PICKLED_2 = DATA / "checkpoint_format2.pickle"
# Format version 3: a gradient, its updates, a delta, and a bfloat16 table's state without a count.
PICKLED_3, SAVED_3 = DATA / "checkpoint_format3.pickle", DATA / "checkpoint_format3"
# Orbax's folder for three steps of `AVERAGED`, when its state had no `last_seen`. Never rewrite it.
EARLIER_AVERAGE = DATA / "checkpoint_average"
ROUNDED = optax.chain(
    optim.accumulate(optim.adamw(0.1), 2), optim.stochastic_round(jax.random.key(1))
)
AVERAGED = optax.chain(optim.ftrl(0.1), optim.param_ema(0.9))


def train(opt, carry, steps):
    step = jax.jit(step_of(opt, lambda p, ids: jnp.sin(p["table"][ids] * p["scale"]).sum()))
    for i in steps:
        carry = step(*carry, np.array([i % 4, 1, 1]))[:2]
    return carry


def start(opt, dtype=jnp.float32):
    params = {
        "table": jnp.linspace(0, 1, 8, dtype=dtype).reshape(4, 2),
        "scale": jnp.ones((), dtype),
    }
    return params, opt.init(params)


def everything():
    optimizers = OPTIMIZERS | {
        "momentum": optim.sgd(optax.constant_schedule(0.1), 0.9),
        "paddle adagrad": optim.adagrad(0.1, eps_in_sqrt=False),
        "rmsprop": optim.rmsprop(0.1, centered=True, momentum=0.5),
        "rounded": ROUNDED,
        "caught up": optim.adamw(0.1, weight_decay=0.1, catch_up=True),
        "averaged ftrl": AVERAGED,
    }
    return {name: train(opt, start(opt), range(3)) for name, opt in optimizers.items()} | {
        "rows": jaxops.SelectedRows([2, 0], 4, [1.0, 2.0]),
        "tensor": jaxops.DenseTensor.from_array([[1.0, 2.0]], [[0, 1], [0, 1]])[:, ::-1],
        "quantized": jaxops.quantize_log([0.0, -1.0, 2.0]),
    }


def by_path(tree):
    return {
        jax.tree_util.keystr(path): np.asarray(x)
        for path, x in jax.tree.leaves_with_path(with_int_rows(tree))
    }


def is_mark_of_a_scalar(path):
    """A scalar cannot lag, so its marks are never read. Earlier releases kept them up to date."""
    return "row_marks" in path and path.endswith("['scale']")


def test_the_committed_checkpoint_pins_every_layout():
    current = by_path(everything())
    with np.load(STORED) as stored:
        assert sorted(stored) == sorted(current)
        for path, x in current.items():
            assert stored[path].dtype == x.dtype, path
            if not is_mark_of_a_scalar(path):
                trees_close(x, stored[path], 1e-4)


def restore(folder, like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder, like)


@pytest.mark.parametrize("opt", [OPTIMIZERS["adam per row"], ROUNDED], ids=["adam", "rounded"])
def test_training_continues_bit_for_bit_from_orbax(opt, tmp_path):
    halfway = train(opt, start(opt, jnp.bfloat16), range(3))
    saved = {"carry": halfway, "rows": jaxops.SelectedRows([2], 4, [1.0])}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", saved)
    restored = restore(tmp_path / "saved", jax.tree.map(jnp.zeros_like, saved))
    same_bits(restored["rows"].to_dense(), np.float32([0, 0, 1, 0]))
    jax.tree.map(
        same_bits, train(opt, restored["carry"], range(3, 6)), train(opt, halfway, range(3, 6))
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["msgpack", "npz", "orbax", "pickle"])
def test_an_average_that_was_stored_without_last_seen_trains_on(kind):
    params, state = start(AVERAGED)
    target = params, optax.tree.set(state, last_seen=None)
    if kind == "npz":
        with np.load(STORED) as stored:
            leaves = [stored[path] for path in by_path({"averaged ftrl": target})]
        params, state = jax.tree.unflatten(jax.tree.structure(target), leaves)
    elif kind == "msgpack":
        stored = serialization.to_state_dict(train(AVERAGED, start(AVERAGED), range(3)))
        del stored["1"]["1"]["last_seen"]
        stored = serialization.msgpack_restore(serialization.msgpack_serialize(stored))
        stored["1"]["1"]["last_seen"] = None
        params, state = serialization.from_state_dict(target, stored)
    elif kind == "orbax":
        with ocp.PyTreeCheckpointer() as checkpointer:
            args = ocp.args.PyTreeRestore(target, partial_restore=True)
            params, state = checkpointer.restore(EARLIER_AVERAGE, args=args)
    else:
        params, state = pickle.loads(PICKLED_2.read_bytes())["trees"]["averaged ftrl"]
    upgraded = optim.upgrade_state(params, state)
    trees_close((params, upgraded), train(AVERAGED, start(AVERAGED), range(3)), 1e-4)
    expected = train(AVERAGED, start(AVERAGED), range(8))
    for given in (state, upgraded):
        trees_close(train(AVERAGED, (params, given), range(3, 8)), expected, 1e-4)


def test_orbax_restores_a_gradient_into_another(tmp_path):
    saved, target = (jaxops.SelectedRows([row], 4, [row + 1.0]) for row in (2, 3))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"g": saved})
    same_bits(restore(tmp_path / "saved", {"g": target})["g"].to_dense(), saved.to_dense())


@pytest.mark.slow
def test_two_processes_train_a_table_that_one_restores(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    env |= {"PYTHONPATH": os.pathsep.join(sys.path), "no_proxy": "127.0.0.1"}
    command = [sys.executable, two_hosts.__file__]
    hosts = [subprocess.Popen([*command, n, port, tmp_path / "saved"], env=env) for n in "01"]
    try:
        assert [host.wait(timeout=180) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
            host.wait()
    expected = two_hosts.train(jnp.asarray)
    trees_close(restore(tmp_path / "saved", jax.tree.map(jnp.zeros_like, expected)), expected)


def test_the_committed_pickle_opens_whole():
    stored = pickle.loads(PICKLED.read_bytes())
    current = everything()
    trees_close(stored["trees"], {name: current[name] for name in stored["trees"]}, 1e-4)
    dense = np.float32([[0, 0], [0, 0], [6, 8], [0, 0]])
    for gradient in (stored["gradient"], stored["merged"]):
        same_bits(gradient.to_dense(), dense)
        same_bits(gradient.merge().value[0], dense[2])
    assert [(leaf.path, leaf.sparse) for leaf in stored["report"]] == [("args[0]", True)]
    assert stored["meta"] == jaxops.DenseTensorMeta((2, 3), "float32", strides=(1, 2), offset=1)


@pytest.mark.slow
def test_the_pickle_of_format_2_opens_whole():
    stored = pickle.loads(PICKLED_2.read_bytes())["trees"]
    params, state = stored["averaged ftrl"]
    stored["averaged ftrl"] = params, optim.upgrade_state(params, state)
    counting = optim.accumulate(optim.sgd(0.1), optax.constant_schedule(2), max_every=2)
    current = everything() | {"counting": train(counting, start(counting), range(3))}
    assert jax.tree.structure(stored) == jax.tree.structure(
        {name: current[name] for name in stored}
    )
    expected = by_path(current)
    for path, x in by_path(stored).items():
        if not is_mark_of_a_scalar(path):
            trees_close(x, expected[path], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("through_orbax", [False, True])
@pytest.mark.parametrize(
    ("name", "opt"),
    [
        ("adam", optim.adam(0.01)),
        ("caught up", optim.adamw(0.01, catch_up=True)),
        ("adagrad", optim.adagrad(0.01)),
    ],
)
def test_a_stored_bfloat16_state_trains_on(name, opt, through_orbax, tmp_path):
    carry = jax.tree.map(jnp.asarray, pickle.loads(PICKLED_2.read_bytes())["bfloat16"][name])
    types = jax.eval_shape(opt.init, optax.tree.cast(carry[0], "float32"))
    wide_state = jax.tree.map(lambda x, like: x.astype(like.dtype), carry[1], types)
    wide = optax.tree.cast(carry[0], "float32"), wide_state
    if through_orbax:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "saved", carry)
        carry = restore(tmp_path / "saved", (carry[0], opt.init(wide[0])))
        jax.tree.map(same_bits, carry[1], wide[1])
    found, expected = (train(opt, x, range(3, 23))[0]["table"] for x in (carry, wide))
    assert abs(expected - wide[0]["table"]).max() > 0.05
    np.testing.assert_allclose(np.float32(found), expected, atol=0.025)


def test_a_new_pickle_names_only_public_modules():
    stored = pickle.loads(PICKLED_2.read_bytes())
    names = {str(text) for _, text, _ in pickletools.genops(pickle.dumps(stored))}
    modules = {x.split(":")[0] for x in names if x.startswith("jaxops")}
    assert modules == {"jaxops", "jaxops.optim.states"}


@pytest.mark.parametrize("through_orbax", [False, True])
def test_a_gradient_and_a_state_without_a_count_of_format_3(through_orbax):
    table, opt = jnp.ones(4, jnp.bfloat16), optax.apply_if_finite(optim.sgd(0.25, 0.5), 3)
    stored = pickle.loads(PICKLED_3.read_bytes())
    if through_orbax:
        blank = jaxops.SelectedRows([0, 0, 0], 4, jnp.zeros(3)).with_int_rows()
        stored = restore(SAVED_3, {"gradient": blank, "state": opt.init(table.astype("float32"))})
    gradient, state = stored["gradient"], optim.upgrade_state(table, stored["state"], opt)
    same_bits(gradient.to_dense(), np.float32([2, 0, 4, 0]))
    assert jax.tree.structure(state) == jax.tree.structure(opt.init(table))
    updates, _ = jax.jit(opt.update)(gradient.astype("bfloat16"), state, table)
    assert optax.apply_updates(table, updates).tolist() == [0.25, 1, -0.5, 1]


def test_the_updates_and_the_delta_of_format_3():
    stored = pickle.loads(PICKLED_3.read_bytes())
    assert (jnp.ones(4, jnp.bfloat16) + stored["update"] / 2).tolist() == [0.75, 1, 0.5, 1]
    trees_close(stored["final"].to_dense(), np.float32([-0.1, 0, -0.1, 0]))
    with pytest.raises(TypeError, match="catch_up=True"):
        stored["final"] / 2
    tree = {"g": stored["gradient"]}
    jax.tree.map(same_bits, jaxops.fingerprint(tree), stored["since"])
    changed = jaxops.apply_delta(tree, stored["delta"])["g"]
    same_bits(changed.to_dense(), np.float32([2, 5, 3, 0]))
    with pytest.raises(TypeError, match=r"jaxops\.tree\.map"):
        jax.tree.map(jnp.square, changed)
