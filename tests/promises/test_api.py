"""The public surface, and the manual that describes it."""

import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import jaxops
from docs import make_api

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# test_recipes.py and test_pipeline.py run the recipes, and checks their results.
PAGES_WITH_CODE = [
    x for x in PAGES if "```" in x.read_text("utf-8") and x.stem not in ("recipes", "pipeline")
]


def test_names_and_signatures_are_pinned():
    """A line of public_api.txt may gain optional arguments. None may go."""
    current = [make_api.heading(*item) for item in make_api.public_objects()]
    assert current == make_api.PINNED.read_text().splitlines()


def test_pinning_adds_new_names_and_hides_no_break(tmp_path, monkeypatch):
    broken = ["jaxops.setitem(x, index, value, mode)", "jaxops.removed(x)"]
    monkeypatch.setattr(make_api, "PINNED", tmp_path / "pinned.txt")
    make_api.PINNED.write_text("\n".join(broken))
    make_api.pin_new_names()
    assert {*broken, "jaxops.optim.densify()"} <= set(make_api.PINNED.read_text().splitlines())


def test_the_api_page_has_each_public_name_once():
    shown = re.findall(r"(?m)^#+ `([\w.]+)", make_api.page())
    public = [name for name, _ in make_api.public_objects()]
    assert sorted(shown) == sorted(public), "give each new name a topic in docs/make_api.py"


def test_a_new_public_module_gets_a_section(monkeypatch):
    module = types.ModuleType("jaxops.extra", "Something new.")
    module.__all__, module.share_data = ["share_data"], jaxops.share_data
    monkeypatch.setattr(jaxops, "extra", module, raising=False)
    monkeypatch.setattr(jaxops, "__all__", [*jaxops.__all__, "extra"])
    assert (
        "## jaxops.extra\n\nSomething new.\n\n### `jaxops.extra.share_data(x)`" in make_api.page()
    )


def test_the_api_page_is_current():
    assert make_api.PAGE.read_text("utf-8") == make_api.page(), "run python docs/make_api.py"


def test_importing_starts_no_backend_and_changes_no_setting():
    script = """
import sys, jax, optax
before = dict(jax.config.values)
import jaxops
assert {name: jax.config.values[name] for name in before} == before
assert not {"jaxops.kernels_gpu", "jaxops.lowering", "llvmlite", "flax", "equinox"} & {*sys.modules}
"""
    # With a platform that does not exist, starting a backend would raise.
    env = os.environ | {"JAX_PLATFORMS": "nonexistent"}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT, env=env)


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_every_code_block_runs(page, monkeypatch):
    """.ci/run runs the README's shell blocks, and the API page's blocks are the doctests."""
    monkeypatch.chdir(ROOT)
    names = {}
    for language, code in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text("utf-8")):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            assert (page.name, language) in [
                ("README.md", "sh"),
                ("api.md", "pycon"),
                ("architecture.md", "text"),
            ]
