"""The reference training step: 16,384 Zipf ids into 1,000,000 x 64, loss included."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from benchmarks import measure, peers
from benchmarks.measure import Stepper, target
from benchmarks.peers import ACCUMULATOR, EPS, RATE

HEIGHT, WIDTH, COUNT = 1_000_000, 64, 16_384
NAMES = ["sgd", "adagrad", "adam"]


def optimizer(name, module=jaxops.optim):
    if name == "adagrad":
        return module.adagrad(RATE, ACCUMULATOR, EPS**2)
    return getattr(module, name)(RATE)


def workload(height=HEIGHT, width=WIDTH, count=COUNT, ids="zipf", dtype=np.float32):
    """A table, 32 batches of ids, and the loss's weights."""
    rng = np.random.default_rng(0)
    batches = {
        "zipf": lambda: measure.zipf_ids(rng, height, (32, count)),
        "uniform": lambda: rng.integers(0, height, (32, count), np.int32),
        "equal": lambda: np.repeat(rng.integers(0, height, (32, 1), np.int32), count, 1),
    }[ids]()
    table = np.resize(rng.standard_normal((1009, width), np.float32).astype(dtype), (height, width))
    return table, batches, rng.standard_normal((count, width), np.float32).astype(dtype)


def lookup_loss(table, ids, y):
    return (jaxops.embedding(ids, table) * y).sum()


def training_step(opt, loss=lookup_loss, value_and_grad=jaxops.value_and_grad):
    def step(carry, *batch):
        params, state, _ = carry
        value, grads = value_and_grad(loss)(params, *batch)
        updates, state = opt.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value.astype(jnp.float32)

    return step


def trainer(opt, params, batches, y, *options):
    params, y = jax.tree.map(jnp.array, (params, y))
    carry = (params, opt.init(params), jnp.zeros((), jnp.float32))
    return Stepper(training_step(opt, *options), carry, [(ids, y) for ids in batches])


def dense_trainer(name, table, batches, y):
    def loss(table, ids, y):
        return (table[ids] * y).sum()

    return trainer(optimizer(name, optax), table, batches, y, loss, jax.value_and_grad)


def adam_by_hand(table, batches, y):
    """Lazy Adam as a JAX user would write it, with care that no table is copied."""

    def step(carry, ids, y):
        table, mu, nu, count, _ = carry
        loss, g = jax.value_and_grad(lambda rows: (rows * y).sum())(table[ids])
        rows, slot = jnp.unique(ids, return_inverse=True, size=ids.size, fill_value=len(table))
        g, count = jax.ops.segment_sum(g, slot, ids.size), count + 1
        mu = mu.at[rows].set(0.9 * mu[rows] + 0.1 * g)
        nu = nu.at[rows].set(0.999 * nu[rows] + 0.001 * g * g)
        move = mu[rows] / (1 - 0.9**count) / (jnp.sqrt(nu[rows] / (1 - 0.999**count)) + EPS)
        return table.at[rows].add(0 * loss - RATE * move), mu, nu, count, loss

    zeros = [jnp.zeros(shape, jnp.float32) for shape in (table.shape, table.shape, (), ())]
    return Stepper(step, (jnp.array(table), *zeros), [(ids, y) for ids in batches])


def bare_scatters(table, batches, y):
    """The loss, and one scatter-add into each of Adam's three tables: what memory costs."""

    def step(carry, ids, y):
        loss = (carry[0][ids] * y).sum()
        return *(x.at[ids].add(0 * loss + y) for x in carry[:3]), loss

    tables = [jnp.array(table) for _ in range(3)]
    return Stepper(step, (*tables, jnp.zeros(())), [(ids, y) for ids in batches])


def check_first_step(name, table, ids, g, results):
    """Every contender's table after one step, against NumPy."""
    rows, slot = np.unique(ids, return_inverse=True)
    total = np.zeros((rows.size, table.shape[1]))
    np.add.at(total, slot, g)
    move = -RATE * (total if name == "sgd" else np.sign(total))
    clear = np.abs(total) > 1e-2
    for who, result in results.items():
        # Paddle corrects Adam's bias one step ahead.
        scale = 0.744 if (who, name) == ("Paddle", "adam") else 1
        moved = np.float32(result[rows]) - np.float32(table[rows])
        np.testing.assert_allclose(moved[clear], scale * move[clear], 2e-3, 2e-5, err_msg=who)


def compare(name):
    table, batches, y = data = workload()
    ours = {"jaxops": trainer(optimizer(name), *data), "dense optax": dense_trainer(name, *data)}
    if name == "adam":
        ours["JAX by hand"] = adam_by_hand(*data)
    others = {"PyTorch": peers.pytorch, "Paddle": peers.paddle, "FBGEMM": peers.fbgemm}
    others = {who: found for who, make in others.items() if (found := make(name, *data))}
    times = check_and_race(name, table, batches[0], y, ours, others)
    return times, ours["jaxops"].temp_bytes / y.nbytes


def check_and_race(name, table, ids, g, in_jax, others):
    results = {who: np.array(step()[0]) for who, step in in_jax.items()}
    results |= {who: (step(), read())[1] for who, (step, read) in others.items()}
    check_first_step(name, table, ids, g, results)
    return measure.race(in_jax | {who: step for who, (step, _) in others.items()})


VARIANTS = {
    "10M rows": dict(height=10 * HEIGHT),
    "163,840 ids": dict(count=10 * COUNT),
    "256 ids": dict(count=256),
    "width 16": dict(width=16),
    "width 256": dict(width=256),
    "uniform ids": dict(ids="uniform"),
    "equal ids": dict(ids="equal"),
    "bfloat16": dict(dtype=jnp.bfloat16),
}


def variants(name):
    """For each variant, its time and its ratio to the reference step in the same race."""
    reference, found = trainer(optimizer(name), *workload()), {}
    for label, options in VARIANTS.items():
        times = measure.race({0: reference, 1: trainer(optimizer(name), *workload(**options))})
        found[label] = times[1], times[1] / times[0]
    return found


def main():
    results = {name: compare(name) for name in NAMES}
    who = list(dict.fromkeys(key for times, _ in results.values() for key in times))
    rows = [[key, *(results[name][0].get(key) for name in NAMES)] for key in who]
    measure.table("Reference step (ms)", ["", *NAMES], rows)
    data = workload()
    floor = measure.race({0: trainer(optimizer("adam"), *data), 1: bare_scatters(*data)})
    measure.table(
        "Beside bare memory traffic (ms)", ["Adam", "Three scatter-adds"], [floor.values()]
    )
    others = {name: variants(name) for name in NAMES}
    rows = [[label, *(others[name][label][0] for name in NAMES)] for label in VARIANTS]
    measure.table("Variants of the step (ms)", ["", *NAMES], rows)

    rows = []
    for name, (times, temporaries) in results.items():
        goals = dict.fromkeys(["PyTorch", "Paddle", "FBGEMM"], 1)
        if name == "adam":
            goals = {"dense optax": 30, "PyTorch": 3, "Paddle": 3, "JAX by hand": 2}
        for key in filter(times.get, goals):
            ratio = times[key] / times["jaxops"]
            rows.append(target(f"{name}, speed over {key}", ratio, at_least=goals[key]))
        rows += [
            target(f"{name}, time at 10M rows", others[name]["10M rows"][1], at_most=1.5),
            target(
                f"{name}, time at ten times the ids", others[name]["163,840 ids"][1], at_most=12
            ),
            target(f"{name}, temporaries over looked-up bytes", temporaries, at_most=3),
        ]
    measure.targets(rows)
