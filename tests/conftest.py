import jax
import pytest

import jaxops

# "auto" is the real kernels where there is a GPU, and the same as "xla" elsewhere.
KERNELS = "auto" if jax.default_backend() == "gpu" else "interpret"
BACKENDS = ["xla", pytest.param(KERNELS, marks=pytest.mark.exhaustive)]


@pytest.fixture(params=BACKENDS)
def backend(request):
    with jaxops.backend(request.param):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Thousands of executables would use up the memory mappings that a process may have."""
    yield
    jax.clear_caches()
