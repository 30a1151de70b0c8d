"""Which cases run by default, and which only among the exhaustive tests."""

import pytest

from harness import KERNELS
from jaxops.primitives.core.backend import ALLOWED

# The native kernels at every size. The tables of cases also hold what no kernel takes.
NATIVE = "native or xla"
ALLOWED[NATIVE] = {"native", "xla"}

MARKS = {
    "xla": [],
    KERNELS: [pytest.mark.exhaustive, pytest.mark.interpreted],
    NATIVE: [pytest.mark.exhaustive, pytest.mark.native],
}
BACKENDS = [pytest.param(name, marks=marks) for name, marks in MARKS.items()]


def first_by_default(cases, count=1):
    """Some cases, or their names, all but the first ``count`` marked as exhaustive."""
    cases = list(cases)
    return cases[:count] + [pytest.param(x, marks=pytest.mark.exhaustive) for x in cases[count:]]


def slow(*values):
    """A case that is exhaustive, and that CI runs on the newest JAX and not the oldest."""
    return pytest.param(*values, marks=pytest.mark.slow)
