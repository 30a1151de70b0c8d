"""What claims add to a step, on one device and on eight, and what `grow` costs.

Each step gets a batch of a Zipf stream that no step has had before, as in a real run, so the rows
that change hands are reset every time. Claims and rows are made before the clock starts.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks import measure
from benchmarks.measure import target
from benchmarks.sizes import sized
from benchmarks.workload import COUNT, HEIGHT, RATES, WIDTH, lookup_loss

SHARDS, ROUNDS, STEPS = sized((8, 8, 15), tiny=(8, 1, 2))
# For each stream, the exponent of its Zipf distribution, and the number of ids.
STREAMS = {"none": (1.05, HEIGHT), "few": (1.4, 2**62), "some": (1.2, 2**62), "half": (1.05, 2**62)}
STREAMS = sized(STREAMS, tiny={"half": STREAMS["half"]})
INITIALIZER = jax.nn.initializers.normal(0.1)


def stream(name, vocabulary):
    """Fill the vocabulary, and return batches of ids and the share of each that is new."""
    rng, size = np.random.default_rng(0), vocabulary.capacity
    for ranks in np.array_split(np.arange(size, 0, -1), 64):
        vocabulary.assign(ranks)
    exponent, count = STREAMS[name]
    ids = (rng.zipf(exponent, (ROUNDS * STEPS + 1, COUNT)) - 1) % count + 1
    return ids, np.unique(ids[ids > size]).size / ids.size


class Run:
    """A training run on some batches of rows, with their claims or without."""

    def __init__(self, opt, height, batches, place=jax.device_put):
        if batches[0][1] is not None:
            opt = jaxops.optim.with_owners(opt, INITIALIZER)
        train = jaxops.make_step(lookup_loss, opt)

        @jax.jit(donate_argnums=0)
        def step(carry, rows, claims, y):
            if claims is not None:
                carry = jaxops.optim.reset_rows(opt, *carry, claims)
            return train(*carry, rows, y)[:2]

        table, self._y = place(jnp.ones((height, WIDTH))), place(jnp.ones((COUNT, WIDTH)))
        self._batches = iter([(place(rows), jax.device_put(claims)) for rows, claims in batches])
        self._step, self._carry = step, (table, opt.init(table))
        self.milliseconds(1)

    def milliseconds(self, steps):
        start = time.perf_counter()
        for _ in range(steps):
            self._carry = self._step(self._carry, *next(self._batches), self._y)
            jax.block_until_ready(self._carry)
        return 1000 * (time.perf_counter() - start) / steps


def best_times(runs):
    return np.min([[run.milliseconds(STEPS) for run in runs] for _ in range(ROUNDS)], 0).tolist()


def on_one_device(opt, new):
    vocabulary = jaxops.Vocabulary(HEIGHT)
    ids, share = stream(new, vocabulary)
    claimed = list(map(vocabulary.claim, ids))
    plain = [(rows, None) for rows, _ in claimed]
    return share, *best_times([Run(opt, vocabulary.height, x) for x in (plain, claimed)])


def on_shards(new):
    """Steps with hashed rows, and with the claims of a vocabulary that has shards."""
    vocabulary, opt = jaxops.Vocabulary(HEIGHT, shards=SHARDS), jaxops.optim.adam(RATES["adam"])
    ids, share = stream(new, vocabulary)
    hashed = [(jaxops.hash_ids(x, vocabulary.height), None) for x in ids]
    batches = hashed, list(map(vocabulary.claim, ids))
    with jax.set_mesh(jax.make_mesh((SHARDS,), ("x",))):
        runs = [
            Run(opt, vocabulary.height, x, lambda x: jax.device_put(x, P("x"))) for x in batches
        ]
        return share, *best_times(runs)


def seconds_to_grow(opt):
    table = jnp.ones((HEIGHT, WIDTH))
    state = jax.block_until_ready(opt.init(table))
    start = time.perf_counter()
    jax.block_until_ready(jaxops.optim.grow(opt, table, state, table[: HEIGHT // 10]))
    return time.perf_counter() - start


def main():
    rows, goals, growing = [], [], {}
    for name, catch_up in {"Lazy Adam": False, "Caught-up Adam": True}.items():
        opt = jaxops.optim.adam(RATES["adam"], catch_up=catch_up)
        growing[name] = seconds_to_grow(opt)
        for new in STREAMS:
            share, plain, claimed = on_one_device(opt, new)
            rows.append([name, 100 * share, plain, claimed])
            goals.append(target(f"{name}, {new} new", claimed / plain, at_most=1.25))
    for new in STREAMS:
        share, hashed, claimed = measure.in_fresh_process(
            on_shards, new, environment={"JAX_NUM_CPU_DEVICES": str(SHARDS)}
        )
        rows.append(
            [f"Lazy Adam on {SHARDS} devices, beside hashed rows", 100 * share, hashed, claimed]
        )
        goals.append(target(f"{SHARDS} shards, {new} new", claimed / hashed, at_most=1.5))
    measure.table("Claims", ["", "New ids (%)", "Step (ms)", "With claims (ms)"], rows)
    measure.table("Growing by a tenth (s)", list(growing), [growing.values()])
    measure.targets(goals)
