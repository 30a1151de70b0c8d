"""How the start and the step grow with the dense layers and with the tables."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from benchmarks import measure, runs
from benchmarks.measure import target
from benchmarks.models import Problem, clipped_adamw
from benchmarks.runs import CAUGHT_UP, LAZY, OPTAX
from benchmarks.sizes import sized

BATCH, HIDDEN, HEIGHT, WIDTH = 256, 256, sized(50_000, tiny=2000), 16
# The numbers of dense layers and of tables.
BASE, MORE_LAYERS, MORE_TABLES, NO_TABLE = sized(
    ((3, 2), (30, 2), (3, 20), (8, 0)), tiny=((1, 1), (2, 1), (1, 2), (1, 0))
)
REPEATS = sized(2, tiny=1)


class Model(nn.Module):
    layers: int

    @nn.compact
    def __call__(self, numbers, features):
        rows = [nn.Embed(HEIGHT + 1000 * i, WIDTH)(ids) for i, ids in enumerate(features)]
        x = nn.Dense(HIDDEN)(jnp.concatenate([numbers, *rows], -1))
        for _ in range(self.layers - 1):
            x += nn.relu(nn.Dense(HIDDEN)(nn.LayerNorm()(x)))
        return x.mean(-1)


def problem(layers, tables):
    rng, model = np.random.default_rng(0), Model(layers)
    ids = measure.zipf_ids(rng, HEIGHT, (8, tables, BATCH))
    data = [(rng.standard_normal((BATCH, WIDTH), np.float32), list(x)) for x in ids]

    def loss(params, batch, key):
        return jnp.mean((model.apply(params, *batch) - 1) ** 2)

    return Problem(lambda key: model.init(key, *data[0]), loss, data, clipped_adamw)


def start(size, contender):
    return runs.timed(runs.Run(problem(*size), contender), 2)["start"]


def steps(size):
    return measure.race({x: runs.Run(problem(*size), x) for x in (OPTAX, LAZY, CAUGHT_UP)}, 0.3)


def main():
    sizes, contenders = [BASE, MORE_LAYERS, MORE_TABLES, NO_TABLE], [OPTAX, LAZY, CAUGHT_UP]
    step = {size: measure.in_fresh_process(steps, size) for size in sizes}
    starts = {
        size: {
            x: min(measure.in_fresh_process(start, size, x) for _ in range(REPEATS))
            for x in contenders
        }
        for size in sizes
    }
    rows = [[*size, x, starts[size][x], step[size][x]] for size in sizes for x in contenders]
    measure.table("Growth", ["Dense layers", "Tables", "", "Start (s)", "Step (ms)"], rows)
    goals = []
    for name in (LAZY, CAUGHT_UP):
        ratio = step[NO_TABLE][name] / step[NO_TABLE][OPTAX]
        goals.append(target(f"{name}: step with no table, over optax's", ratio, at_most=1.1))
        for label, size in (("layers", MORE_LAYERS), ("tables", MORE_TABLES)):
            ours, theirs = (starts[size][x] / starts[BASE][x] for x in (name, OPTAX))
            goals.append(
                target(
                    f"{name}, ten times the {label}: factor of the start, over optax's",
                    ours / theirs,
                    at_most=1,
                )
            )
            # The tables are most of optax's step, so a factor would flatter it.
            ours, theirs = (step[size][x] - step[BASE][x] for x in (name, OPTAX))
            goals.append(
                target(
                    f"{name}, ten times the {label}: time added to a step, over optax's",
                    ours / theirs,
                    at_most=1,
                )
            )
    measure.targets(goals)
