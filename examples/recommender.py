"""Train an ordinary Flax recommender twice: with dense optax, and with jaxops.

    python examples/recommender.py [RATINGS.csv --user COLUMN --item COLUMN --rating COLUMN]

The file's header names its columns, in any letter case, and commas, semicolons or tabs separate
them. `--decimal ,` reads ratings like 3,5, and `--skiprows N` passes over the lines above the
header. For a file with no header, such as MovieLens's u.data, name all its columns in order:
`--names user,item,rating,time`. Without a file, it generates ratings.
"""

import argparse
import csv
import itertools
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from tqdm import trange

import jaxops

BATCH, RATE = 2048, 0.02
HEADER_HELP = (
    "If the file has no header, name all its columns, as in --names user,item,rating,time. "
    "If a title is above the header, give the number of its lines with --skiprows."
)


class Recommender(nn.Module):
    """This model knows nothing of jaxops."""

    users: int
    items: int

    @nn.compact
    def __call__(self, user, item):
        small = nn.initializers.normal(0.01)
        taste = nn.Embed(self.users, 32, embedding_init=small)(user)
        traits = nn.Embed(self.items, 32, embedding_init=small)(item)
        bias = nn.Embed(self.items, 1, embedding_init=small)(item)
        hidden = nn.relu(nn.Dense(64)(jnp.concatenate([taste, traits, taste * traits], -1)))
        return (nn.Dense(1)(hidden) + bias)[:, 0]


def train(model, training, held_out, steps, *, sparse):
    """The held-out loss before and after, and the milliseconds that a step takes."""
    if sparse:
        grad = jaxops.grad  # the first changed line
        opt = jaxops.optim.adagrad(RATE, 1e-6)  # the second
    else:
        grad = jax.grad
        opt = optax.adagrad(RATE, 1e-6)

    @jax.jit
    def loss_fn(params, user, item, rating):
        return jnp.mean((model.apply(params, user, item) - rating) ** 2)

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, batch):
        updates, state = opt.update(grad(loss_fn)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    params = model.init(jax.random.key(0), *held_out[:2])
    state, before = opt.init(params), float(loss_fn(params, *held_out))
    rng, times = np.random.default_rng(0), []
    for _ in trange(steps, leave=False):
        chosen = rng.integers(0, len(training[0]), BATCH)
        batch, start = [column[chosen] for column in training], time.perf_counter()
        params, state = jax.block_until_ready(step(params, state, batch))
        times.append(time.perf_counter() - start)
    return before, float(loss_fn(params, *held_out)), 1000 * np.median(times)


def generate(users=300_000, items=100_000, count=2_000_000):
    rng = np.random.default_rng(0)
    user, item = (rng.zipf(1.2, count) % n for n in (users, items))
    rating = 3 + rng.normal(0, 0.7, users)[user] + rng.normal(0, 0.7, items)[item]
    return user, item, rating + rng.normal(0, 0.3, count)


def find_column(path, header, name):
    """The column of that name, or else the only one that differs from it in letter case."""
    found = [name] if name in header else [x for x in header if x.casefold() == name.casefold()]
    if len(found) != 1:
        raise SystemExit(
            f"{path} has no column {name!r}; it has {header}. "
            f"Name the columns with --user, --item and --rating. {HEADER_HELP}"
        )
    if header.count(found[0]) > 1:
        raise SystemExit(f"{path} has two columns named {found[0]!r}. Rename one.")
    return found[0]


def read(path, columns, decimal=".", skiprows=0, names=None):
    try:
        # pandas takes the separator from the first line that it does not skip, even a blank one.
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            lines = itertools.islice(file, skiprows, None)
            skiprows += len(list(itertools.takewhile(str.isspace, lines)))
        frame = pd.read_csv(
            path,
            sep=None,
            engine="python",
            encoding="utf-8-sig",
            skiprows=skiprows,
            header=None,  # Given a header that is too short, pandas would shift the columns.
            skipinitialspace=True,
            dtype=str,
            keep_default_na=False,
        )
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path} as a UTF-8 CSV file: {error}") from None
    except (ValueError, csv.Error) as error:
        raise SystemExit(f"Cannot read {path} as a CSV file: {error}. {HEADER_HELP}") from None
    frame = frame.fillna("").map(str.strip)
    if names is None:
        names, frame = list(frame.iloc[0]), frame[1:].reset_index(drop=True)
    elif not (frame.iloc[:, len(names) :] != "").any(axis=None):  # separators that end each line
        frame = frame.iloc[:, : len(names)]
    if len(names) != frame.shape[1]:
        raise SystemExit(f"{path} has {frame.shape[1]} columns, and --names has {len(names)}.")
    frame.columns = names
    columns = [find_column(path, names, name) for name in columns]
    frame = frame[(frame != "").any(axis=1)]
    user, item, rating = (frame[column] for column in columns)
    # The columns are text, to keep the id 007, so read_csv would not apply `decimal` to them.
    marks = str.maketrans(decimal + ".", "." + decimal)
    number = pd.to_numeric(rating.str.translate(marks), errors="coerce")
    faults = (
        (user == "", "an id"),
        (item == "", "an id"),
        (~np.isfinite(number), f"a number like 3{decimal}5 (--decimal sets that mark)"),
    )
    for column, (bad, needed) in zip(columns, faults):
        if bad.any():
            row = bad.idxmax()
            raise SystemExit(
                f"{path}: row {row + 1} has {frame[column][row]!r} for {column!r}, not {needed}."
            )
    if len(frame) < 10:
        raise SystemExit(f"{path} has {len(frame)} ratings, and training needs at least 10.")
    return user, item, number.to_numpy(float)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="a UTF-8 CSV or TSV file")
    for name in ("user", "item", "rating"):
        parser.add_argument(f"--{name}", default=name, help=f"the name of the {name} column")
    parser.add_argument("--decimal", default=".", choices=[".", ","], help="the decimal mark")
    parser.add_argument("--skiprows", type=int, default=0, help="the lines above the header")
    parser.add_argument(
        "--names",
        type=lambda text: [name.strip() for name in text.split(",")],
        help="for a file with no header: the names of all its columns, separated by commas",
    )
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()

    columns = [args.user, args.item, args.rating]
    options = args.decimal, args.skiprows, args.names
    user, item, rating = read(args.file, columns, *options) if args.file else generate()
    (user, users), (item, items) = pd.factorize(user), pd.factorize(item)
    print(f"{len(rating):,} ratings with mean {rating.mean():.3f}")
    print(f"{len(users):,} users, {len(items):,} items")
    data = user.astype(np.int32), item.astype(np.int32), np.float32(rating - rating.mean())
    order = np.random.default_rng(0).permutation(len(rating))
    held_out, training = ([x[part] for x in data] for part in np.split(order, [len(order) // 10]))

    model = Recommender(len(users), len(items))
    for name, sparse in [("dense optax", False), ("jaxops", True)]:
        before, after, milliseconds = train(model, training, held_out, args.steps, sparse=sparse)
        print(
            f"{name:>11}: held-out loss {before:.3f} -> {after:.3f}, {milliseconds:.1f} ms a step"
        )


if __name__ == "__main__":
    main()
