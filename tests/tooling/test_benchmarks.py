"""Each benchmark runs at a tiny size, where it still checks its contenders' results."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.__main__ import ON_CPU

ROOT = Path(__file__).parents[2]


def test_every_benchmark_is_listed():
    has_main = {x.stem for x in ROOT.glob("benchmarks/*.py") if "\ndef main(" in x.read_text()}
    assert has_main == {*ON_CPU, "gpu", "__main__"}


@pytest.fixture
def graph(tmp_path):
    """A folder like that of WN18RR."""
    rng = np.random.default_rng(0)
    for split, count in {"train": 2100, "valid": 20, "test": 20}.items():
        triples = rng.integers(0, [600, 3, 600], (count, 3))
        np.savetxt(tmp_path / f"{split}.txt", triples, "%d", "\t")
    return tmp_path


@pytest.mark.exhaustive
@pytest.mark.benchmark
@pytest.mark.parametrize("names", [ON_CPU[:3], ON_CPU[3:]], ids=["whole models", "the others"])
def test_each_benchmark_prints_a_table(names, graph):
    env = os.environ | {"WN18RR": str(graph)}
    # A benchmark compiles each of its programs several times.
    env["JAX_COMPILATION_CACHE_DIR"] = str(graph / "cache")
    env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [sys.executable, "-m", "benchmarks", "--tiny", *names]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env)
    assert result.returncode == 0, result.stderr[-3000:]
    reports = result.stdout.split("\n## ")[1:]
    assert [x.split()[0] for x in reports if re.search(r"\| --- .*\n.*\| \d", x)] == names
