"""Predict clicks on a stream of 64-bit ids that come and go, and ship only what changes.

    python examples/stream.py

A vocabulary gives rows to ids, and evicts the idlest when it is full. It is compared with a hashed
table of the same size. Checkpoints are deltas, from which the run resumes halfway. A server keeps
an 8-bit copy current in the same way. The stream is generated, so nothing is downloaded.
"""

import argparse
import pickle
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import jaxops

CAPACITY, WIDTH, BATCH, LONGEST = 100_000, 32, 256, 12
SLOTS = BATCH * (1 + LONGEST)  # The most ids that a batch can have.
NEW_ITEMS_PER_STEP, STEPS_PER_DELTA = 60, 100
OPT = jaxops.optim.with_owners(jaxops.optim.adam(0.01), {"table": jax.nn.initializers.zeros})
# What the model has to learn: each item's appeal, and what having seen it says of a user.
APPEAL, SIGNAL = np.random.default_rng(0).normal(size=(2, 2**20))


def clicks(step, seed=0):
    """Each example's item, then each one's history, and the labels. New items are the popular."""
    rng = np.random.default_rng([step, seed])
    lengths = np.concatenate([np.ones(BATCH, int), rng.integers(1, LONGEST + 1, BATCH)])
    ages = rng.lognormal(8, 1.2, lengths.sum()).astype(int)
    items = (step * NEW_ITEMS_PER_STEP - ages) % APPEAL.size
    starts = lengths.cumsum() - lengths
    signal = np.add.reduceat(SIGNAL[items], starts) / np.sqrt(lengths)
    logits = 1.5 * APPEAL[items[:BATCH]] + signal[BATCH:]
    labels = rng.random(BATCH) < 1 / (1 + np.exp(-logits))
    ids = items.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return np.split(ids, starts[1:]), labels.astype(np.float32)


def init(height):
    hidden, out = jax.random.split(jax.random.key(0))
    params = {
        "table": jnp.zeros((height, WIDTH)),
        "hidden": jax.random.normal(hidden, (2 * WIDTH, 32)) / 8,
        "out": jax.random.normal(out, (32,)) / 8,
    }
    return params, OPT.init(params)


@jax.jit
def loss_fn(params, rows, labels):
    item, history = jnp.split(jaxops.embedding_bag(rows, params["table"], mode="sqrtn"), 2)
    logits = jax.nn.gelu(jnp.hstack([item, history]) @ params["hidden"]) @ params["out"]
    return optax.sigmoid_binary_cross_entropy(logits, labels).mean()


train = jaxops.make_step(loss_fn, OPT)


@jax.jit(donate_argnums=(0, 1))
def reset_and_train(params, state, rows, claims, labels):
    return train(*jaxops.optim.reset_rows(OPT, params, state, {"table": claims}), rows, labels)


def hashed_rows(sequences):
    rows = jaxops.hash_ids(np.concatenate(sequences), CAPACITY)
    ends = np.cumsum([len(x) for x in sequences])
    return jaxops.DenseTensor.from_sequences(np.split(np.asarray(rows), ends[:-1]), capacity=SLOTS)


def held_out_loss(params, to_rows, step):
    """On other users, who see the items that are popular at that step."""
    batches = [clicks(step, seed) for seed in range(1, 17)]
    return np.mean([loss_fn(params, to_rows(sequences), labels) for sequences, labels in batches])


def looking_up(vocabulary):
    return lambda sequences: vocabulary.lookup_sequences(sequences, capacity=SLOTS)


class Chain:
    """A folder with one whole tree, and a delta for each later version of it."""

    def __init__(self, folder, base):
        self.folder, self.since, self.deltas = folder, jaxops.fingerprint(base), []
        folder.mkdir()
        self.base_bytes = (folder / "base.pickle").write_bytes(pickle.dumps(base))

    def append(self, tree):
        """Write what changed, and return the size of the file."""
        delta, self.since = jaxops.changed_rows(tree, self.since, return_fingerprint=True)
        self.deltas.append(self.folder / f"{len(self.deltas)}.npz")
        np.savez(self.deltas[-1], **delta)
        return self.deltas[-1].stat().st_size

    def read(self, tree=None, deltas=slice(None)):
        """``tree``, or else the base, after some of the deltas."""
        tree = tree or pickle.loads((self.folder / "base.pickle").read_bytes())
        for path in self.deltas[deltas]:
            with np.load(path) as delta:
                tree = jaxops.apply_delta(tree, delta, donate=True)
        return tree


class Report(NamedTuple):
    """Where things stood when one delta was written."""

    step: int
    hashed_loss: float
    vocabulary_loss: float
    served_loss: float
    rows_in_use: int
    checkpoint_bytes: int
    serving_bytes: int


def run(steps, folder):
    """A report for each delta, and the sizes of a whole checkpoint and of a whole served model."""

    def checkpoint():
        return params, state, vocabulary.to_arrays()

    def quantized():
        known = jaxops.optim.trained_vocabularies(state, {"table": vocabulary})["table"]
        return params | {"table": jaxops.quantize_rows(params["table"])}, known.to_arrays()

    vocabulary = jaxops.Vocabulary(CAPACITY)
    (params, state), hashed = init(vocabulary.height), init(CAPACITY)
    checkpoints = Chain(folder / "checkpoints", checkpoint())
    releases = Chain(folder / "releases", quantized())
    served, reports = releases.read(), []
    for step in trange(1, steps + 1):
        sequences, labels = clicks(step)
        *hashed, _ = train(*hashed, hashed_rows(sequences), labels)
        rows, claims = vocabulary.claim_sequences(sequences, capacity=SLOTS)
        params, state, _ = reset_and_train(params, state, rows, claims, labels)
        if step % STEPS_PER_DELTA:
            continue

        sizes = checkpoints.append(checkpoint()), releases.append(quantized())
        served = releases.read(served, deltas=slice(-1, None))
        losses = (
            held_out_loss(hashed[0], hashed_rows, step),
            held_out_loss(params, looking_up(vocabulary), step),
            held_out_loss(served[0], looking_up(jaxops.Vocabulary.from_arrays(served[1])), step),
        )
        reports.append(Report(step, *losses, len(vocabulary), *sizes))
        if len(reports) == steps // STEPS_PER_DELTA // 2:  # As if the machine had been lost.
            params, state, arrays = checkpoints.read()
            vocabulary = jaxops.Vocabulary.from_arrays(arrays)
    return reports, checkpoints.base_bytes, releases.base_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=4000)
    args = parser.parse_args()
    if args.steps < 2 * STEPS_PER_DELTA:
        parser.error(f"--steps must be at least {2 * STEPS_PER_DELTA}")
    with tempfile.TemporaryDirectory() as folder:
        reports, checkpoint, release = run(args.steps, Path(folder))

    half = len(reports) // 2
    mean = Report(*np.mean(reports[half:], axis=0))
    print(f"Resumed at step {reports[half - 1].step} from a base and {half} deltas. Since then:")
    print(f"held-out loss {mean.hashed_loss:.4f} with {CAPACITY:,} hashed rows")
    print(f"held-out loss {mean.vocabulary_loss:.4f} with a vocabulary of as many")
    print(f"held-out loss {mean.served_loss:.4f} with its 8-bit copy on the server")
    print(f"a checkpoint's delta has {mean.checkpoint_bytes:,.0f} of its {checkpoint:,} bytes")
    print(f"a release's delta has {mean.serving_bytes:,.0f} of its {release:,} bytes")


if __name__ == "__main__":
    main()
