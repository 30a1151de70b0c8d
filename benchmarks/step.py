"""The reference step beside its peers, with each optimizer."""

import functools

from benchmarks import by_hand, measure, oracle, peers
from benchmarks.measure import target
from benchmarks.workload import RATES, dense_trainer, optimizer, trainer, workload

PLAIN = "jaxops without kernels"
# The speed over a peer to reach, at the reference width.
GOALS = {
    "sgd": {"FBGEMM": 2},
    "adagrad": {"FBGEMM": 3},
    "adam": {"PyTorch": 4, "JAX by hand": 3},
}
# glibc then keeps freed memory, so that a large temporary is not faulted in afresh at every step.
KEEP_MEMORY = dict(MALLOC_ARENA_MAX="1", MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**34))


def with_reader(stepper):
    return stepper, lambda: stepper.state[0]


def check_and_race(name, data, contenders, **rounds):
    """The time of each contender, which is a step and a reader of its table, or None."""
    contenders = {who: calls for who, calls in contenders.items() if calls}
    expected = functools.cache(functools.partial(oracle.expected_rows, name, data))
    for who, (step, read) in contenders.items():
        is_adam = name == "adam"
        quirks = dict(
            dense=is_adam and who == "dense optax", steps_ahead=is_adam and who == "Paddle"
        )
        oracle.check(who, step, read, data.table, expected(**quirks))
    return measure.race({who: step for who, (step, _) in contenders.items()}, **rounds)


def best_by_hand():
    data = workload()
    forms = {form: with_reader(by_hand.adam(form, data)) for form in by_hand.FORMS}
    times = check_and_race("adam", data, forms)
    measure.table("Adam by hand (ms)", [form.__name__ for form in times], [times.values()])
    return min(times, key=times.get)


def compare(name, form):
    data = workload()
    contenders = {
        "jaxops": with_reader(trainer(optimizer(name), data)),
        PLAIN: with_reader(trainer(optimizer(name), data, backend="xla")),
        "PyTorch": peers.pytorch(name, data),
        "FBGEMM": peers.fbgemm(name, data),
        "Paddle": peers.paddle(name, data),
        "JAX by hand": name == "adam" and with_reader(by_hand.adam(form, data)),
        "dense optax": name == "adam" and with_reader(dense_trainer(name, data)),
    }
    return check_and_race(name, data, contenders, rounds=5)


def beside_dense_optax():
    data = workload()
    steps = {"jaxops": trainer(optimizer("adam"), data), "dense optax": dense_trainer("adam", data)}
    return measure.race(steps, rounds=4)


def main():
    form, goals = best_by_hand(), []
    results = {name: compare(name, form) for name in RATES}
    everyone = dict.fromkeys(who for times in results.values() for who in times)
    rows = [[who, *(times.get(who) for times in results.values())] for who in everyone]
    measure.table("Step (ms)", ["", *results], rows)
    for name, times in results.items():
        for who in filter(times.get, GOALS[name]):
            ratio = times[who] / times["jaxops"]
            goals.append(target(f"{name}, speed over {who}", ratio, at_least=GOALS[name][who]))
    ratio = results["adam"]["JAX by hand"] / results["adam"][PLAIN]
    goals.append(target("adam without kernels, speed over by hand", ratio, at_least=1))
    kept = measure.in_fresh_process(beside_dense_optax, environment=KEEP_MEMORY)
    measure.table("Adam without page faults (ms)", list(kept), [kept.values()])
    measure.targets(goals)
