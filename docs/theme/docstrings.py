"""A Griffe extension, which mkdocstrings runs on each docstring."""

import re

import griffe


class Examples(griffe.Extension):
    """Griffe shows doctests as code only under the title ``Examples``, and ours say ``Example``."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
