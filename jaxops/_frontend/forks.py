"""Keeping a forked worker away from XLA, whose threads a fork does not copy."""

import os

import jax

from jaxops._jax.pytrees import SameTree

_IMPORTING_PROCESS = os.getpid()


def on_device_unless_forked(arrays: SameTree) -> SameTree:
    """NumPy arrays as JAX's. In a forked worker they stay NumPy's, which ``jit`` takes too."""
    return jax.device_put(arrays) if os.getpid() == _IMPORTING_PROCESS else arrays
