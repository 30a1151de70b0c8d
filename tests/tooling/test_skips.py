"""CI's rule that a skipped test is a failed one, unless its reason is allowed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SUPPORT = Path(__file__).parents[1] / "support"
FILES = {
    "test_tests.py": """
import pytest
def test_allowed(): pytest.skip("could not import 'torch'")
def test_in_its_body(): pytest.importorskip("no_such_module")
@pytest.mark.skipif(True, reason="needs triton")
def test_by_a_marker(): pass
""",
    "test_file.py": "import pytest; pytest.importorskip('no_such_module')",
}


@pytest.mark.parametrize(
    ("options", "status", "summary"),
    [
        ([], 0, "4 skipped"),
        (["--may-skip=peers,nnx"], 1, "1 failed, 1 skipped, 2 errors"),
        (["--may-skip="], 1, "2 failed, 2 errors"),
        (["--may-skip=peer"], 4, "no reason is named peer"),
    ],
)
def test_only_the_named_reasons_may_skip(options, status, summary, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "-p", "skips", "--continue-on-collection-errors"]
    env = os.environ | {"PYTHONPATH": str(SUPPORT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run(command + options, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert run.returncode == status
    assert summary in run.stdout + run.stderr
