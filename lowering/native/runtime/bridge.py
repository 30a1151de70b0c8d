"""Compiling a kernel, and registering it with XLA as an FFI target."""

import ctypes
import functools
import hashlib
import itertools
import threading
from collections.abc import Callable, Hashable, Mapping

import jax
import numpy as np
from llvmlite import ir

from jaxops._jax.pytrees import PyTree
from jaxops.lowering.native.runtime import driver, ffi, schedule
from jaxops.lowering.native.runtime.buffers import Buffer, checks_bounds
from jaxops.lowering.native.runtime.builder import Int, function, leave
from jaxops.lowering.native.runtime.pointers import address_of, call, word
from jaxops.lowering.native.runtime.processor import Compiler

Kernel = Callable[..., None]
Settings = Mapping[str, Hashable]

_Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_targets: set[str] = set()
_lock = threading.Lock()


def start() -> None:
    """Compile what all kernels share, which shows that LLVM works in this process."""
    with _lock:
        _shared()


@functools.cache
def _shared() -> tuple[Compiler, int]:
    """The compiler, which XLA needs to stay alive, and the address of the driver."""
    compiler = Compiler()
    return compiler, compiler.compile(driver.emit(), driver.RUN)


def target_name(kernel: Kernel, settings: Settings, inputs: PyTree, outputs: PyTree) -> str:
    """The FFI target for a kernel on buffers of these dtypes, which is compiled on first use.

    The name follows from the arguments alone, because the persistent compilation cache carries it
    into other processes.
    """
    content = repr((kernel.__module__, settings, inputs, outputs, checks_bounds())).encode()
    name = f"jaxops{kernel.__name__}_{hashlib.sha256(content).hexdigest()[:16]}"
    with _lock:
        if name not in _targets:
            compiler, run = _shared()
            module, entry = ir.Module(), f"{name}_entry"
            with function(module, entry, 2) as (frame, task):
                kernel(*_arguments(frame, task, inputs, outputs), **settings)
            with function(module, name, 1) as (frame,):
                leave(call(run, frame, address_of(entry)))
            handler = _Handler(compiler.compile(module, name))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
            _targets.add(name)
    return name


def _arguments(frame: Int, task: Int, inputs: PyTree, outputs: PyTree) -> list[PyTree]:
    """The kernel's arguments for one task: its range of items, then its buffers."""
    words = word(frame, ffi.FRAME_OPERANDS, 0, ffi.BUFFER_DATA)
    parts, items = word(words, schedule.PARTS), word(words, schedule.ITEMS)
    example = task // parts
    part = task - example * parts
    descriptors = words + 8 * word(words, schedule.DESCRIPTORS)
    descriptor_bytes = 8 * (schedule.OFFSETS + word(words, schedule.TASKS) // parts)
    numbers = itertools.count()

    def buffer(frame_field: int, dtype: np.dtype) -> Buffer:
        descriptor = descriptors + next(numbers) * descriptor_bytes
        data = word(frame, frame_field, word(descriptor, schedule.NUMBER), ffi.BUFFER_DATA)
        address = data + word(descriptor, schedule.OFFSETS + example)
        rows, width = word(descriptor, schedule.ROWS), word(descriptor, schedule.WIDTH)
        return Buffer(dtype, address, rows, width, rows * width)

    return [
        items * part // parts,
        items * (part + 1) // parts,
        *jax.tree.map(functools.partial(buffer, ffi.FRAME_OPERANDS), inputs),
        *jax.tree.map(functools.partial(buffer, ffi.FRAME_RESULTS), outputs),
    ]
