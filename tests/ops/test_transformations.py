"""Every operator under every transformation and setting, on XLA, and a part on the kernels."""

from dataclasses import replace

import numpy as np
import pytest

from cases import CASES
from harness import CHECKS, check_first_derivatives, check_jit, check_vmap, normal, slope
from passes import MARKS

# The bags of the table leave a live id out on purpose, to show that it is ignored.
pytestmark = pytest.mark.filterwarnings("ignore:embedding_bag. the offsets end:UserWarning")


def name_of(check):
    return check.__name__.removeprefix("check_")


checks = pytest.mark.parametrize("check", CHECKS, ids=name_of)
cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def checks_of(number, backend):
    """The rules of a primitive are the same on every backend, so a kernel needs fewer checks.

    It gets those that change what it is given, and two of the others, which go round the cases.
    """
    if backend == "xla":
        return CHECKS
    always = [check_jit, check_vmap, check_first_derivatives]
    others = [check for check in CHECKS if check not in always]
    return always + [others[(2 * number + i) % len(others)] for i in range(2)]


@pytest.mark.parametrize(
    ("backend", "case", "check"),
    [
        pytest.param(
            backend, case, check, id=f"{backend}-{case.name}-{name_of(check)}", marks=marks
        )
        for backend, marks in MARKS.items()
        for number, case in enumerate(CASES)
        for check in checks_of(number, backend)
    ],
    indirect=["backend"],
)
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
