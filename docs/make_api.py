"""Write api.md from the docstrings, and pin new public names: ``python docs/make_api.py``."""

import inspect
import re
import textwrap
from pathlib import Path

import jaxops

PAGE = Path(__file__).with_name("api.md")
PINNED = Path(__file__).parents[1] / "tests" / "data" / "public_api.txt"

# The page's sections, for the names at the top level. Each public sub-module adds its own.
TOPICS = {
    "Lookups": [
        "embedding",
        "embedding_bag",
        "embedding_grad_sparse",
        "hash_ids",
        "Vocabulary",
        "Claims",
        "sharded_lookups",
    ],
    "Gradients": ["grad", "value_and_grad", "explain_grad", "psum", "pmean"],
    "Training steps": ["make_step", "explain_step", "apply_updates", "rows_read"],
    "Row-sparse values": [
        "SelectedRows",
        "merge_selected_rows",
        "get_tensor_from_selected_rows",
        "share_data",
    ],
    "Slice assignment": ["setitem", "set_value", "set_value_with_tensor"],
    "Quantization": [
        "quantize_rows",
        "RowQuantized",
        "accept_quantized",
        "quantize_log",
        "dequantize_log",
        "LogQuantized",
    ],
    "Shipping what changed": ["fingerprint", "changed_rows", "apply_delta"],
    "Dense tensors": ["DenseTensor", "DenseTensorMeta", "sequence_pool"],
    "Paddle's files": ["load_paddle", "save_paddle", "Placeholder"],
    "Back ends": ["backend"],
}


def public_modules(module=jaxops):
    """``module``, then each sub-module that its ``__all__`` names, at any depth."""
    yield module
    for name in module.__all__:
        if inspect.ismodule(found := getattr(module, name)):
            yield from public_modules(found)


def objects_of(module, names):
    """The full name and the object of each of ``names``, the members of a class after the class."""
    for name in names:
        found = getattr(module, name)
        if inspect.ismodule(found):
            continue
        yield f"{module.__name__}.{name}", found
        for member, value in vars(found).items() if inspect.isclass(found) else ():
            is_member = inspect.isroutine(value) or isinstance(value, property)
            if is_member and not member.startswith(("_", "tree_")):
                yield f"{name}.{member}", getattr(found, member)


def public_objects():
    """Every public name and its object."""
    for module in public_modules():
        yield from objects_of(module, module.__all__)


def sections():
    """The title, introduction and objects of each section of the page."""
    for title, names in TOPICS.items():
        yield title, "", objects_of(jaxops, names)
    for module in list(public_modules())[1:]:
        yield module.__name__, inspect.getdoc(module), objects_of(module, module.__all__)


def heading(name, found):
    """The name with its signature, less the annotations."""
    if isinstance(found, property):
        return name
    parameters = inspect.signature(found).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(plain)}"


def markdown(docstring):
    """A Google-style docstring as Markdown."""

    def convert(section):
        title, body = section[1], textwrap.dedent(section[2]).strip()
        if title == "Example":
            return f"```pycon\n{body}\n```\n\n"
        if title == "Returns":
            return f"Returns: {body}\n\n"
        items = re.sub(r"(?m)^(\*{0,2}\w+):", r"- `\1`:", body)
        return f"{title}:\n\n{items}\n\n"

    text = re.sub(r"(?m)^(\w+):\n((?:    .*\n|\n)+)", convert, docstring + "\n")
    return re.sub(r"(?<!`)``(?!`)", "`", text).strip()


def page():
    contents, parts = [], []
    for title, introduction, objects in sections():
        anchor = re.sub(r"[^\w-]", "", title.lower().replace(" ", "-"))
        parts.append(f"## {title}\n\n{markdown(introduction)}".strip())
        names = []
        for name, found in objects:
            level = "####"
            if name.startswith("jaxops."):
                level = "###"
                names.append(f"`{name.rpartition('.')[2]}`")
            parts.append(f"{level} `{heading(name, found)}`\n\n{markdown(inspect.getdoc(found))}")
        contents.append(f"- [{title}](#{anchor}): {', '.join(names)}")
    top = "# API\n\nWritten from the docstrings by `docs/make_api.py`. The examples run as tests."
    return "\n\n".join([top, "\n".join(contents), *parts]) + "\n"


def pin_new_names():
    """Add a line for each new name. No line is changed or dropped, so that a break still fails."""
    pinned = {line.partition("(")[0]: line for line in PINNED.read_text().splitlines()}
    lines = [pinned.pop(name, heading(name, found)) for name, found in public_objects()]
    PINNED.write_text("\n".join([*lines, *pinned.values()]) + "\n")


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
    pin_new_names()
