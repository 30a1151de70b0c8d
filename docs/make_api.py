"""Write api.md from the docstrings: ``python docs/make_api.py``."""

import inspect
import re
import textwrap
from pathlib import Path

import jaxops

PAGE = Path(__file__).with_name("api.md")


def public_objects():
    """Each public name and its object, the members of a class after the class."""
    for module in (jaxops, jaxops.optim):
        for name in module.__all__:
            found = getattr(module, name)
            if inspect.ismodule(found):
                continue
            yield f"{module.__name__}.{name}", found
            for member, value in vars(found).items() if inspect.isclass(found) else ():
                is_member = inspect.isroutine(value) or isinstance(value, property)
                if is_member and not member.startswith(("_", "tree_")):
                    yield f"{name}.{member}", getattr(found, member)


def heading(name, found):
    """The name with its signature, less the annotations."""
    if isinstance(found, property):
        return name
    parameters = inspect.signature(found).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(plain)}"


def markdown(docstring):
    def section(match):
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Example":
            return f"```pycon\n{body}\n```\n\n"
        items = re.sub(r"(?m)^(\w+):", r"- `\1`:", body)
        return f"{title}:\n\n{items}\n\n"

    text = re.sub(r"(?m)^(\w+):\n((?:    .*\n|\n)+)", section, docstring + "\n")
    return re.sub(r"(?<!`)``(?!`)", "`", text).strip()


def page():
    parts = [
        "# API\n\nWritten from the docstrings by `docs/make_api.py`. The examples run as tests."
    ]
    for name, found in public_objects():
        level = "##" if name.startswith("jaxops") else "###"
        parts.append(f"{level} `{heading(name, found)}`\n\n{markdown(inspect.getdoc(found))}")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
