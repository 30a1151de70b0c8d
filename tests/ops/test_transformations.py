"""Every operator under every transformation and setting, on every backend."""

from dataclasses import replace

import numpy as np
import pytest

from cases import CASES
from harness import CHECKS, normal, slope

# The bags of the table leave a live id out on purpose, to show that it is ignored.
pytestmark = pytest.mark.filterwarnings("ignore:embedding_bag. the offsets end:UserWarning")
checks = pytest.mark.parametrize("check", CHECKS, ids=lambda f: f.__name__.removeprefix("check_"))
cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@checks
@cases
def test_operator(case, check, backend):
    check(case)


@checks
@pytest.mark.parametrize("linear", [(1,), ()], ids=["linear", "not linear"])
def test_each_check_catches_a_wrong_operator(check, linear):
    (case,) = [case for case in CASES if case.name == "dequantize_log"]
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check(replace(case, fun=lambda *args: case.fun(*args) * 1.01, linear=linear))


@cases
def test_each_case_has_something_to_compare(case):
    """NaN is close to NaN, and an argument that does not matter cannot have a wrong derivative."""
    args, rng = case.args(), np.random.default_rng(0)
    expected = case.expect(*args)
    assert np.isfinite(expected).all() and expected.any()
    for i in case.floats():
        assert slope(case, args, [i], [normal(rng, *args[i].shape)]).any() == case.differentiable
