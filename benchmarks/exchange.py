"""What an Adam step costs each device as devices are added, each with a batch of its own.

The figures are read from the compiled program, and multiplied by the rounds that the ids take. XLA
cannot count the arithmetic of a kernel, which follows the rows that the kernel is given to serve.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks import measure
from benchmarks.measure import target
from benchmarks.sizes import sized
from benchmarks.traffic import collective_bytes
from benchmarks.workload import WIDTH, squared_error
from jaxops.primitives.exchange import capacity

SHARD_HEIGHT, COUNT, LENGTH = sized((2**18, 8192, 8), tiny=(2**10, 128, 8))
DEVICES = sized((4, 16), tiny=(2, 4))
FORMS = {
    "single ids": lambda ids, table: jaxops.embedding(ids, table),
    "bags": lambda ids, table: jaxops.embedding_bag(ids.reshape(-1, LENGTH), table),
    "ragged bags": lambda ids, table: jaxops.embedding_bag(
        ids, table, jnp.arange(0, ids.size + 1, LENGTH)
    ),
}


def draw(kind, devices):
    rng, height, shape = np.random.default_rng(0), devices * SHARD_HEIGHT, (devices, COUNT)
    ranks = (rng.zipf(1.05, shape) - 1) % height
    return {
        "uniform": rng.integers(height, size=shape),
        "Zipf": rng.permutation(height)[ranks],
        "Zipf, sorted by frequency": ranks,
        "the same, interleaved": ranks % devices * SHARD_HEIGHT + ranks // devices,
    }[kind]


def rounds(ids, shard_height):
    """How many rounds an exchange of these ids takes. They have a row for each device."""
    room = capacity(ids.shape[1], len(ids), shard_height)
    counts = []
    for owner in range(len(ids)):
        waiting = [np.unique(own[own // shard_height == owner]) for own in ids]
        count = 0
        while any(map(len, waiting)):
            limit = min((own[room] for own in waiting if len(own) > room), default=math.inf)
            waiting, count = [own[own >= limit] for own in waiting], count + 1
        counts.append(count)
    return max(1, *counts)


def compiled_step(look_up, devices):
    opt, mesh = jaxops.optim.adam(0.01), jax.make_mesh((devices,), ("x",), devices=jax.devices())
    step = jaxops.make_step(lambda table, ids, y: squared_error(look_up(ids, table), y), opt)
    with jax.set_mesh(mesh):
        table = jax.ShapeDtypeStruct((devices * SHARD_HEIGHT, WIDTH), "float32", sharding=P("x"))
        ids = jax.ShapeDtypeStruct((devices * COUNT,), "int32", sharding=P("x"))
        y = jax.eval_shape(look_up, ids, table)
        return step.lower(table, jax.eval_shape(opt.init, table), ids, y).compile()


def main():
    rows, goals, own_bytes = [], [], COUNT * WIDTH * 4
    kinds = ["uniform", "Zipf", "Zipf, sorted by frequency", "the same, interleaved"]
    taken = {(k, n): rounds(draw(k, n), SHARD_HEIGHT) for k, n in itertools.product(kinds, DEVICES)}
    measure.table("Rounds", ["", *DEVICES], [[k, *(taken[k, n] for n in DEVICES)] for k in kinds])
    for form, look_up in FORMS.items():
        builds = {n: compiled_step(look_up, n) for n in DEVICES}
        for kind in kinds[:2]:
            costs = [
                (
                    taken[kind, n] * collective_bytes(build) / 1e6,
                    build.memory_analysis().temp_size_in_bytes / 1e6,
                    taken[kind, n] * build.cost_analysis()["flops"] / 1e6,
                    taken[kind, n] * n * capacity(COUNT, n, SHARD_HEIGHT),
                )
                for n, build in builds.items()
            ]
            rows.append([form, kind, *itertools.chain(*zip(*costs))])
            growth = max(many / few for few, many in zip(*costs))
            goals.append(target(f"{form}, {kind}, most growth", growth, at_most=1.5))
            if form == "single ids":
                ratio = max(x[0] for x in costs) * 1e6 / own_bytes
                goals.append(target(f"{form}, {kind}, bytes over its own rows", ratio, at_most=5))
    names = ["Exchanged (MB)", "Temporaries (MB)", "XLA's arithmetic (millions)", "Rows served"]
    header = [f"{name}, {n}" for name in names for n in DEVICES]
    measure.table("For each device", ["", "Ids", *header], rows)
    measure.targets(goals)
