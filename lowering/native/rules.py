"""When a native kernel applies. A call that is refused here never imports llvmlite."""

import functools
import importlib.util
import math
import os
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._base.codecs import Codec, decoded_type
from jaxops._base.dtypes import cpu_widens_writes
from jaxops._base.row_program import RowOperands, RowProgram
from jaxops._base.slices import window_shape
from jaxops._base.target import Answer, Request, Target
from jaxops._jax.pytrees import PyTree
from jaxops.lowering.native.runtime import ffi

# A kernel takes some tens of milliseconds to compile. A smaller call gains too little to repay that
# in a training run, or, outside `jit`, in a few hundred calls.
_LEAST_ELEMENTS, _LEAST_EAGER_ELEMENTS = 2**12, 2**16
# XLA takes longer to compile so long a row program than its kernel takes, which tables also share.
_STEPS_THAT_COMPILE_SLOWLY = 10
# A table of this size fits the first-level cache.
_CACHED_ELEMENTS = 2**13
# Sorting a row takes XLA about as long as moving this many elements.
_ELEMENTS_FOR_A_SORTED_ROW = 64
# XLA hashes a longer row as fast as memory gives it.
MOST_HASHED_COLUMNS = 64


def _row_size(x: jax.Array, codec: Codec | None = None) -> int:
    return math.prod(decoded_type(x, codec).shape[1:])


def _written(x: jax.Array, elements: int) -> int:
    """What XLA would move to write ``elements`` of ``x``."""
    return max(x.size, elements) if cpu_widens_writes(x.dtype) else elements


def _lookup_elements(ids: jax.Array, table: jax.Array, codec: Codec | None, **_: object) -> int:
    """A small table is read from the cache, and XLA fuses that into what follows."""
    return 0 if table.size <= _CACHED_ELEMENTS else ids.size * _row_size(table, codec)


def _hashed_elements(x: jax.Array, *_: object, count: int, **__: object) -> int:
    """XLA hashes rows of one or two elements many at a time."""
    return count * _row_size(x) if 2 < _row_size(x) <= MOST_HASHED_COLUMNS else 0


def _update_elements(operands: RowOperands, *, program: RowProgram, **_: object) -> int:
    if len(program.steps) >= _STEPS_THAT_COMPILE_SLOWLY:
        return _LEAST_ELEMENTS + _elements_of_state(operands)
    return _elements_of_state(operands)


def _elements_of_state(operands: RowOperands) -> int:
    rows, values, summation = operands.grad
    slots = rows.size if summation is None else summation.run.size
    return max(_written(x, slots * _row_size(values)) for x in (values, *operands.state))


# For each primitive, from its operands and parameters to the elements that XLA would move.
_ELEMENTS: dict[str, Callable[..., int]] = {
    "add_rows": lambda table, rows, value, **_: _written(table, value.size),
    "dequantize_log": lambda codes, *_, **__: codes.size,
    "embedding": _lookup_elements,
    "embedding_bag": lambda ids, table, *rest, **_: ids.size * _row_size(table, rest[-1]),
    "find_runs": lambda rows, **_: rows.size * _ELEMENTS_FOR_A_SORTED_ROW,
    "hash_rows": _hashed_elements,
    "merge_selected_rows": lambda values, summation, **_: summation.run.size * _row_size(values),
    "sequence_pool": lambda x, *_, **__: x.size,
    "set_value": lambda x, *_, window: _written(x, math.prod(window_shape(window))),
    "update_all_rows": lambda *_, **__: _LEAST_EAGER_ELEMENTS,
    "update_rows": _update_elements,
    "write_view": lambda holder, value, *, view: _written(holder, math.prod(view.dims)),
}


def find(request: Request) -> Answer:
    """The kernel that is named after the primitive, or the reason why it cannot be used."""
    name, operands, params, results, target = request
    if reason := _target_refusal(target) or _array_refusal(operands, results):
        return reason
    elements = _ELEMENTS[name](*operands, **params) * (target.examples or 1)
    least = _LEAST_EAGER_ELEMENTS if target.eager else _LEAST_ELEMENTS
    if target.backend == "auto" and elements < least:
        return "the call is too small to repay compiling a kernel"
    if reason := _installation_refusal():
        return reason
    module = importlib.import_module(f"jaxops.lowering.native.{name}")
    refusal = getattr(module, "refusal", None)
    return (refusal and refusal(*operands, target=target, **params)) or getattr(module, name)


def _target_refusal(target: Target) -> str | None:
    if not target.cpu:
        return "the program is not being compiled for a CPU"
    if target.offloaded:
        return "an accelerator's plugin compiles its host code, and does not know the kernels"
    if target.symbolic:
        return "a shape is symbolic"
    if target.exporting:
        return "an exported program cannot call into this process"
    if target.mesh is not None:
        return "XLA cannot partition a kernel over the mesh"
    return "the batch is empty" if target.examples == 0 else None


def _array_refusal(operands: PyTree, results: PyTree) -> str | None:
    for x in jax.tree.leaves((operands, results)):
        if x.size == 0:
            return "an array is empty"
        if _bits(x.dtype) not in (8, 16, 32, 64):
            return f"the kernels do not handle {x.dtype}"
    return None


def _bits(dtype: DTypeLike) -> int | None:
    """The size of an element inside XLA, which packs those smaller than a byte."""
    if jnp.issubdtype(dtype, jax.dtypes.extended):
        return None
    return 8 if dtype == jnp.bool_ else jax.dtypes.itemsize_bits(dtype)


@functools.cache
def _installation_refusal() -> str | None:
    """Why no kernel can run in this process. If they ought to, this warns, once."""
    if importlib.util.find_spec("llvmlite") is None:
        return "llvmlite is not installed"
    if os.name != "posix":
        return "the kernels need Linux or macOS"
    if (reason := _load_bridge()) is not None:
        warnings.warn(
            f"jaxops cannot use its native CPU kernels, because {reason}. It uses its XLA "
            'lowerings, which are slower. jaxops.backend("xla") chooses those without a warning.',
            RuntimeWarning,
            stacklevel=2,
        )
    return reason


def _load_bridge() -> str | None:
    try:
        if changed := ffi.disagreement(ffi.installed_header()):
            return f"this jaxlib has changed {changed} in XLA's FFI"
        importlib.import_module("jaxops.lowering.native.runtime.bridge").start()
    except Exception as error:  # A broken llvmlite raises more than ImportError.
        return f"they failed to load ({type(error).__name__}: {error})"
    return None
