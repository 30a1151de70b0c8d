"""Dense optax's result at the cost of the batch: how close it comes, and what it costs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from benchmarks import measure
from benchmarks.measure import Stepper, target
from benchmarks.sizes import sized
from benchmarks.step import KEEP_MEMORY
from benchmarks.workload import RATES, dense_trainer, lookup_loss, training_step, workload
from jaxops import optim

RATE, DECAY = RATES["adam"], 0.999
LONG_LAG = 1_000_000
DECAYS = [
    (0.9, 0.999),
    (0.9, 0.99),
    (0.9, 0.95),
    (0.9, 0.9),
    (0.9, 0.85),
    (0.99, 0.999),
    (0.5, 0.9),
]
DECAYS = sized(DECAYS, tiny=DECAYS[:1])
EPSILONS = sized((1e-8, 1e-3), tiny=(1e-8,))
SIZES_OVER_EPS = np.logspace(-3, 8, sized(45, tiny=2)).tolist()


def stepper(opt, data, backend="auto"):
    """A `Stepper` of `make_step`, whose state is the table, the optimizer's state and the loss."""
    step, table = jaxops.make_step(lookup_loss, opt), jnp.array(data.table)
    carry, y = (table, opt.init(table), jnp.zeros(())), jnp.array(data.y)
    with jaxops.backend(backend):
        batches = [(ids, y) for ids in data.batches]
        return Stepper(lambda carry, *batch: step(*carry[:2], *batch), carry, batches)


def lagging(data):
    """A step before which every row has missed a million, and whose count is past 2^24."""
    call = stepper(optim.adam(RATE, catch_up=True), data)
    table, state, loss = call.state
    call.state = table, optax.tree.set(state, count=jnp.int32(2**24)), loss
    skip = jax.jit(lambda step: step + LONG_LAG)

    def after_a_long_wait():
        table, state, loss = call.state
        latest = state.latest._replace(step=skip(state.latest.step))
        call.state = table, state._replace(latest=latest), loss
        return call()

    return after_a_long_wait


def densely_averaged(data):
    opt, table = optim.adam(RATE), jnp.array(data.table)

    def step(carry, *batch):
        inner = training_step(opt)(carry[0], *batch)
        return inner, optax.incremental_update(inner[0], carry[1], 1 - DECAY)

    carry, y = ((table, opt.init(table), jnp.zeros(())), jnp.copy(table)), jnp.array(data.y)
    return Stepper(step, carry, [(ids, y) for ids in data.batches])


def distance(found, expected, start):
    return float(jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected - start))


def times():
    data = workload()
    steps = {
        "lazy Adam": stepper(optim.adam(RATE), data),
        "caught-up Adam": stepper(optim.adam(RATE, catch_up=True), data),
        "dense optax": dense_trainer("adam", data),
    }
    for _ in range(8):
        ours, dense = steps["caught-up Adam"](), steps["dense optax"]()
    if not distance(optim.catch_up(*ours[:2])[0], dense[0], data.table) < 1e-3:
        raise SystemExit("Caught-up Adam differs from dense optax.")
    steps["caught-up Adam, after 1,000,000 missed steps"] = lagging(data)
    steps["caught-up AdamW"] = stepper(optim.adamw(RATE, catch_up=True), data)
    steps["lazy AdamW"] = stepper(optim.adamw(RATE), data)
    return measure.race(steps)


def other_times():
    data = workload()
    return measure.race(
        {
            "lazy Adam": stepper(optim.adam(RATE), data),
            "with param_ema": stepper(optax.chain(optim.adam(RATE), optim.param_ema(DECAY)), data),
            "with incremental_update": densely_averaged(data),
            "lazy Adam without kernels": stepper(optim.adam(RATE), data, "xla"),
            "caught-up Adam without kernels": stepper(optim.adam(RATE, catch_up=True), data, "xla"),
        }
    )


