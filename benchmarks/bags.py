"""Pooled lookups: 4,096 ragged bags of 20 Zipf ids on average, at many widths."""

import itertools
import statistics

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import measure, peers, step
from benchmarks.measure import target
from benchmarks.sizes import sized
from benchmarks.workload import WIDTH, Workload, height_for, optimizer, trainer, workload

BAGS, LENGTH = sized((4096, 20), tiny=(128, 20))
WIDTHS = sized([4, 12, 24, 50, WIDTH, 72, 100, 200, 300, 512], tiny=[WIDTH])


def by_hand(ids, table, offsets):
    bag = jnp.repeat(jnp.arange(BAGS), jnp.diff(offsets), total_repeat_length=ids.size)
    return jax.ops.segment_sum(table[ids], bag, BAGS, indices_are_sorted=True)


def forward(table, batches, offsets):
    def cycling(fun, convert, wait=lambda x: x):
        ids, rest = itertools.cycle(list(map(convert, batches))), (convert(table), convert(offsets))
        return lambda: wait(fun(next(ids), *rest))

    def ours(backend):
        with jaxops.backend(backend):
            return jax.jit(jaxops.embedding_bag).lower(batches[0], table, offsets).compile()

    calls = {
        "jaxops": cycling(ours("auto"), jnp.asarray, jax.block_until_ready),
        step.PLAIN: cycling(ours("xla"), jnp.asarray, jax.block_until_ready),
        "JAX by hand": cycling(jax.jit(by_hand), jnp.asarray, jax.block_until_ready),
    }
    if torch := measure.peer("torch"):
        bag = torch.nn.functional.embedding_bag
        calls["PyTorch"] = cycling(
            lambda *a: bag(*a, mode="sum", include_last_offset=True), torch.tensor
        )
    expected = [table[batches[0, a:b]].sum(0) for a, b in itertools.pairwise(offsets)]
    for who, call in calls.items():
        np.testing.assert_allclose(call(), expected, atol=1e-4, err_msg=who)
    return measure.race(calls, 0.05, 5)


def adagrad(data):
    contenders = {
        "jaxops": step.with_reader(trainer(optimizer("adagrad"), data)),
        step.PLAIN: step.with_reader(trainer(optimizer("adagrad"), data, backend="xla")),
        "PyTorch": peers.pytorch("adagrad", data),
        "FBGEMM": peers.fbgemm("adagrad", data),
    }
    return step.check_and_race("adagrad", data, contenders)


def views():
    x = np.random.default_rng(0).random(sized((4099, 4093), tiny=(209, 203)), np.float32)
    for label, view in {
        "[::2, 1::3]": lambda x: x[::2, 1::3],
        "[100:3000, ::-1]": lambda x: x[100:3000, ::-1],
        ".transpose()": lambda x: x.transpose(),
        "[5::2].transpose()": lambda x: x[5::2].transpose(),
    }.items():
        t = jaxops.DenseTensor.from_array(x)
        calls = [measure.jitted(lambda t, f=view: f(t).to_array(), t), measure.jitted(view, x)]
        assert np.array_equal(calls[0](), view(x))
        times = measure.race(dict(enumerate(calls)))
        yield target(f"reading the view `{label}`, time over jnp", times[0] / times[1], at_most=1.2)


def bags(width, ids="zipf"):
    table, batches, y, _ = workload(height_for(width), width, BAGS * LENGTH, ids)
    sizes = np.random.default_rng(0).multinomial(BAGS * LENGTH, [1 / BAGS] * BAGS)
    return Workload(
        table, batches, y[:BAGS], np.concatenate([[0], np.cumsum(sizes)], dtype="int32")
    )


def main():
    reads = {}
    for width, ids in zip(WIDTHS, itertools.cycle(["zipf", "uniform"])):
        data = bags(width, ids)
        reads[width, ids] = forward(data.table, data.batches, data.offsets)
    names = list(reads[WIDTH, "zipf"])
    rows = [[*shape, *times.values()] for shape, times in reads.items()]
    measure.table("Bags, forward (ms)", ["Width", "Ids", *names], rows)
    steps = adagrad(bags(WIDTH))
    measure.table("Bags, Adagrad step (ms)", list(steps), [steps.values()])
    goals = []
    if "PyTorch" in names:
        ratios = [times["PyTorch"] / times["jaxops"] for times in reads.values()]
        mean = statistics.geometric_mean(ratios)
        goals = [
            target("forward, least speed over PyTorch", min(ratios), at_least=1),
            target("forward, speed over PyTorch, geometric mean", mean, at_least=1.25),
            target("step, speed over PyTorch", steps["PyTorch"] / steps["jaxops"], at_least=2),
        ]
    measure.targets([*goals, *views()])
