"""Reading the cases recorded from Paddle; see `data/paddle/FORMAT.md`."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxops import SelectedRows


def load(name):
    text = (Path(__file__).parents[1] / "data" / "paddle" / "cases" / f"{name}.jsonl").read_text()
    return [json.loads(line) for line in text.splitlines()]


def numbers(data):
    return [complex(*x) if isinstance(x, list) else x for x in data]


def array(entry):
    return np.array(numbers(entry["data"]), jnp.dtype(entry["dtype"])).reshape(entry["shape"])


def sparse(entry):
    return SelectedRows(entry["rows"], entry["height"], array(entry["value"]))
