"""The Adam step beside its peers, over widths, batch sizes and distributions of ids."""

import statistics

from benchmarks import by_hand, measure, peers
from benchmarks.measure import target
from benchmarks.sizes import sized
from benchmarks.step import check_and_race, with_reader
from benchmarks.workload import height_for, optimizer, trainer, workload

# The width, the number of ids, and their distribution.
SHAPES = [
    (4, 160_000, "zipf"),
    (12, 512, "uniform"),
    (24, 40_000, "uniform"),
    (50, 4_096, "zipf"),
    (64, 16_384, "zipf"),
    (80, 160_000, "zipf"),
    (100, 16_384, "uniform"),
    (200, 2_048, "zipf"),
    (300, 8_192, "zipf"),
    (512, 4_096, "uniform"),
]
SHAPES = sized(SHAPES, tiny=[(12, 512, "uniform")])


def compare(width, count, ids):
    """The times, with the fastest form by hand, and our temporaries over the looked-up bytes."""
    data = workload(height_for(width), width, count, ids)
    ours = trainer(optimizer("adam"), data)
    contenders = {"jaxops": with_reader(ours), "PyTorch": peers.pytorch("adam", data)}
    contenders |= {form: with_reader(by_hand.adam(form, data)) for form in by_hand.FORMS}
    times = check_and_race("adam", data, contenders, seconds=0.06, rounds=4)
    times["JAX by hand"] = min(times.pop(form) for form in by_hand.FORMS)
    return times, ours.temp_bytes / data.y.nbytes


def main():
    results = {shape: compare(*shape) for shape in SHAPES}
    names = list(results[SHAPES[0]][0])
    rows = [[*shape, *times.values(), temp] for shape, (times, temp) in results.items()]
    measure.table("Adam step (ms)", ["Width", "Ids", "", *names, "Temporaries"], rows)
    goals = []
    for who, goal in {"PyTorch": 4.5, "JAX by hand": 3}.items():
        if who in names:
            ratios = [times[who] / times["jaxops"] for times, _ in results.values()]
            mean = statistics.geometric_mean(ratios)
            goals.append(target(f"speed over {who}, geometric mean", mean, at_least=goal))
            if who == "PyTorch":
                goals.append(target(f"least speed over {who}", min(ratios), at_least=2))
    most = max(temp for _, temp in results.values())
    measure.targets([*goals, target("most temporaries over looked-up bytes", most, at_most=1.25)])
