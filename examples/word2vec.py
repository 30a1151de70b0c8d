"""Train skip-gram word vectors with negative sampling, at a cost that follows the batch.

    python examples/word2vec.py [FILE ...]

It trains them with optax's dense Adam, with lazy Adam and with caught-up Adam, on the same batches.
Without files, it reads the source of Python's standard library.
"""

import argparse
import collections
import itertools
import re
import sysconfig
import time
import unicodedata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import jaxops

WIDTH, BATCH, WINDOW, NEGATIVES, RATE = 64, 1024, 4, 4, 0.01
# Each optimizer, and whether its gradients are sparse. The first and last give the same result.
OPTIMIZERS = {
    "dense Adam": (optax.adam(RATE), False),
    "lazy Adam": (jaxops.optim.adam(RATE), True),
    "caught-up Adam": (jaxops.optim.adam(RATE, catch_up=True), True),
}


def loss_fn(params, centres, candidates):
    """Tell a word's true neighbour, the first candidate, from random words."""
    centre = jaxops.embedding(centres, params["centre"])
    context = jaxops.embedding(candidates, params["context"])
    scores = (centre[:, None] * context).sum(-1)
    return (jax.nn.softplus(-scores[:, 0]) + jax.nn.softplus(scores[:, 1:]).sum(-1)).mean()


def read_words(files):
    if not files:
        library = Path(sysconfig.get_path("stdlib"))
        sources = [p for p in sorted(library.rglob("*.py")) if "site-packages" not in p.parts]
        texts = [path.read_text("utf-8", "replace") for path in sources]
    else:
        texts = [read_text(path) for path in files]
    return re.findall(r"[^\W\d_]{2,}", unicodedata.normalize("NFC", " ".join(texts)).lower())


def read_text(path):
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path} as UTF-8 text: {error}") from None


def batches(ids, frequency, rng):
    """Pairs of nearby words, with frequent words thinned out, and negatives for each pair."""
    kept = ids[rng.random(ids.size) < np.sqrt(max(1e-4, 100 / ids.size) / frequency[ids])]
    noise = rng.choice(frequency.size, 2**20, p=frequency**0.75 / (frequency**0.75).sum())
    while True:
        here = rng.integers(0, kept.size, BATCH)
        near = (here + rng.integers(1, WINDOW + 1, BATCH) * rng.choice([-1, 1], BATCH)) % kept.size
        yield kept[here], np.column_stack([kept[near], rng.choice(noise, (BATCH, NEGATIVES))])


def train(name, params, training, steps):
    """The trained parameters, and a description of the time that a step took."""
    opt, sparse = OPTIMIZERS[name]
    step, times = jaxops.make_step(loss_fn, opt, sparse=sparse), []
    state = opt.init(params)
    for _, batch in zip(trange(steps, desc=name), training):
        start = time.perf_counter()
        params, state, _ = jax.block_until_ready(step(params, state, *batch))
        times.append(time.perf_counter() - start)
    kernels = step.lower(params, state, *batch).as_text().count("custom_call @jaxops_")
    cost = f"{1000 * np.median(times):.1f} ms" + f" ({kernels} native kernel calls)" * bool(kernels)
    if name == "caught-up Adam":  # Rows that no recent batch has read still have steps to take.
        params, state = jaxops.optim.catch_up(params, state)
    return params, cost


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path, help="UTF-8 text files")
    parser.add_argument("--steps", type=int, default=3000, help="for each optimizer")
    parser.add_argument(
        "--words", nargs="+", default=["socket", "float", "monday", "thread", "red"]
    )
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    words = read_words(args.files)
    if len(words) < 200:
        raise SystemExit(f"Training needs at least 200 words, but the text has {len(words)}.")
    vocabulary, counts = zip(*collections.Counter(words).most_common())
    number = {word: i for i, word in enumerate(vocabulary)}
    ids, frequency = np.array([number[w] for w in words], np.int32), np.array(counts) / len(words)
    print(f"{len(words):,} words, {len(vocabulary):,} distinct")

    is_held_out = np.arange(ids.size) // 100 % 20 == 0
    held_out = batches(ids[is_held_out], frequency, np.random.default_rng(0))
    held_out = [np.concatenate(x) for x in zip(*itertools.islice(held_out, 16))]

    def untrained():
        centre = jax.random.normal(jax.random.key(0), (len(vocabulary), WIDTH)) / WIDTH
        return {"centre": centre, "context": jnp.zeros_like(centre)}

    results = [f"{'untrained':15} held-out loss {loss_fn(untrained(), *held_out):.4f}"]
    for name in OPTIMIZERS:
        training = batches(ids[~is_held_out], frequency, np.random.default_rng(1))
        params, cost = train(name, untrained(), training, args.steps)
        results.append(f"{name:15} held-out loss {loss_fn(params, *held_out):.4f}, a step {cost}")
    print(*results, sep="\n")

    vectors = np.asarray(params["centre"])[:5000]  # the words frequent enough to be well trained
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    for word in [w for w in args.words if number.get(w, np.inf) < len(vectors)] or vocabulary[:3]:
        nearest = np.argsort(-vectors @ vectors[number[word]])[1:7]
        print(f"{word}: {', '.join(vocabulary[i] for i in nearest)}")


if __name__ == "__main__":
    main()