def accuracy(size, steps=600, height=10_000, width=16, count=256):
    """The distances of lazy and caught-up AdamW from optax's, for gradients of about ``size``."""
    rng = np.random.default_rng(0)
    ids = measure.zipf_ids(rng, height, (steps, count))
    y = rng.standard_normal((steps, count, width), np.float32)
    start = jnp.array(0.1 * rng.standard_normal((height, width), np.float32))
    options = dict(
        learning_rate=optax.warmup_cosine_decay_schedule(0, RATE, 50, steps), weight_decay=0.1
    )

    def loss(table, ids, y):
        return size * ((table[ids] - y) ** 2).sum() / 2

    def train(opt, sparse=True):
        step = jaxops.make_step(loss, opt, sparse=sparse)
        return jax.lax.fori_loop(
            0,
            steps,
            lambda i, carry: step(*carry, jnp.array(ids)[i], jnp.array(y)[i])[:2],
            (start, opt.init(start)),
        )

    expected, _ = train(optax.adamw(**options), sparse=False)
    lazy, _ = train(optim.adamw(**options))
    caught_up, _ = optim.catch_up(*train(optim.adamw(**options, catch_up=True)))
    return [distance(table, expected, start) for table in (lazy, caught_up)]


def worst_near_eps(b1, b2, rate, steps, height=1_000, width=4, count=32):
    """The largest distance of caught-up Adam from optax's, over `EPSILONS` and `SIZES_OVER_EPS`."""
    rng = np.random.default_rng(0)
    ids = jnp.array(measure.zipf_ids(rng, height, (steps, count)))
    slopes = jnp.array(rng.standard_normal((steps, count, width), np.float32))
    start = jnp.zeros((height, width))

    def train(opt, sparse, size):
        step = jaxops.make_step(lambda table, ids, y: (table[ids] * y).sum(), opt, sparse=sparse)
        return jax.lax.fori_loop(
            0,
            steps,
            lambda i, carry: step(*carry, ids[i], size * slopes[i])[:2],
            (start, opt.init(start)),
        )

    def worst(eps):
        @jax.jit
        def tables(size):
            ours = train(optim.adam(rate, b1, b2, eps, catch_up=True), True, size)
            return optim.catch_up(*ours)[0], train(optax.adam(rate, b1, b2, eps), False, size)[0]

        return max(distance(*tables(eps * ratio), start) for ratio in SIZES_OVER_EPS)

    return max(map(worst, EPSILONS))


def sweep():
    """How far Adam can be from optax's. It times nothing, so it may run on a busy machine."""
    runs = {
        "30 steps": (RATE, 30),
        "600 steps": (RATE, 600),
        "600 steps, scheduled": (optax.warmup_cosine_decay_schedule(0, RATE, 50, 600), 600),
    }
    rows = [
        [f"{b1}, {b2}", *(worst_near_eps(b1, b2, *x) for x in runs.values())] for b1, b2 in DECAYS
    ]
    measure.table("Largest distance from dense Adam", ["b1, b2", *runs], rows)


def main():
    sweep()
    distances = {size: accuracy(size) for size in sized((1.0, 1e-4, 1e-7), tiny=(1.0,))}
    rows = [[size, *own] for size, own in distances.items()]
    measure.table("Distance from dense AdamW", ["Size of the gradients", "Lazy", "Caught up"], rows)
    plain = measure.in_fresh_process(times)
    kept = measure.in_fresh_process(times, environment=KEEP_MEMORY)
    rows = [[name, plain[name], kept[name]] for name in plain]
    measure.table("Step (ms)", ["", "As installed", "Without page faults"], rows)
    measure.table("Averages, and XLA alone (ms)", ["", ""], other_times().items())
    ours, long_lag = plain["caught-up Adam"], plain["caught-up Adam, after 1,000,000 missed steps"]
    measure.targets(
        [
            target("Distance", max(own for _, own in distances.values()), at_most=1e-3),
            target("Time over lazy Adam", ours / plain["lazy Adam"], at_most=1.7),
            target("Speed over dense optax", plain["dense optax"] / ours, at_least=25),
            target("Time after 1,000,000 missed steps", long_lag / ours, at_most=1),
        ]
    )
