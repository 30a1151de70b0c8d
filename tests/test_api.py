"""The public surface, and the manual that describes it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs import make_api

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_names_and_signatures_are_pinned():
    """A line of public_api.txt may gain optional arguments. None may go."""
    current = [make_api.heading(*item) for item in make_api.public_objects()]
    assert current == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_the_api_page_is_current():
    assert make_api.PAGE.read_text("utf-8") == make_api.page(), "run python docs/make_api.py"


def test_importing_starts_no_backend_and_changes_no_setting():
    script = """
import sys, jax, optax
before = dict(jax.config.values)
import jaxops
assert {name: jax.config.values[name] for name in before} == before
assert not {"jaxops.kernels_gpu", "jaxops.lowering", "numba"} & set(sys.modules)
"""
    # With a platform that does not exist, starting a backend would raise.
    env = os.environ | {"JAX_PLATFORMS": "nonexistent"}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT, env=env)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_code_block_runs(page):
    """.ci/run runs the README's shell blocks, and the API page's blocks are the doctests."""
    names = {}
    for language, code in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text("utf-8")):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            assert (page.name, language) in [("README.md", "sh"), ("api.md", "pycon")]
