import warnings

import jax
import pytest

import jaxops
from harness import KERNELS
from jaxops.primitives.core.backend import ALLOWED

# The native kernels at every size. The tables of cases also hold what no kernel takes.
NATIVE = "native or xla"
ALLOWED[NATIVE] = {"native", "xla"}

BACKENDS = ["xla", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (KERNELS, NATIVE))]


@pytest.fixture(params=BACKENDS)
def backend(request):
    device = jax.devices("cpu")[0] if request.param == NATIVE else None
    with jaxops.backend(request.param), jax.default_device(device):
        yield request.param


@pytest.fixture
def native():
    """Every call that has a native kernel must take it."""
    with jaxops.backend("native"), jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def nnx():
    """It uses JAX's internals, so it can lag a release: Flax 0.12.12's fails on JAX 0.12.2."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture(scope="session")
def paddle():
    with warnings.catch_warnings(action="ignore"):
        pytest.importorskip("paddle.base")  # The folder of recordings is also named `paddle`.
    import paddle

    paddle.disable_signal_handler()
    return paddle


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Thousands of executables would use up the memory mappings that a process may have."""
    yield
    jax.clear_caches()
