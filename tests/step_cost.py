"""Whether a compiled step costs its batch or its table."""

import re

# A height that no other axis has, and so large that a table dwarfs every temporary of a batch.
TALL = 500_009

# What hands an array on, or writes a part of it in place.
_IN_PLACE = {
    *("parameter", "constant", "get-tuple-element", "bitcast", "fusion", "call", "conditional"),
    *("while", "custom-call", "dynamic-update-slice", "scatter"),
}


def passes_over_the_table(compiled, height=TALL):
    """The operations that make a whole array of that height, and any temporaries of its size."""
    found = set(re.findall(rf"= \w+\[{height}[\d,]*\]\S* ([\w-]+)\(", compiled.as_text()))
    assert "parameter" in found, "the step has no array of that height"
    is_large = compiled.memory_analysis().temp_size_in_bytes >= height
    return found - _IN_PLACE | ({"temporaries"} if is_large else set())
