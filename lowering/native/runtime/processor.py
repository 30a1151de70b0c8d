"""What this processor can do, and compiling for it."""

import functools
import os
import re
from typing import NamedTuple

import numpy as np
from llvmlite import binding, ir

_FLOATS = ("bfloat16", "float16", "float32", "float64")


class Processor(NamedTuple):
    """A processor, as LLVM spells it.

    Attributes:
        triple: Its architecture and operating system.
        name: Its model.
        features: What it has beyond the model's features or lacks, such as ``"+avx2,-fma"``.
    """

    triple: str
    name: str
    features: str

    def machine(self) -> binding.TargetMachine:
        target = binding.Target.from_triple(self.triple)
        return target.create_target_machine(self.name, self.features, opt=2, jit=True)


@functools.cache
def host() -> Processor:
    """This process's. Later features win, so ``JAXOPS_CPU_FEATURES=-avx512f`` leaves AVX2."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        found = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM then goes by the processor's name.
        found = ""
    features = ",".join(filter(None, [found, os.environ.get("JAXOPS_CPU_FEATURES")]))
    return Processor(binding.get_process_triple(), binding.get_host_cpu_name(), features)


@functools.cache
def _addition(processor: Processor, vector: str) -> str:
    """The assembly that adds two vectors of this type.

    It shows what LLVM takes the processor to have. The list of features does not, because a feature
    that is turned off takes with it all that depend on it.
    """
    source = f"""
        define void @add(ptr %x, ptr %y) {{
          %a = load {vector}, ptr %x
          %b = load {vector}, ptr %y
          %sum = {"add" if " x i" in vector else "fadd"} {vector} %a, %b
          store {vector} %sum, ptr %x
          ret void
        }}"""
    with binding.create_context() as context, binding.parse_assembly(source, context) as module:
        module.triple = processor.triple
        return processor.machine().emit_assembly(module)


def support_routines(assembly: str) -> set[str]:
    """What it calls in place of missing instructions. The process may lack their library."""
    instructions = [line for line in assembly.splitlines() if not line.lstrip().startswith(".")]
    return set(re.findall(r"\b__\w+", "\n".join(instructions)))


def has_avx512() -> bool:
    """Whether it has the foundation of AVX-512, and the instructions on bytes and words."""
    return re.search(r"vpaddw.*zmm", _addition(host(), "<32 x i16>")) is not None


def accumulator_bytes() -> int:
    """How much a loop can keep in vector registers, with some left to work in."""
    return 24 * 64 if has_avx512() else 12 * 32


def float_refusal(*dtypes: np.dtype) -> str | None:
    """Why a kernel cannot compute in one of these dtypes, if so."""
    for dtype in dtypes:
        if dtype.name not in _FLOATS:
            return f"the kernel does not compute in {dtype}"
        if dtype.name == "float16" and support_routines(_addition(host(), "<8 x half>")):
            return "this processor cannot convert float16"
    return None


class Compiler:
    """Turns modules into machine code, which lives as long as this does. For one thread at a time.

    Kernels are vectorised, unrolled and hoisted as they are emitted, so LLVM's optimizer would find
    little to do, and would take longer than all the rest. Only its code generator optimizes.
    """

    def __init__(self) -> None:
        # Without SSE2 or NEON, LLVM could not pass floats to the C library, and would abort.
        if not re.search(r"addpd|\.2d", _addition(host(), "<2 x double>")):
            raise RuntimeError("the processor has neither SSE2 nor NEON")
        self._machine, self._context = host().machine(), binding.create_context()
        empty = prepared(ir.Module(), self._machine, self._context)
        self._engine = binding.create_mcjit_compiler(empty, self._machine)

    def compile(self, module: ir.Module, name: str) -> int:
        """The address of the function ``name``. No two modules may define the same name."""
        self._engine.add_module(prepared(module, self._machine, self._context))
        self._engine.finalize_object()
        return self._engine.get_function_address(name)


def prepared(
    module: ir.Module, machine: binding.TargetMachine, context: binding.ContextRef
) -> binding.ModuleRef:
    """A module as the code generator of ``machine`` gets it."""
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = binding.parse_assembly(str(module), context)
    parsed.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()  # puts variables in registers
    passes.add_simplify_cfg_pass()
    options = binding.create_pipeline_tuning_options()
    passes.run(parsed, binding.create_pass_builder(machine, options))
    return parsed
