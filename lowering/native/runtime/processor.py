"""What this processor can do, and compiling for it."""

import functools
import os

import numpy as np
from llvmlite import binding, ir

_FLOATS = ("bfloat16", "float16", "float32", "float64")


@functools.cache
def _features() -> list[str]:
    """As LLVM spells them. Later ones win, so ``JAXOPS_CPU_FEATURES=-avx512f`` leaves AVX2."""
    try:
        found = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM then goes by the processor's name.
        found = ""
    return [x for x in f"{found},{os.environ.get('JAXOPS_CPU_FEATURES', '')}".split(",") if x]


def _has(feature: str) -> bool:
    return f"+{feature}" in _features() and f"-{feature}" not in _features()


def has_avx512() -> bool:
    return _has("avx512f") and _has("avx512bw")


def accumulator_bytes() -> int:
    """How much a loop can keep in vector registers, with some left to work in."""
    return 24 * 64 if has_avx512() else 12 * 32


def float_refusal(*dtypes: np.dtype) -> str | None:
    """Why a kernel cannot compute in one of these dtypes, if so."""
    for dtype in dtypes:
        if dtype.name not in _FLOATS:
            return f"the kernel does not compute in {dtype}"
        # LLVM would call a library that the process may lack.
        if dtype.name == "float16" and _has("sse2") and not _has("f16c"):
            return "this processor cannot convert float16"
    return None


class Compiler:
    """Turns modules into machine code, which lives as long as this does. For one thread at a time.

    Kernels are vectorised, unrolled and hoisted as they are emitted, so LLVM's optimizer would find
    little to do, and would take longer than all the rest. Only its code generator optimizes.
    """

    def __init__(self) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        self._machine = binding.Target.from_triple(
            binding.get_process_triple()
        ).create_target_machine(binding.get_host_cpu_name(), ",".join(_features()), opt=2, jit=True)
        self._context = binding.create_context()
        self._engine = binding.create_mcjit_compiler(self._parse(ir.Module()), self._machine)

    def _parse(self, module: ir.Module) -> binding.ModuleRef:
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        parsed = binding.parse_assembly(str(module), self._context)
        parsed.verify()
        return parsed

    def compile(self, module: ir.Module, name: str) -> int:
        """The address of the function ``name``. No two modules may define the same name."""
        parsed, passes = self._parse(module), binding.create_new_module_pass_manager()
        passes.add_sroa_pass()  # puts variables in registers
        passes.add_simplify_cfg_pass()
        options = binding.create_pipeline_tuning_options()
        passes.run(parsed, binding.create_pass_builder(self._machine, options))
        self._engine.add_module(parsed)
        self._engine.finalize_object()
        return self._engine.get_function_address(name)
