"""Whole models, from ``init`` to the last ``catch_up``, beside optax, PyTorch and their floors.

The floor is the same model under optax, with tables of 256 rows. Starts and whole runs are timed in
fresh processes. Steps are raced in one process, so that a slow spell falls on every contender.
"""

import importlib
import itertools

from benchmarks import measure, runs
from benchmarks.measure import target
from benchmarks.models import FLOOR_ROWS
from benchmarks.runs import CAUGHT_UP, LAZY, OPTAX
from benchmarks.sizes import sized

MODELS = ["sasrec", "clicks", "hash_grid", "transe"]
FLOOR, PYTORCH = "floor", "PyTorch, sparse"
STEPS, REPEATS = sized((200, 3), tiny=(8, 1))


def make_run(model, contender):
    problem = importlib.import_module(f"benchmarks.models.{model}").problem
    if contender == PYTORCH:
        in_pytorch = importlib.import_module("benchmarks.models.in_pytorch")
        return in_pytorch.Run(model, itertools.cycle(problem().batches))
    return (
        runs.Run(problem(FLOOR_ROWS), OPTAX)
        if contender == FLOOR
        else runs.Run(problem(), contender)
    )


def whole_run(model, contender, steps):
    return runs.timed(make_run(model, contender), steps)


def raced_steps(model, contenders):
    made = {name: make_run(model, name) for name in contenders}
    return measure.race(made, seconds=0.3)


def main():
    contenders = [OPTAX, LAZY, CAUGHT_UP, *([PYTORCH] if measure.peer("torch") else [])]
    rows, goals = [], []
    for model in MODELS:
        whole = {x: measure.in_fresh_process(whole_run, model, x, STEPS) for x in contenders}
        starts = {x: whole[x]["start"] for x in contenders}
        for _, name in itertools.product(range(REPEATS - 1), contenders):
            starts[name] = min(
                starts[name], measure.in_fresh_process(whole_run, model, name, 2)["start"]
            )
        steps = measure.in_fresh_process(raced_steps, model, [*contenders, FLOOR])
        assert abs(whole[CAUGHT_UP]["loss"] / whole[OPTAX]["loss"] - 1) < 0.1, whole
        rows += [[model, x, starts[x], steps[x], whole[x]["whole"]] for x in contenders]
        rows.append([model, FLOOR, None, steps[FLOOR], None])
        for name in (LAZY, CAUGHT_UP):
            label = f"{model}, {name}"
            goals.append(
                target(f"{label}: start over optax's", starts[name] / starts[OPTAX], at_most=1.5)
            )
            if model == "hash_grid":
                goals.append(
                    target(
                        f"{label}: optax's step over ours", steps[OPTAX] / steps[name], at_least=5
                    )
                )
            elif model != "transe":
                goals.append(
                    target(
                        f"{label}: step over the floor's", steps[name] / steps[FLOOR], at_most=1.5
                    )
                )
            if PYTORCH in steps:
                goals.append(
                    target(f"{label}: step over PyTorch's", steps[name] / steps[PYTORCH], at_most=1)
                )
    measure.table(
        "Whole runs", ["Model", "", "Start (s)", "Step (ms)", f"{STEPS} steps in all (s)"], rows
    )
    measure.targets(goals)
