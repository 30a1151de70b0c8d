"""The click model with a vocabulary for each of its 26 features: the host's work, and the step.

A feature of under 10,000 values has a row for each. The others have four times as many ids as rows,
and full vocabularies, so every batch evicts. No batch comes twice.
"""

import time

import jax
import numpy as np
import optax

import jaxops
from benchmarks import measure
from benchmarks.measure import target
from benchmarks.models import clicks
from benchmarks.sizes import sized

ROUNDS, STEPS = sized((8, 40), tiny=(1, 2))


def full_vocabularies(evict_by):
    vocabularies = [jaxops.Vocabulary(x, evict_by=evict_by) for x in clicks.HEIGHTS]
    for vocabulary in vocabularies:
        for ids in np.array_split(np.arange(vocabulary.capacity)[::-1], 64):
            vocabulary.assign(ids)
    return vocabularies


def draw_ids(rng):
    return [
        (rng.zipf(1.05, (clicks.BATCH, size)).squeeze() - 1)
        % (height if height < 10_000 else 4 * height)
        for height, size in zip(clicks.HEIGHTS, clicks.BAG_SIZES)
    ]


def stepper(heights, *, with_claims):
    model, key = clicks.Clicks(heights), jax.random.key(0)
    numbers, features, labels = clicks.batches(heights)[0]
    names = [f"Embed_{i}" for i in range(len(heights))]

    def by_table(entries):
        return {"params": {name: {"embedding": x} for name, x in zip(names, entries)}}

    def loss(params, rows):
        logits = model.apply(params, numbers, rows, rngs=key)
        return optax.sigmoid_binary_cross_entropy(logits, labels).mean()

    opt = optax.chain(jaxops.optim.clip_by_global_norm(1.0), jaxops.optim.adamw(1e-3))
    if with_claims:
        opt = jaxops.optim.with_owners(
            opt, by_table([jax.nn.initializers.normal(0.1)] * len(names))
        )
    train, params = jaxops.make_step(loss, opt), jax.jit(model.init)(key, numbers, features)
    carry = params, opt.init(params)

    @jax.jit(donate_argnums=0)
    def step(carry, rows, claims):
        if with_claims:
            carry = jaxops.optim.reset_rows(opt, *carry, by_table(claims))
        return train(*carry, rows)[:2]

    def call(batch):
        nonlocal carry
        carry = jax.block_until_ready(step(carry, *zip(*batch)))

    return call


def timed(fun, batches):
    """Milliseconds for each batch, and the results."""
    time.sleep(0.03)  # lets XLA's threads stop spinning
    start = time.perf_counter()
    results = list(map(fun, batches))
    return 1000 * (time.perf_counter() - start) / len(batches), results


def main():
    rng, policies = (
        np.random.default_rng(0),
        {x: full_vocabularies(x) for x in ("frequency", "idle")},
    )
    heights = tuple(x.height for x in policies["idle"])
    steps = {
        "The step": stepper(heights, with_claims=False),
        "The step with claims": stepper(heights, with_claims=True),
    }
    rounds = []
    for _ in range(ROUNDS):
        batches, times = [draw_ids(rng) for _ in range(STEPS)], {}
        for policy, own in policies.items():
            times[f"26 claims, evicting by {policy}"], claimed = timed(
                lambda batch, own=own: list(map(jaxops.Vocabulary.claim, own, batch)), batches
            )
        rounds.append(times | {name: timed(step, claimed)[0] for name, step in steps.items()})
    best = {name: min(x[name] for x in rounds) for name in rounds[0]}
    measure.table("26 features (ms)", list(best), [best.values()])
    measure.targets(
        target(f"{name}, over the step", x / best["The step"], at_most=1.25 if name in steps else 1)
        for name, x in best.items()
        if name != "The step"
    )
