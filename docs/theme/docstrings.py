"""A Griffe extension, which mkdocstrings runs on each docstring."""

import re
import textwrap

import griffe


class Sections(griffe.Extension):
    """Adapts two sections of our docstrings to Griffe's parser.

    Griffe shows doctests as code only under the title ``Examples``. It also reads each line under
    ``Returns`` as a result of its own, and any text before a colon as a name or a type.
    """

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            text = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
            obj.docstring.value = re.sub(
                r"(?m)^Returns:\n((?:    .*\n?|\n)+)",
                lambda section: f"**Returns:** {textwrap.dedent(section[1])}",
                text,
            )
