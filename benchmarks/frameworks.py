"""Unchanged models, each entry point, and chains of transformations, on the reference step."""

import equinox as eqx
import flax.linen as nn
import jax
import optax

import jaxops
from benchmarks import entry_points, measure, step
from benchmarks.measure import target
from benchmarks.workload import RATES, lookup_loss, optimizer, squared_error, trainer, workload
from jaxops import optim


def flax_loss(table, ids, y):
    return squared_error(nn.Embed(*table.shape).apply({"params": {"embedding": table}}, ids), y)


def equinox_loss(table, ids, y):
    return squared_error(jax.vmap(eqx.nn.Embedding(weight=table))(ids), y)


def layers(data):
    losses = {"jaxops": lookup_loss, "Flax": flax_loss, "Equinox": equinox_loss}
    steps = {
        who: step.with_reader(trainer(optimizer("adam"), data, x)) for who, x in losses.items()
    }
    times = step.check_and_race("adam", data, steps)
    for who in ("Flax", "Equinox"):
        yield target(
            f"{who}, time over jaxops.embedding", times[who] / times["jaxops"], at_most=1.15
        )


def entries(data):
    steps = {who: make(optimizer("adam"), data) for who, make in entry_points.STEPS.items()}
    times = step.check_and_race("adam", data, steps)
    plain = times.pop("plain")
    for who, time in times.items():
        yield target(f"{who}, time over the plain step", time / plain, at_most=1.1)


def chains(data):
    adamw = optim.adamw(RATES["adam"])
    both = [adamw, optax.chain(optim.clip_by_global_norm(1.0), adamw)]
    times = measure.race(dict(enumerate(trainer(opt, data) for opt in both)))
    yield target("AdamW, time with clipping over without", times[1] / times[0], at_most=1.25)

    like = jax.eval_shape(jaxops.grad(lookup_loss), data.table, data.batches[0], data.y)
    steps = [trainer(optim.accumulate(opt, 4, like=like), data) for opt in both]
    times = measure.race({i: lambda x=x: [x() for _ in range(4)] for i, x in enumerate(steps)})
    yield target("  accumulating over four steps", times[1] / times[0], at_most=1.25)
    yield target(
        "  its temporaries, in tables", steps[1].temp_bytes / data.table.nbytes, at_most=0.5
    )


def main():
    data = workload()
    measure.targets([*layers(data), *entries(data), *chains(data)])
