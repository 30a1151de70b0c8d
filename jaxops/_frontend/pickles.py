"""Keeping stored pickles readable, which name the module of each class."""

import sys

# The modules that pickles of formats 1 and 2 name, and where their classes are found today.
_MOVED = {
    "jaxops._tensor_meta": "jaxops",
    "jaxops.dense_tensor": "jaxops",
    "jaxops.log_quantized": "jaxops",
    "jaxops.selected_rows": "jaxops",
}


def answer_to_old_names() -> None:
    sys.modules.update({old: sys.modules[new] for old, new in _MOVED.items()})
