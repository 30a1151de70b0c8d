import jax
import pytest

import jaxops
from harness import KERNELS

BACKENDS = ["xla", pytest.param(KERNELS, marks=pytest.mark.exhaustive)]


@pytest.fixture(params=BACKENDS)
def backend(request):
    with jaxops.backend(request.param):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def nnx():
    """It uses JAX's internals, so it can lag a release: Flax 0.12.12's fails on JAX 0.12.2."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Thousands of executables would use up the memory mappings that a process may have."""
    yield
    jax.clear_caches()
