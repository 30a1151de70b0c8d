"""The hit rates of a `Vocabulary`'s two policies, beside TorchRec's managed collision module.

A hit is an id that has a row when its batch arrives. TorchRec evicts after every batch, which is
its best setting. Rates are of the second half of each stream.
"""

import numpy as np

import jaxops
from benchmarks import measure
from benchmarks.measure import target
from benchmarks.sizes import sized

IDS, BATCHES = sized((1_000_000, 800), tiny=(20_000, 8))
# The exponent of the Zipf distribution, the capacity and the batch.
SIZES = [(1.05, 20_000, 2048), (0.8, 50_000, 2048), (1.05, 4000, 1024)]
# The share of the ids that others replace after each batch.
DRIFTS = {"steady": 0, "drifting": 0.002, "drifting fast": 0.02}


def stream(exponent, batch, drift):
    rng, weights = np.random.default_rng(0), np.cumsum(np.arange(1, IDS + 1) ** -exponent)
    id_of_rank = rng.integers(2**62, size=IDS)
    for _ in range(BATCHES):
        replaced = rng.integers(IDS, size=round(drift * IDS))
        id_of_rank[replaced] = rng.integers(2**62, size=replaced.size)
        yield id_of_rank[weights.searchsorted(weights[-1] * rng.random(batch))]


def ours(capacity, evict_by):
    vocabulary = jaxops.Vocabulary(capacity, evict_by=evict_by)

    def hit_rate(ids):
        hits = vocabulary.lookup(ids) >= 0
        vocabulary.claim(ids)
        return hits.mean()

    return hit_rate


def torchrec(capacity, policy):
    import torch
    from torchrec import JaggedTensor
    from torchrec.modules import mc_modules

    policy = getattr(mc_modules, f"{policy}_EvictionPolicy")()
    # Its last row is for ids that have none.
    module = mc_modules.MCHManagedCollisionModule(capacity + 1, torch.device("cpu"), policy, 1)

    def hit_rate(ids):
        features = {"ids": JaggedTensor(torch.from_numpy(ids), lengths=torch.tensor([ids.size]))}
        hits = module.remap(features)["ids"].values().numpy() != capacity
        module.profile(features)
        module.evict()
        return hits.mean()

    return hit_rate


def main():
    policies = ["LRU", "LFU", "DistanceLFU"] if measure.peer("torchrec") else []
    rows, goals = [], []
    for exponent, capacity, batch in SIZES:
        for name, drift in DRIFTS.items():
            entrants = [ours(capacity, "idle"), ours(capacity, "frequency")]
            entrants += [torchrec(capacity, x) for x in policies]
            rates = [[each(ids) for each in entrants] for ids in stream(exponent, batch, drift)]
            means = np.mean(rates[BATCHES // 2 :], 0).tolist()
            rows.append([f"Zipf({exponent}), {capacity:,} rows, {name}", *means])
            if policies:
                goals.append(
                    target(
                        f"{rows[-1][0]}: over TorchRec's best",
                        means[1] - max(means[2:]),
                        at_least=-0.01,
                    )
                )
    measure.table("Hit rates", ["", "Idle", "Frequency", *policies], rows)
    measure.targets(goals)
