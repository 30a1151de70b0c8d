"""Which cases run by default, and which only among the exhaustive tests."""

import pytest


def first_by_default(cases):
    """Some cases, or their names, all but the first marked as exhaustive."""
    first, *rest = cases
    return [first, *(pytest.param(case, marks=pytest.mark.exhaustive) for case in rest)]
