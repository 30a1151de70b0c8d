"""Pooled lookups: 4,096 ragged bags of 20 Zipf ids on average, into 1,000,000 x 64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import measure, peers, step
from benchmarks.measure import target
from benchmarks.workload import Workload, optimizer, trainer, workload

BAGS, LENGTH = 4096, 20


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
    if layer := peers.fbgemm_layer("sgd", [table]):
        calls["FBGEMM"] = cycling(
            lambda ids, _, offsets: layer(ids, offsets).detach(), torch.tensor
        )
    expected = [table[batches[0, a:b]].sum(0) for a, b in itertools.pairwise(offsets)]
    for who, call in calls.items():
        np.testing.assert_allclose(call(), expected, atol=1e-4, err_msg=who)
    return measure.race(calls)


def adagrad(data):
    contenders = {
        "jaxops": step.with_reader(trainer(optimizer("adagrad"), data)),
        step.PLAIN: step.with_reader(trainer(optimizer("adagrad"), data, backend="xla")),
        "PyTorch": peers.pytorch("adagrad", data),
        "FBGEMM": peers.fbgemm("adagrad", data),
    }
    return step.check_and_race("adagrad", data, contenders)


def views():
    x = np.random.default_rng(0).random((4099, 4093), np.float32)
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


def main():
    table, batches, y, _ = workload(count=BAGS * LENGTH)
    sizes = np.random.default_rng(0).multinomial(BAGS * LENGTH, [1 / BAGS] * BAGS)
    offsets = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int32)
    reads = forward(table, batches, offsets)
    steps = adagrad(Workload(table, batches, y[:BAGS], offsets))
    rows = [[who, reads[who], steps.get(who)] for who in reads]
    measure.table("Bags (ms)", ["", "Forward", "Adagrad step"], rows)
    goals = []
    if "PyTorch" in reads:
        for name, times, goal in [("forward", reads, 1), ("step", steps, 2)]:
            ratio = times["PyTorch"] / times["jaxops"]
            goals.append(target(f"{name}, speed over PyTorch", ratio, at_least=goal))
    measure.targets([*goals, *views()])
