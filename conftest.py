"""Settings for the tests and the doctests."""

import gc
import os
from pathlib import Path

# Four CPU devices for the sharding tests. A GPU, where there is one, stays the default device.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# Test processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("KERAS_BACKEND", "jax")

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops

pytest_plugins = ["skips"]

# They have no doctests, and import `flax.nnx`, which uses JAX's internals and so can lag a release.
collect_ignore = ["jaxops/training/nnx_step.py", "jaxops/training/nnx_transform.py"]

# The tests run thousands of tiny programs once each, so their time goes to compiling. These options
# of XLA shorten it. To test at users' settings, run with an empty XLA_FLAGS.
SKIP_LLVM_OPTIMIZER = "--xla_backend_optimization_level=0"
# JAX 0.10 still has XLA's older code generator, which takes less than half the time.
OLD_GENERATOR = "--xla_cpu_use_fusion_emitters=false --xla_llvm_disable_expensive_passes=true"
USERS_GENERATOR = {"xla_cpu_use_fusion_emitters": True, "xla_llvm_disable_expensive_passes": False}

if not os.path.exists("/dev/nvidiactl"):
    generator = OLD_GENERATOR if jax.__version_info__ < (0, 11) else ""
    os.environ.setdefault("XLA_FLAGS", f"{SKIP_LLVM_OPTIMIZER} {generator}")

# Test files, workers and runs share what they compile.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).with_name(".jax_cache")))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def _read_the_programs_that_users_get(monkeypatch):
    """Who calls ``compile()`` reads the program, and the generator changes its copies and loops."""
    if OLD_GENERATOR in os.environ.get("XLA_FLAGS", ""):
        compile_ = jax.stages.Lowered.compile

        def compile_as_users_do(lowered, compiler_options=None, **kwargs):
            return compile_(lowered, USERS_GENERATOR | (compiler_options or {}), **kwargs)

        monkeypatch.setattr(jax.stages.Lowered, "compile", compile_as_users_do)


# The markers that follow from the pattern of a test's file, and from its fixtures.
MARKED_FILES = {
    "tests/cpu/*": "native",
    "tests/cpu/test_native_kernels.py": "llvm",
    "tests/cpu/test_other_processors.py": "llvm",
    "tests/optim/test_catch_up*": "whole_run",
    "tests/promises/test_examples.py": "whole_run",
    "tests/training/test_training.py": "whole_run",
}
MARKED_FIXTURES = {"native": "native", "nnx": "nnx", "paddle": "peer", "torch": "peer"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Add the markers that follow from a test's place, fixtures or others, for ``-m`` to read."""
    for item in items:
        if item.get_closest_marker("slow"):
            item.add_marker("exhaustive")
        for pattern, marker in MARKED_FILES.items():
            if item.path.match(pattern):
                item.add_marker(marker)
        for fixture in MARKED_FIXTURES.keys() & set(item.fixturenames):
            item.add_marker(MARKED_FIXTURES[fixture])
        if item.name.startswith("jaxops.nnx."):
            item.add_marker("nnx")
        if "keras" in item.nodeid.lower():
            item.add_marker("keras")


def pytest_collection_finish():
    gc.freeze()  # Spares each garbage collection a walk over all that has been imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("nnx"):
        pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, optax=optax, jaxops=jaxops)
