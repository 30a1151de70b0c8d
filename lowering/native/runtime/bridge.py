"""Compiling a kernel, and registering it with XLA as an FFI target."""

import hashlib
import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from llvmlite import ir
from numba import cfunc, types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxops.lowering.native.runtime import driver, ffi, schedule
from jaxops.lowering.native.runtime.buffers import BufferType
from jaxops.lowering.native.runtime.pointers import WORD, call, emit_call, emits, word_pointer

# For each argument of a kernel: a dtype, None, or a tuple of those.
Signature = tuple[Any, ...]

# XLA keeps only addresses, so the compiled functions of each target must stay alive here.
_targets: dict[str, tuple[Any, ...]] = {}
_lock = threading.Lock()


def target_name(
    make_kernel: Callable[..., Any],
    settings: tuple[Hashable, ...],
    inputs: Signature,
    outputs: Signature,
) -> str:
    """The FFI target for ``make_kernel(*settings)``, which is compiled on first use.

    The name follows from the arguments alone, because the persistent compilation cache carries it
    into other processes.
    """
    content = repr((make_kernel.__module__, settings, inputs, outputs)).encode()
    name = f"jaxops{make_kernel.__name__}_{hashlib.sha256(content).hexdigest()[:16]}"
    with _lock:
        if name not in _targets:
            _targets[name] = *_, handler = _compile(make_kernel(*settings), inputs, outputs)
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    return name


def _compile(
    function: Callable[..., None], inputs: Signature, outputs: Signature
) -> tuple[Any, ...]:
    """The kernel, the entry that calls it for one task, and the FFI handler."""
    kinds = [*map(_numba_type, inputs)], [*map(_numba_type, outputs)]
    signature = types.void(types.int64, types.int64, *kinds[0], *kinds[1])
    kernel = cfunc(signature, error_model="numpy")(function)

    @intrinsic
    def call_kernel(_: Any, frame: Any, task: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, frame: Any, task: Any) -> ir.Value:
            arguments = _arguments(context, builder, frame, task, *kinds)
            return emit_call(builder, WORD(kernel.address), arguments)

        return emits(types.int64(types.int64, types.int64), emit)

    entry = cfunc(types.int64(types.int64, types.int64))(
        lambda frame, task: call_kernel(frame, task)
    )
    run, entry_address = driver.run.address, entry.address
    handler = cfunc(types.int64(types.int64))(lambda frame: call(run, (frame, entry_address)))
    return kernel, entry, handler


def _numba_type(argument: Any) -> types.Type:
    if isinstance(argument, tuple):
        return types.Tuple([_numba_type(x) for x in argument])
    return types.none if argument is None else BufferType(np.dtype(argument))


def _arguments(
    context: Any,
    builder: ir.IRBuilder,
    frame: Any,
    task: Any,
    inputs: list[Any],
    outputs: list[Any],
) -> list[ir.Value]:
    """The kernel's arguments for one task: its range of items, then its buffers."""

    def read(address: ir.Value, *path: ir.Value | int) -> ir.Value:
        for index in path:
            address = builder.load(word_pointer(builder, address, index))
        return address

    words = read(frame, ffi.FRAME_OPERANDS, 0, ffi.BUFFER_DATA)
    parts, items = read(words, schedule.PARTS), read(words, schedule.ITEMS)
    example, part = builder.udiv(task, parts), builder.urem(task, parts)
    start, stop = (
        builder.udiv(builder.mul(items, builder.add(part, WORD(i))), parts) for i in range(2)
    )
    examples = builder.udiv(read(words, schedule.TASKS), parts)
    descriptor_words, buffer_numbers = (
        builder.add(WORD(schedule.OFFSETS), examples),
        itertools.count(),
    )

    def argument(kind: Any, frame_field: int) -> ir.Value:
        if kind == types.none:
            return context.get_dummy_value()
        if not isinstance(kind, BufferType):
            return context.make_tuple(builder, kind, [argument(x, frame_field) for x in kind])
        skipped = builder.mul(WORD(next(buffer_numbers)), descriptor_words)
        first = builder.add(read(words, schedule.DESCRIPTORS), skipped)
        descriptor = builder.ptrtoint(word_pointer(builder, words, first), WORD)
        data = read(frame, frame_field, read(descriptor, schedule.NUMBER), ffi.BUFFER_DATA)
        address = builder.add(data, read(descriptor, builder.add(WORD(schedule.OFFSETS), example)))
        rows, width = read(descriptor, schedule.ROWS), read(descriptor, schedule.WIDTH)
        return cgutils.make_anonymous_struct(
            builder, [address, rows, width, builder.mul(rows, width)]
        )

    return [
        start,
        stop,
        *(argument(kind, ffi.FRAME_OPERANDS) for kind in inputs),
        *(argument(kind, ffi.FRAME_RESULTS) for kind in outputs),
    ]
