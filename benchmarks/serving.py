"""Row-quantized tables: the bags of `bags` in 8 and 4 bits."""

import itertools
import statistics

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import measure
from benchmarks.bags import WIDTHS, bags
from benchmarks.measure import target


def pytorch_bags(torch, bits, table, batches, offsets):
    name = {8: "embedding_bag_byte", 4: "embedding_bag_4bit"}[bits]
    packed = getattr(torch.ops.quantized, f"{name}_prepack")(torch.from_numpy(table))
    bag = getattr(torch.ops.quantized, f"{name}_rowwise_offsets").default
    ids, offsets = itertools.cycle(torch.tensor(batches)), torch.tensor(offsets)
    return lambda: bag(packed, next(ids), offsets, include_last_offset=True)


def forward(bits, table, batches, offsets):
    quantized = jaxops.quantize_rows(table, bits=bits)
    ids = itertools.cycle(list(map(jnp.asarray, batches)))
    bag, placed = jax.jit(jaxops.embedding_bag), jnp.asarray(offsets)
    calls = {"jaxops": lambda: bag(next(ids), quantized, placed).block_until_ready()}
    if torch := measure.peer("torch"):
        calls["PyTorch"] = pytorch_bags(torch, bits, table, batches, offsets)
    expected = np.add.reduceat(table[batches[0]], offsets[:-1])
    for who, call in calls.items():
        error = np.linalg.norm(np.asarray(call()) - expected) / np.linalg.norm(expected)
        assert error < 2.5 / 2**bits, who
    return measure.race(calls, 0.05, 5)


def main():
    rows, goals = {8: [], 4: []}, []
    for width, ids in zip(WIDTHS, itertools.cycle(["zipf", "uniform"])):
        data = bags(width, ids)
        for bits in rows:
            times = forward(bits, data.table, data.batches, data.offsets)
            rows[bits].append([width, ids, *times.values()])
    for bits, found in rows.items():
        measure.table(f"Bags in {bits} bits, forward (ms)", ["Width", "Ids", *times], found)
        if "PyTorch" in times:
            ratios = [theirs / ours for *_, ours, theirs in found]
            mean = statistics.geometric_mean(ratios)
            name = f"{bits} bits, least speed over PyTorch (geometric mean {mean:.2f})"
            goals.append(target(name, min(ratios), at_least=1))
    measure.targets(goals)
