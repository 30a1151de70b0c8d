"""Settings for the tests and the doctests."""

import os

# Four CPU devices for the sharding tests. A GPU, where there is one, stays the default device.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# The tests run thousands of tiny programs once each, so LLVM's optimizer would only cost time.
# To test at users' settings, run with an empty XLA_FLAGS, as CI does for the bit-exact cases.
if not os.path.exists("/dev/nvidiactl"):
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Test processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops

# They have no doctests, and import `flax.nnx`, which uses JAX's internals and so can lag a release.
collect_ignore = ["jaxops/training/nnx_step.py", "jaxops/training/nnx_transform.py"]


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace, request):
    if request.node.name.startswith("jaxops.nnx."):
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, optax=optax, jaxops=jaxops)
