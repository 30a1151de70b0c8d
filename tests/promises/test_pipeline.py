"""The recipes for an input pipeline, for retrieval and for publishing, run as they are printed."""

import pickle
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from harness import close, normal, same_bits

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", (DOCS / page).read_text("utf-8"))


def run(code):
    exec("".join(code), names := {})
    return SimpleNamespace(**names)


KILLED = """
import os, signal, time
def die(*_):
    while not os.path.exists(os.path.join(checkpoints, "10")):
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)
train(checkpoints, 30, lambda *x, calls=iter([publish, die]): next(calls)(*x), every=10)
"""


@pytest.mark.slow
def test_a_run_that_is_killed_goes_on_as_an_unbroken_one(tmp_path):
    """No vocabulary fills up, so how far the thread ran ahead changes no bit."""
    code = "".join(blocks("pipeline.md")[:-1]) + f"checkpoints = {str(tmp_path / 'killed')!r}"
    assert subprocess.run([sys.executable, "-c", code + KILLED]).returncode == -signal.SIGKILL
    page = run(blocks("pipeline.md"))
    unbroken = page.serve(page.read_batch(30)[0])
    page.train(tmp_path / "killed", 30, page.publish, every=10)
    same_bits(page.serve(page.read_batch(30)[0]), unbroken)

    _, vocabularies = pickle.loads((page.folder / "model.pickle").read_bytes())
    trained = {x for number in range(1, 31) for x in page.read_batch(number)[0]["C1"]}
    assert set(vocabularies["C1"].ids_of(np.flatnonzero(vocabularies["C1"].in_use))) == trained


@pytest.fixture(scope="module")
def retrieval():
    return run(blocks("retrieval.md"))


def test_the_sampled_softmax_estimates_the_full_one(retrieval):
    rng, targets = np.random.default_rng(0), np.array([0, 1, 5, 4000])
    queries, table = normal(rng, 4, 8), normal(rng, retrieval.ITEMS, 8) / 4
    table[0] = 1.5 * queries[0]  # Accidental hits would count it many times.
    sampled, log_q = map(np.array, zip(*(retrieval.sample(rng) for _ in range(400))))
    for query, target in zip(queries[:, None], targets[:, None]):
        losses = jax.vmap(retrieval.sampled_softmax, (None, None, None, 0, 0))(
            query, jnp.asarray(table), target, sampled, log_q
        )
        full = optax.softmax_cross_entropy_with_integer_labels(query @ table.T, target)
        assert np.expm1(losses).mean() == pytest.approx(np.expm1(full[0]), rel=0.05)


@pytest.mark.parametrize("quantize", [lambda x: x, jaxops.quantize_rows], ids=["float", "8 bits"])
def test_top_k_in_blocks_is_that_of_numpy_in_little_memory(retrieval, quantize):
    rng = np.random.default_rng(0)
    table, queries = quantize(jnp.asarray(normal(rng, 50_001, 32))), normal(rng, 8, 32)
    dense, in_use = np.asarray(jaxops.embedding(np.arange(50_001), table)), rng.random(50_001) < 0.5
    scores = np.where(in_use, queries @ dense.T, -np.inf)
    found, rows = retrieval.top_k(table, in_use, queries, 5)
    np.testing.assert_equal(np.asarray(rows), np.argsort(-scores)[:, :5])
    close(found, -np.sort(-scores)[:, :5])
    assert retrieval.top_k(table, np.arange(50_001) == 50_000, queries, 2)[1][0].tolist() == [
        50_000,
        -1,
    ]

    search = jax.jit(lambda *args: retrieval.top_k(*args, 5))
    memory = search.lower(table, in_use, queries).compile().memory_analysis()
    assert memory.temp_size_in_bytes < dense.nbytes / 10
    assert jaxops.explain_step(search)(table, in_use, queries).ok


@pytest.mark.parametrize("quantize", [jaxops.quantize_rows, jaxops.quantize_log])
def test_explain_step_sees_a_table_that_is_decoded_whole(quantize):
    table = quantize(jnp.ones((1000, 8)))
    (entry, *_) = jaxops.explain_step(jax.jit(jaxops.accept_quantized(lambda t: t.T @ t)))(table)
    assert [x.kind for x in entry.findings] == ["decoded whole"]
    assert jaxops.explain_step(jax.jit(jaxops.accept_quantized(lambda t: t[np.arange(4)])))(
        table
    ).ok


def test_a_table_that_is_caught_up_for_publishing_is_that_of_dense_optax():
    first, lagging = (
        blocks("serving.md")[0],
        next(x for x in blocks("serving.md") if "caught_up" in x),
    )
    table, page, opt = run([first]).table, run([first, lagging]), optax.adam(0.01)
    state = opt.init(table)
    for row in range(10):
        updates, state = opt.update(jnp.zeros_like(table).at[row].set(jnp.cos(table[row])), state)
        table += updates
    assert abs(page.published.to_dense() - table).max() < 0.02 < abs(page.table - table).max()
