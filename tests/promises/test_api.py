"""The public surface, and the manual that describes it."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest

import jaxops

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text("utf-8")
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
# Other tests run the code of these pages, and check its results.
RUN_ELSEWHERE = {"frameworks", "keras", "numpyro", "pipeline", "recipes"}
PAGES_WITH_CODE = [
    name
    for name, text in PAGES.items()
    if "```python" in text and Path(name).stem not in {*RUN_ELSEWHERE, "changelog"}
]
# A Python block, and the text block right after it, if there is one.
BLOCK = re.compile(r"(?ms)^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?")


def public_objects(module=jaxops):
    """Every public name and its object. The members of a class follow the class."""
    found = {name: getattr(module, name) for name in module.__all__}
    for name, value in found.items():
        if inspect.ismodule(value):
            continue
        yield f"{module.__name__}.{name}", value
        for member, x in vars(value).items() if inspect.isclass(value) else ():
            is_member = inspect.isroutine(x) or isinstance(x, property)
            if is_member and not member.startswith(("_", "tree_")):
                yield f"{name}.{member}", getattr(value, member)
    for submodule in filter(inspect.ismodule, found.values()):
        yield from public_objects(submodule)


def with_signature(name, found):
    if isinstance(found, property):
        return name
    parameters = inspect.signature(found).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(plain)}"


def test_names_and_signatures_are_pinned():
    """A line of public_api.txt may gain optional arguments. None may go."""
    pinned = (ROOT / "tests" / "data" / "public_api.txt").read_text().splitlines()
    assert [with_signature(*item) for item in public_objects()] == pinned


def test_the_reference_has_each_public_name_once():
    shown = re.findall(r"(?m)^::: (\S+)", "".join(PAGES.values()))
    public = [name for name, _ in public_objects() if name.startswith("jaxops.")]
    assert sorted(shown) == sorted(public), "add each new name to a page in docs/reference/"


def test_every_public_name_has_a_docstring():
    """The reference leaves out a member of a class that has none."""
    assert [name for name, found in public_objects() if not found.__doc__] == []


def test_importing_starts_no_backend_and_changes_no_setting():
    script = """
import sys, jax, optax
before = dict(jax.config.values)
import jaxops
assert {name: jax.config.values[name] for name in before} == before
optional = {"jaxops.kernels_gpu", "jaxops.lowering", "llvmlite", "flax", "equinox", "keras"}
assert not optional & {*sys.modules}
"""
    # With a platform that does not exist, starting a backend would raise.
    env = os.environ | {"JAX_PLATFORMS": "nonexistent"}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT, env=env)


def matches(shown, got):
    """Whether ``got`` is what the manual shows, in which ``...`` stands for any text."""
    parts = (re.escape(" ".join(part.split())) for part in shown.split("..."))
    return re.fullmatch(".*".join(parts), " ".join(got.split()))


@pytest.mark.parametrize("page", PAGES_WITH_CODE)
def test_every_code_block_runs_and_gives_the_output_or_error_shown(page, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    names = {}
    for code, shown in BLOCK.findall(PAGES[page]):
        program = compile(code, "train.py", "exec")
        if re.match(r"\w+Error: ", shown):
            with pytest.raises(Exception) as raised:
                exec(program, names)
            got = f"{raised.typename}: {raised.value}"
        else:
            capsys.readouterr()
            exec(program, names)
            got = capsys.readouterr().out
        assert not shown or matches(shown, got), got


def test_the_readme_s_table_of_operators_runs():
    lines = re.findall(r"(?m)\| `(jaxops\.\w.*\))` \|$", README)
    table = jnp.ones((10, 2))
    names = dict(jaxops=jaxops, table=table, ids=[3, 1], out_grad=table[:2])
    names["tensor"] = eval(lines[-1], names)
    assert len([eval(line, names) for line in lines]) == 7


def test_the_readme_needs_no_clone_to_render_and_names_files_that_exist():
    """It is also the package's description, where a relative link or image would break."""
    assert "](" not in README
    named = re.findall(r"`((?:docs|examples)/[\w./-]*|\w+\.md)`", README + PAGES["docs/index.md"])
    assert named and [name for name in named if not (ROOT / name).exists()] == []
