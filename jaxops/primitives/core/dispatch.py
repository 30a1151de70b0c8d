"""Choosing among a primitive's implementations, while it is being lowered.

Nothing here knows when a back end applies. Each back end has a ``rules`` module that says so.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxops._base.target import Answer, Request
from jaxops._jax.pytrees import PyTree
from jaxops.primitives.core.backend import ALLOWED


class Implementation(NamedTuple):
    """One way to run a primitive.

    Attributes:
        back_end: Its name in `backend.ALLOWED`.
        find: Gives the function to trace for a request, or the reason why there is none.
    """

    back_end: str
    find: Callable[[Request], Answer]


def _found_in(module: str) -> Callable[[Request], Answer]:
    """The module's ``find``, which is imported when it is first needed."""
    return lambda request: importlib.import_module(module).find(request)


PALLAS = Implementation("pallas", _found_in("jaxops.kernels_gpu.rules"))
NATIVE = Implementation("native", _found_in("jaxops.lowering.native.rules"))
XLA = Implementation("xla", _found_in("jaxops.lowering.rules"))


def run(implementations: Sequence[Implementation], request: Request) -> PyTree:
    """Trace the first implementation that the user allows and that applies."""
    chosen = request.target.backend
    allowed = [x for x in implementations if x.back_end in ALLOWED[chosen]]
    reasons = []
    # Insisting on a back end has no effect on a primitive that it does not implement at all.
    for implementation in allowed or implementations[-1:]:
        answer = implementation.find(request)
        if not isinstance(answer, str):
            return answer(*request.operands, target=request.target, **request.params)
        reasons.append(answer)
    raise NotImplementedError(
        f"jaxops_{request.name}: no {chosen} kernel applies, because {' and '.join(reasons)}. "
        'backend("auto") uses the XLA lowering in such cases.'
    )
