"""The native kernels on processors that this machine is not, or with some of its features off."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest
from llvmlite import binding

from compile_for_cpu import FAMILIES
from jaxops.lowering.native.runtime import processor

ROOT = Path(__file__).parents[2]
FLOAT16 = jnp.dtype("float16")
# The modules that define a kernel.
KERNELS = {x.stem for x in ROOT.glob("lowering/native/*.py") if " launch(" in x.read_text()}


def python(*arguments, **environment):
    """What it prints. It is a process of its own, because LLVM aborts on what it cannot compile."""
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)} | environment
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env)
    assert result.returncode == 0, f"{result.stdout[-200:]}\n{result.stderr[-2000:]}"
    return result.stdout


# A row of 1 or 33 ends in a vector of one lane, and one of 131 has several bands.
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "dtypes", "widths"),
    [
        ("arm64", "float16", [1, 33, 131]),
        ("arm64", "bfloat16", [2, 33]),
        ("arm64", "float32", [1, 47]),
        ("arm64", "float64", [7, 33]),
        ("arm64", "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64", [1, 7, 33, 131]),
        ("avx512", "float16 float32", [33]),
        ("sse2", "float16 bfloat16", [33]),
    ],
    ids=lambda x: "-".join(map(str, x)) if isinstance(x, list) else x.split()[0],
)
def test_every_kernel_compiles(family, dtypes, widths):
    script = "tests/support/compile_for_cpu.py"
    printed = python(script, family, dtypes, *widths, JAXOPS_CHECK_BOUNDS="0")
    compiled = set(printed.splitlines()[-1].split())
    if "float" in dtypes:
        assert compiled | {"hash_rows"} == KERNELS  # That kernel takes no 64-bit dtype.
    else:
        assert compiled == {"embedding", "hash_rows", "strided"}


@pytest.fixture
def pretend(monkeypatch):
    """Makes the first processor of a family the host, with some features off."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()

    def choose(family, features):
        chosen = FAMILIES[family][0]._replace(features=features)
        monkeypatch.setattr(processor, "host", lambda: chosen)

    return choose


@pytest.mark.parametrize(
    ("family", "features", "has_avx512", "has_float16"),
    [
        ("avx512", "", True, True),
        ("avx512", "-avx512vl", True, True),
        ("avx512", "-avx512bw", False, True),
        ("avx512", "-avx512f", False, True),
        ("avx512", "-avx2", False, True),
        ("avx512", "-fma", False, True),
        ("avx512", "-f16c", False, False),
        ("avx512", "-avx", False, False),
        ("avx512", "-sse4.1", False, False),
        ("sse2", "", False, False),
        ("arm64", "", False, True),
    ],
)
def test_a_feature_takes_with_it_those_that_need_it(
    family, features, has_avx512, has_float16, pretend
):
    pretend(family, features)
    assert processor.has_avx512() == has_avx512
    assert (processor.float_refusal(FLOAT16) is None) == has_float16


@pytest.mark.parametrize(
    ("family", "features"), [("avx512", "-sse2"), ("avx512", "-sse"), ("arm64", "-fp-armv8")]
)
def test_no_kernel_is_compiled_without_vector_registers(family, features, pretend):
    pretend(family, features)
    with pytest.raises(RuntimeError, match="neither SSE2 nor NEON"):
        processor.Compiler()


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="not an x86 processor")
@pytest.mark.parametrize("features", ["-avx2", "-f16c", "-avx"])
def test_calls_are_right_with_a_feature_off(features):
    script = """
import numpy as np, jaxops
decoded = jaxops.dequantize_log(np.ones((2048, 64), "i1"), np.ones(128, "f4"))
pooled = jaxops.embedding_bag(np.zeros((2048, 1), "i4"), np.ones((500, 64), "f2"))
print(*np.unique(decoded), *np.unique(pooled))
"""
    assert python("-c", script, JAXOPS_CPU_FEATURES=features).split() == ["1.0", "1.0"]
