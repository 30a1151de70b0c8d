"""Finding the line of the user's that an equation comes from."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jaxops._jax import jaxprs, primitives

# The folders of the installed packages, and of this one.
LIBRARIES = (str(Path(jax.__file__).parents[1]) + os.sep, str(Path(__file__).parents[1]) + os.sep)


def location(file_name: str, line: int) -> str:
    """``file:line``. In a notebook, the cell takes the place of its temporary file."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name_cell = shell and getattr(shell.compile, "format_code_name", None)  # Since IPython 8.
    cell = name_cell and name_cell(file_name)
    return f"{' '.join(cell) if cell else file_name}:{line}"


def source_line(calls: Sequence[JaxprEqn]) -> str:
    """`user_line`, or failing that a line of a library."""
    innermost = _traced_for_this_call(calls)[-1]
    return user_line(calls) or source_info_util.summarize(innermost.source_info)


def user_line(calls: Sequence[JaxprEqn]) -> str | None:
    """The innermost line of the user's that leads to the last of ``calls``, if one does."""
    # The frames of an equation may stop at the call that it lies in.
    for eqn in reversed(_traced_for_this_call(calls)):
        if eqn.source_info.traceback is None:
            continue
        for frame in eqn.source_info.traceback.frames:
            if not frame.file_name.startswith(LIBRARIES):
                return location(frame.file_name, frame.line_num)
    return None


def is_library_jit(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not primitives.jit_p:
        return False
    jaxpr, _ = jaxprs.open_jaxpr(eqn.params["jaxpr"])
    return (jaxpr.debug_info.func_filename or "").startswith(LIBRARIES)


def _traced_for_this_call(calls: Sequence[JaxprEqn]) -> Sequence[JaxprEqn]:
    """A library's jit is traced once, so the lines within it may lead to some earlier caller."""
    last = next((i for i, eqn in enumerate(calls) if is_library_jit(eqn)), len(calls))
    return calls[: last + 1]
