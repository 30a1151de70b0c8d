"""The manual's top-k search beside one large product, and what publishing costs when rows lag."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxops
from benchmarks import measure
from benchmarks.measure import target
from benchmarks.workload import HEIGHT, RATES, WIDTH, lookup_loss, workload

PAGE = Path(__file__).parents[1] / "docs" / "retrieval.md"
QUERIES, K = 8, 10


def searches(table):
    names = {"jax": jax, "jnp": jnp, "jaxops": jaxops}
    exec(re.search(r"(?s)@jax.jit.*?visit, none\)", PAGE.read_text("utf-8"))[0], names)

    def in_blocks(table, in_use, queries):
        return names["top_k"](table, in_use, queries, K)

    @jaxops.accept_quantized
    def at_once(table, in_use, queries):
        return jax.lax.top_k(jnp.where(in_use, queries @ table.T, -jnp.inf), K)

    rest, rows, goals = (jnp.ones(HEIGHT, bool), table[:QUERIES]), [], []
    for kind, x in {"float32": table, "8 bits": jaxops.quantize_rows(table)}.items():
        times = measure.race(
            {f: measure.jitted(f, x, *rest) for f in (in_blocks, at_once)}, rounds=3
        )
        sizes = [
            jax.jit(f).lower(x, *rest).compile().memory_analysis().temp_size_in_bytes for f in times
        ]
        rows.append([kind, *times.values(), *(size / 1e6 for size in sizes)])
        goals.append(
            target(f"{kind}: temporaries over the table", sizes[0] / table.nbytes, at_most=0.1)
        )
    header = ["", "In blocks (ms)", "At once (ms)", "Temporaries in blocks (MB)", "At once (MB)"]
    measure.table(f"Top {K} of {HEIGHT:,} rows of {WIDTH}, for {QUERIES} queries", header, rows)
    measure.targets(goals)


def publishing(data):
    opt, table = jaxops.optim.adam(RATES["adam"], catch_up=True), jnp.array(data.table)
    step, state = jaxops.make_step(lookup_loss, opt), opt.init(table)
    for ids in data.batches:
        table, state, _ = step(table, state, ids, data.y)
    calls = {
        "Catching up a copy": measure.jitted(lambda *x: jaxops.optim.catch_up(*x)[0], table, state),
        "Quantizing": lambda: jax.block_until_ready(jaxops.quantize_rows(table)),
    }
    times = measure.race(calls, rounds=3)
    measure.table("Publishing (ms)", list(times), [times.values()])


def main():
    data = workload()
    searches(jnp.array(data.table))
    publishing(data)
