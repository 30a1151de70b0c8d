"""Every operator under every transformation and setting, on every backend."""

import pytest

from cases import CASES
from harness import CHECKS


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__.removeprefix("check_"))
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_operator(case, check, backend):
    check(case)
