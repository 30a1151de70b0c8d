"""Train skip-gram word vectors with negative sampling, at a cost that follows the batch.

    python examples/word2vec.py [FILE ...]

Without files, it reads the source of Python's standard library.
"""

import argparse
import collections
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


def loss_fn(params, centres, candidates):
    """Tell a word's true neighbour, the first candidate, from random words."""
    centre = jaxops.embedding(centres, params["centre"])
    context = jaxops.embedding(candidates, params["context"])
    scores = (centre[:, None] * context).sum(-1)
    return (jax.nn.softplus(-scores[:, 0]) + jax.nn.softplus(scores[:, 1:]).sum(-1)).mean()


def make_step(value_and_grad, opt):
    def step(params, state, batch):
        loss, grads = value_and_grad(loss_fn)(params, *batch)
        updates, state = opt.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    # Donation lets XLA update the tables in place.
    return jax.jit(step, donate_argnums=(0, 1))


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


def step_time(value_and_grad, opt, params, batch):
    step, times = make_step(value_and_grad, opt), []
    params, state = jax.tree.map(jnp.copy, params), opt.init(params)
    for _ in range(20):
        start = time.perf_counter()
        params, state, _ = jax.block_until_ready(step(params, state, batch))
        times.append(time.perf_counter() - start)
    kernels = step.lower(params, state, batch).as_text().count("custom_call @jaxops_")
    return f"{1000 * np.median(times):.1f} ms" + f" ({kernels} native kernel calls)" * bool(kernels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path, help="UTF-8 text files")
    parser.add_argument("--steps", type=int, default=8000)
    parser.add_argument(
        "--words", nargs="+", default=["socket", "float", "monday", "thread", "red"]
    )
    args = parser.parse_args()

    words = read_words(args.files)
    if len(words) < 200:
        raise SystemExit(f"Training needs at least 200 words, but the text has {len(words)}.")
    vocabulary, counts = zip(*collections.Counter(words).most_common())
    number = {word: i for i, word in enumerate(vocabulary)}
    ids, frequency = np.array([number[w] for w in words], np.int32), np.array(counts) / len(words)
    print(f"{len(words):,} words, {len(vocabulary):,} distinct")

    rng = np.random.default_rng(0)
    is_held_out = np.arange(ids.size) // 100 % 20 == 0
    training = batches(ids[~is_held_out], frequency, rng)
    held_out = next(batches(ids[is_held_out], frequency, rng))
    start = jax.random.normal(jax.random.key(0), (len(vocabulary), WIDTH)) / WIDTH
    params = {"centre": start, "context": jnp.zeros_like(start)}

    opt = jaxops.optim.adam(RATE)
    state, step = opt.init(params), make_step(jaxops.value_and_grad, opt)
    for i in (bar := trange(args.steps + 1)):
        if i % max(1, args.steps // 5) == 0:
            bar.write(f"step {i:5}: held-out loss {jax.jit(loss_fn)(params, *held_out):.3f}")
        params, state, _ = step(params, state, next(training))

    vectors = np.asarray(params["centre"])[:5000]  # the words frequent enough to be well trained
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    for word in [w for w in args.words if number.get(w, np.inf) < len(vectors)] or vocabulary[:3]:
        nearest = np.argsort(-vectors @ vectors[number[word]])[1:7]
        print(f"{word}: {', '.join(vocabulary[i] for i in nearest)}")

    sparse = step_time(jaxops.value_and_grad, opt, params, held_out)
    dense = step_time(jax.value_and_grad, optax.adam(RATE), params, held_out)
    print(f"a step takes {sparse} with jaxops, and {dense} with dense optax")


if __name__ == "__main__":
    main()
