"""Compile the native kernels for processors that this machine is not. Nothing is executed.

LLVM aborts the process on an instruction that it cannot select, so this is a program:

    python tests/support/compile_for_cpu.py arm64 "float16 int8" 1 33

It prints each call before compiling it, and at the end the modules whose kernels it compiled.
"""

import itertools
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import optax
from llvmlite import binding

import jaxops
from jaxops import optim
from jaxops._base.row_hash import RowPart
from jaxops.lowering.native.runtime import bridge, processor
from jaxops.lowering.native.runtime.processor import Processor
from jaxops.primitives.core.backend import ALLOWED
from jaxops.primitives.hash_rows import hash_rows_p
from kernel_calls import CALLS, like

LINUX_X86 = "x86_64-unknown-linux-gnu"
# The processors of a family get the same kernels, which are emitted once for them all.
FAMILIES = {
    "arm64": [
        Processor("aarch64-unknown-linux-gnu", "generic", ""),
        Processor("arm64-apple-darwin", "apple-m1", ""),
    ],
    "avx512": [Processor(LINUX_X86, "skylake-avx512", "")],
    "sse2": [Processor(LINUX_X86, "x86-64", "")],
}


def _training(opt):
    def run(table, ids, value):
        step = jaxops.make_step(lambda table: (table[ids] * value).sum(), opt)
        table, state, _ = step(table, opt.init(table))
        return optim.catch_up(table, state)

    return run


def _update(opt):
    def run(table, ids, value):
        return opt.update(jaxops.SelectedRows(ids, len(table), value), opt.init(table), table)

    return run


def _elementary(g, p):
    """Conversions, comparisons, our own exponential, and a call of the C library."""
    whole = jnp.floor(p).astype(jnp.int32).astype(p.dtype)
    return jnp.where(jnp.isfinite(g), jnp.expm1(g) + whole, jnp.tanh(p.astype(jnp.float16)))


def _hashes(table, ids, value):
    return hash_rows_p(table, ids[0], count=32, part=RowPart(table.shape[1:], (0,)))


ON_ANY_DTYPE = {
    **{x: CALLS[x].run for x in ["embedding", "set_value", "set_value traced", "write_view"]},
    "hash_rows": _hashes,
}
_LEFT_TO_XLA = ("get_slice", "read_view", "rounding_seed")
ON_FLOATS = {
    **{name: call.run for name, call in CALLS.items() if name not in _LEFT_TO_XLA},
    **ON_ANY_DTYPE,
    "float16 moments": _update(optim.adam(0.1, mu_dtype="float16")),
    "elementary functions": _update(optim.lazy(optax.stateless_with_tree_map(_elementary))),
    "catch_up": _training(optim.adam(0.1, catch_up=True)),
}


class CrossCompiler:
    """Stands in for `processor.Compiler`."""

    def __init__(self, processors):
        self.machines, self.context = [x.machine() for x in processors], binding.create_context()

    def compile(self, module, name):
        for machine in self.machines:
            assembly = machine.emit_assembly(processor.prepared(module, machine, self.context))
            assert name in assembly
            assert not processor.support_routines(assembly), processor.support_routines(assembly)
        return 1  # An address that is never called


def lower_every_call(dtype, width):
    calls = ON_FLOATS if jnp.issubdtype(dtype, jnp.floating) else ON_ANY_DTYPE
    types = like(40, width, dtype=dtype), like(35, dtype="int32"), like(35, width, dtype=dtype)
    for name, run in calls.items():
        print(f"{name}, {dtype}, width {width}", flush=True)
        with jax.enable_x64(jnp.dtype(dtype).itemsize == 8):
            jax.jit(run).trace(*types).lower(lowering_platforms=("cpu",))


def main(family, dtypes, *widths):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    with (
        mock.patch.object(processor, "host", lambda: FAMILIES[family][0]),
        mock.patch.object(bridge, "Compiler", lambda: CrossCompiler(FAMILIES[family])),
        mock.patch.object(bridge, "target_name", wraps=bridge.target_name) as target_name,
        mock.patch.object(jax.ffi, "register_ffi_target"),
        mock.patch.dict(ALLOWED, native={"native", "xla"}),
        jaxops.backend("native"),
    ):
        for dtype, width in itertools.product(dtypes.split(), widths):
            lower_every_call(dtype, int(width))
    print(len(bridge._targets), "kernels")
    print(*{call.args[0].__module__.split(".")[-1] for call in target_name.call_args_list})


if __name__ == "__main__":
    main(*sys.argv[1:])
