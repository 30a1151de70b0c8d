"""The check for a step whose temporaries dwarf all that it is given."""

import math

from jaxops._frontend.display import size_text
from jaxops.explain.dataflow import Operation
from jaxops.explain.evidence import Evidence
from jaxops.explain.report import Finding

# A model's activations may well be larger than its arguments, but not by this much.
_LEAST_RATIO, _LEAST_BYTES = 100, 10**9
_LARGEST_ITEMSIZE = 16


def huge_temporaries(evidence: Evidence) -> Finding | None:
    """Report temporaries that are far larger than the arguments of the step.

    The traced step only gives an upper bound, because XLA need not store every intermediate array.
    So the finding rests on the memory analysis of the compiled step.
    """
    given = sum(x.nbytes for x in evidence.step.arguments)
    limit = max(_LEAST_RATIO * given, _LEAST_BYTES)
    operations = evidence.flow.operations
    if _LARGEST_ITEMSIZE * sum(map(_elements_made, operations)) < limit:
        return None
    memory = evidence.compiled.memory_analysis()
    if memory is None or memory.temp_size_in_bytes < limit:
        return None
    by_size = sorted(operations, key=_elements_made, reverse=True)
    return Finding(
        "temporaries",
        f"The step needs {size_text(memory.temp_size_in_bytes)} of temporaries for "
        f"{size_text(given)} of arguments. Its largest array is made here.",
        next(filter(None, (x.source for x in by_size)), None),
        "Look up only the rows that are used, as in table[ids] or stack[level, ids]. If the whole "
        "array is needed, use a smaller batch.",
    )


def _elements_made(operation: Operation) -> int:
    return sum(math.prod(x.shape) for x in operation.results)
