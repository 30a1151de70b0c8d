"""TransE on a knowledge graph, with filtered MRR and Hits@10 on its whole test set.

The folder must have train.txt, valid.txt and test.txt. Each line is a head, a relation and a tail,
separated by tabs, as in WN18RR and FB15k-237. The defaults were tuned on WN18RR's validation set.
"""

import argparse
import collections
import re
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops

SPLITS = ("train", "valid", "test")
WIDTH, BATCH, RATE, PENALTY, EPOCHS = 256, 512, 0.01, 1e-3, 24
# A batch shares some random negatives. Each triple also gets a few hard ones, from near its head.
SHARED_NEGATIVES, NEARBY_NEGATIVES, WALK_LENGTH = 256, 4, 3


def unquoted(name):
    """A spreadsheet may quote the names in one file and not in the others."""
    return name[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', name) else name


def read_triples(path):
    """An array of strings with a row of three for each line that is not blank."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    triples = {
        n: [unquoted(x.strip()) for x in line.strip().split("\t")]
        for n, line in enumerate(lines, 1)
        if line.strip()
    }
    for number, fields in triples.items():
        if len(fields) != 3 or not all(fields):
            raise ValueError(
                f"{path}, line {number}: expected a head, a relation and a tail, separated by "
                f"tabs, got {lines[number - 1]!r}"
            )
    if not triples:
        raise ValueError(f"{path} has no triples")
    return np.array(list(triples.values()), object)


def load(folder):
    """The numbers of entities and of relations, and each split as rows of (head, relation, tail).

    Each triple also stands reversed, under a relation of its own, so that only tails are predicted.
    """
    texts = [read_triples(Path(folder, f"{name}.txt")) for name in SPLITS]
    every = np.concatenate(texts)
    entities, relations = (
        jaxops.Vocabulary.from_ids(list(dict.fromkeys(names.flat)))
        for names in (every[:, ::2], every[:, 1])
    )
    splits = {}
    for name, text in zip(SPLITS, texts):
        (heads, tails), kinds = entities.lookup(text[:, ::2]).T, relations.lookup(text[:, 1])
        both = [heads, kinds, tails], [tails, kinds + len(relations), heads]
        splits[name] = np.concatenate(both, 1).T
    return len(entities), 2 * len(relations), splits


def init(key, entities, relations):
    keys = jax.random.split(key)
    return {
        "entities": 0.05 * jax.random.normal(keys[0], (entities, WIDTH)),
        "relations": 0.05 * jax.random.normal(keys[1], (relations, WIDTH)),
    }


def distances(queries, candidates):
    """The L2 distance from each query to each candidate."""
    squares = (queries**2).sum(1)[:, None] - 2 * queries @ candidates.T + (candidates**2).sum(1)
    return jnp.sqrt(jnp.maximum(squares, 1e-6))


def loss_fn(params, triples, shared, nearby):
    """A softmax over the true tail and the negatives, and a penalty on the rows that were read."""
    heads, tails = params["entities"][triples[:, 0]], params["entities"][triples[:, 2]]
    queries = heads + params["relations"][triples[:, 1]]
    true = jnp.sqrt(((queries - tails) ** 2).sum(-1) + 1e-6)
    near = jnp.sqrt(((queries[:, None] - params["entities"][nearby]) ** 2).sum(-1) + 1e-6)
    near = jnp.where(nearby == triples[:, 2:], jnp.inf, near)
    logits = -jnp.column_stack([true, near, distances(queries, params["entities"][shared])])
    return (jax.nn.logsumexp(logits, 1) + true + PENALTY * (heads**2 + tails**2).sum(-1)).mean()


def batches(triples, entities, epochs):
    """Shuffled triples, the negatives they share, and where random walks from their heads end."""
    rng, size = np.random.default_rng(0), min(BATCH, len(triples))
    neighbours = triples[np.argsort(triples[:, 0]), 2]
    degrees = np.bincount(triples[:, 0], minlength=entities)
    firsts = degrees.cumsum() - degrees
    for _ in range(epochs):
        shuffled = rng.permutation(triples)
        nearby = shuffled[:, :1].repeat(NEARBY_NEGATIVES, 1)
        for _ in range(WALK_LENGTH):
            nearby = neighbours[firsts[nearby] + rng.integers(degrees[nearby])]
        for start in range(0, len(triples) - size + 1, size):
            shared = rng.integers(0, entities, SHARED_NEGATIVES, np.int32)
            yield shuffled[start : start + size], shared, nearby[start : start + size]


def schedule(triples, epochs):
    return optax.linear_schedule(RATE, 0, epochs * max(len(triples) // BATCH, 1))


def train(triples, entities, relations, epochs, adam=jaxops.optim.adam, make_step=jaxops.make_step):
    params, opt = init(jax.random.key(0), entities, relations), adam(schedule(triples, epochs))
    state, step = opt.init(params), make_step(loss_fn, opt)
    for batch in batches(triples, entities, epochs):
        params, state, loss = step(params, state, *batch)
    return params, loss


def evaluate(params, splits, split):
    """Filtered MRR and Hits@10: the other true tails of a query, in any split, do not count."""
    known = collections.defaultdict(list)
    for head, relation, tail in np.concatenate(list(splits.values())).tolist():
        known[head, relation].append(tail)

    @jax.jit
    def to_all(params, heads, relations):
        queries = params["entities"][heads] + params["relations"][relations]
        return distances(queries, params["entities"])

    ranks = []
    for start in range(0, len(splits[split]), 512):
        heads, relations, tails = splits[split][start : start + 512].T
        for row, head, relation, tail in zip(
            np.array(to_all(params, heads, relations)), heads, relations, tails
        ):
            own = row[tail]
            row[known[head, relation]] = np.inf
            # A tie counts as half, and NaN as last.
            ranks.append(1 + np.count_nonzero(~(row >= own)) + np.count_nonzero(row == own) / 2)
    return np.mean(1 / np.array(ranks)), np.mean(np.array(ranks) <= 10)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--split", choices=SPLITS[1:], default="test", help="the split to report")
    args, began = parser.parse_args(argv), time.perf_counter()
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {args.epochs}")
    try:
        entities, relations, splits = load(args.folder)
    except ValueError as error:
        parser.error(str(error))
    print(f"{entities:,} entities and {len(splits['train']) // 2:,} training triples")

    params, loss = train(splits["train"], entities, relations, args.epochs)
    print(f"Last loss {loss:.3f}, after {time.perf_counter() - began:.0f} s")

    mrr, hits = evaluate(params, splits, args.split)
    seconds = time.perf_counter() - began
    print(
        f"Filtered MRR {mrr:.3f} and Hits@10 {hits:.3f} on {args.split}.txt, after {seconds:.0f} s"
    )
    return mrr, hits


if __name__ == "__main__":
    main()
