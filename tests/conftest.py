import warnings

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

import jaxops
from passes import BACKENDS, NATIVE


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
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="session")
def paddle():
    with warnings.catch_warnings(action="ignore"):
        paddle = pytest.importorskip("paddle")

    paddle.disable_signal_handler()
    return paddle


@pytest.fixture(autouse=True)
def _no_stored_programs_for_absent_gpus(request):
    """They cannot be loaded, and the tests read what the compiler dumps."""
    if request.node.get_closest_marker("cuda"):
        request.getfixturevalue("no_compilation_cache")


@pytest.fixture
def no_compilation_cache():
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Thousands of executables would use up the memory mappings that a process may have."""
    yield
    jax.clear_caches()
