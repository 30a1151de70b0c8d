"""The TransE of the example, on the graph in the folder that the variable WN18RR names.

Without that variable, the graph is a random one of the same size.
"""

import itertools
import os

import numpy as np

from benchmarks.models import BATCHES, Problem
from examples import transe

FOLDER = os.environ.get("WN18RR")


def graph():
    """The numbers of entities and of relations, and the training triples."""
    if FOLDER:
        entities, relations, splits = transe.load(FOLDER)
        return entities, relations, splits["train"]
    triples = np.random.default_rng(0).integers(0, [40_943, 11, 40_943], (86_835, 3), np.int32)
    return 40_943, 22, np.concatenate([triples, triples[:, ::-1] + np.int32([0, 11, 0])])


def problem(most_rows=None):
    entities, relations, triples = graph()
    entities = most_rows or entities
    data = list(itertools.islice(transe.batches(triples % entities, entities, 1), BATCHES))
    return Problem(
        lambda key: transe.init(key, entities, relations),
        lambda params, batch, key: transe.loss_fn(params, *batch),
        data,
        lambda module, **options: module.adam(transe.schedule(triples, transe.EPOCHS), **options),
    )
