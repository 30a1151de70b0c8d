"""``python -m benchmarks gpu``, with the interpreter and the CPU's profile in a GPU's place."""

import jax
import pytest

from benchmarks import gpu as benchmark
from jaxops.kernels_gpu.runtime import gpu

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(jax.default_backend() == "gpu", reason="the command itself can run here"),
]

H100 = gpu.candidates("NVIDIA H100")


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    small = dict(WIDTH=8, COUNT=64, TABLES=2, REPEATS=1)
    for name, value in dict(small, KERNELS="interpret", DEVICE="/host:CPU", STREAM="").items():
        monkeypatch.setattr(benchmark, name, value)
    calls = benchmark.kernel_calls
    monkeypatch.setattr(calls, "CALLS", {"embedding": calls.CALLS["embedding"]})


def test_the_report_has_every_table_and_shrinks_to_fit(capsys):
    benchmark.report(H100, benchmark.NEEDED_BYTES / 2**15)
    printed = capsys.readouterr().out
    assert "| Route xla-triton | works |" in printed and "| 2 calls | agree |" in printed
    assert "1/32768 of the rows" in printed
    assert printed.count("speed over XLA") == 11 and "Many tables, 2 x 8 ids" in printed


def test_a_wrong_kernel_is_named_and_nothing_is_timed(capsys):
    calls = benchmark.kernel_calls.CALLS
    calls["embedding"] = calls["embedding"]._replace(run=lambda table, ids, value: value)
    with pytest.raises(SystemExit, match="nothing was timed"):
        benchmark.report(H100, benchmark.NEEDED_BYTES)
    assert "| embedding, bfloat16 | AssertionError" in capsys.readouterr().out
