"""A pytest plugin with which a test may be skipped only for a reason that the command names."""

import re

import pytest

# The reasons that a pass of CI may allow, each with the pattern of its message.
REASONS = {
    # Flax uses JAX's internals, so it can lag a release. The pass `nnx` runs these tests.
    "nnx": r"could not import 'flax\.nnx'",
    # They are large, and not in the `test` extra. The pass `peers` runs these tests.
    "peers": r"could not import '(paddle|torch)'",
}


def pytest_addoption(parser):
    parser.addoption(
        "--may-skip",
        metavar="REASONS",
        help=f"fail on any skip but these, which may be none, with commas: {', '.join(REASONS)}",
    )


def pytest_configure(config):
    if (names := config.getoption("--may-skip")) is None:
        return
    names = set(names.split(",")) - {""}
    if unknown := names - REASONS.keys():
        raise pytest.UsageError(f"--may-skip: no reason is named {', '.join(sorted(unknown))}")
    config.pluginmanager.register(Strict([REASONS[name] for name in names]))


class Strict:
    """Turns the skip of a test or of a file into a failure, unless it matches a pattern."""

    def __init__(self, patterns):
        self.patterns = patterns

    def judged(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            *_, message = report.longrepr
            if not any(re.search(pattern, message) for pattern in self.patterns):
                report.outcome, report.longrepr = "failed", f"--may-skip does not allow {message!r}"
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        return self.judged((yield))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self):
        return self.judged((yield))
