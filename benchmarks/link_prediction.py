"""The time in which TransE reaches a published quality on WN18RR. Set WN18RR to its folder."""

import time

import jax
import optax

from benchmarks import measure, runs
from benchmarks.models.transe import FOLDER
from benchmarks.sizes import sized
from examples import transe

# Each contender trains for the fewest of these epochs that reach the quality on the validation set.
EPOCHS, MRR, HITS = sized((12, 18, 24), tiny=(1,)), 0.22, 0.5


def in_pytorch(triples, entities, relations, epochs):
    from benchmarks.models.in_pytorch import Run

    run = Run("transe", transe.batches(triples, entities, epochs))
    steps = epochs * (len(triples) // transe.BATCH)
    for step in range(steps):
        run.optimizers[0].param_groups[0]["lr"] = transe.RATE * (1 - step / steps)
        run()
    return {name: layer.weight.detach().numpy() for name, layer in run.model.named_children()}


TRAINERS = {
    runs.LAZY: lambda *args: transe.train(*args)[0],
    runs.OPTAX: lambda *args: transe.train(*args, optax.adam, runs.optax_step)[0],
    "PyTorch, sparse": in_pytorch,
}


def trained(contender, epochs):
    """The seconds that training took, and the MRR and Hits@10 on the two splits."""
    entities, relations, splits = transe.load(FOLDER)
    start = time.perf_counter()
    params = jax.block_until_ready(
        TRAINERS[contender](splits["train"], entities, relations, epochs)
    )
    seconds = time.perf_counter() - start
    return seconds, *(transe.evaluate(params, splits, split) for split in ("valid", "test"))


def main():
    if not FOLDER:
        print("Set WN18RR to the folder of that data set.")
        return
    rows = []
    for contender in list(TRAINERS)[: None if measure.peer("torch") else -1]:
        for epochs in EPOCHS:
            seconds, valid, test = measure.in_fresh_process(trained, contender, epochs)
            if valid[0] >= MRR and valid[1] >= HITS:
                break
        rows.append([contender, epochs, seconds, *valid, *test])
    header = [
        "",
        "Epochs",
        "Training (s)",
        "MRR, valid",
        "Hits@10, valid",
        "MRR, test",
        "Hits@10, test",
    ]
    measure.table("TransE on WN18RR", header, rows)
