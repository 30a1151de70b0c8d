"""Serialized programs that take and return our containers."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from harness import close, normal, trees_close, with_int_rows
from jaxops import DenseTensor, SelectedRows

# `serialized(doubled, containers())`, as first released. Never rewrite it.
STORED = Path(__file__).parents[1] / "data" / "containers.jaxexport"


def containers():
    table = jnp.arange(12.0).reshape(4, 3)
    gradient = SelectedRows([3, 1], 4, table[:2].astype("bfloat16"))
    sgd = jaxops.optim.sgd(0.5)
    found = {
        "log": jaxops.quantize_log(table),
        "rows": jaxops.quantize_rows(table.astype("bfloat16"), bits=4),
        "gradient": gradient,
        "update": sgd.update(gradient, sgd.init(gradient.to_dense()), gradient.to_dense())[0],
        "tensor": DenseTensor.from_array(table.astype("bfloat16"), [[0, 1, 4]])[:, ::-2],
    }
    return with_int_rows(found)


def doubled(x):
    return x, 2 * x["rows"].to_dense(), 2 * x["tensor"], (2 * x["gradient"]).with_int_rows()


def serialized(fun, *args):
    return jax.export.export(jax.jit(fun))(*args).serialize()


@pytest.mark.slow
def test_every_container_is_an_argument_and_a_result():
    given = containers()
    assert jax.tree.structure(given["update"]) != jax.tree.structure(given["gradient"])
    restored = jax.export.deserialize(serialized(doubled, given))
    (found, tree), (expected, same) = map(jax.tree.flatten, (restored.call(given), doubled(given)))
    assert tree == same
    trees_close(*jax.tree.map(np.float32, (found, expected)))
    with pytest.raises(ValueError, match="pytree structure"):
        restored.call(given | {"rows": jaxops.RowQuantized(given["rows"].data, [4], bits=4)})


def test_the_stored_program_takes_todays_containers():
    stored = jax.export.deserialize(bytearray(STORED.read_bytes()))
    assert stored.in_tree == jax.tree.structure(((containers(),), {}))
    types = [(x.shape, x.dtype) for x in jax.tree.leaves(containers())]
    assert [(x.shape, x.dtype) for x in stored.in_avals] == types


def test_a_symbolic_size_in_a_structure_is_refused():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
    with pytest.raises(TypeError, match=r"DenseTensor .* symbolic size n"):
        serialized(DenseTensor.from_array, shape)


@pytest.mark.slow
def test_a_quantized_model_serves_any_batch_and_height_in_a_fresh_process(tmp_path):
    model = nn.Sequential([nn.Embed(50, 8), nn.LayerNorm(), nn.relu, nn.Dropout(0.5, (), True)])
    rng = np.random.default_rng(0)
    ids, tags = rng.integers(0, 50, (5, 3), np.int32), normal(rng, 70, 8)
    variables = jax.jit(model.init)(jax.random.key(0), ids)
    embed = variables["params"]["layers_0"]
    table = jaxops.quantize_rows(embed["embedding"], bits=4)

    def score(variables, tags, ids):
        return model.apply(variables, ids).sum(1) + jaxops.embedding_bag(ids, tags)

    embed["embedding"], tags = table.to_dense(), jaxops.quantize_rows(tags)
    expected = jax.jit(score)(variables, tags.to_dense(), ids)
    embed["embedding"] = table
    shapes = jax.export.symbolic_args_specs((tags, ids), ("height, _", "batch, _"))
    (tmp_path / "program").write_bytes(
        serialized(jaxops.accept_quantized(score), variables, *shapes)
    )
    (tmp_path / "inputs").write_bytes(pickle.dumps((variables, tags, ids)))
    script = """
import pickle, jax, jaxops, numpy
program = jax.export.deserialize(bytearray(open("program", "rb").read()))
numpy.save("scores", program.call(*pickle.load(open("inputs", "rb"))))
"""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=env)
    close(np.load(tmp_path / "scores.npy"), expected)
