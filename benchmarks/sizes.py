"""Tiny workloads, with which ``python -m benchmarks --tiny`` shows that each benchmark runs."""

import os

# It is in the environment so that the processes of a benchmark inherit it.
VARIABLE = "JAXOPS_TINY_BENCHMARKS"


def sized(full, *, tiny):
    """The value for this run."""
    return tiny if os.environ.get(VARIABLE) == "1" else full
