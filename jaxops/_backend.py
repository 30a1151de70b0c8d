"""The user's choice between XLA and the Pallas kernels."""

from contextlib import AbstractContextManager
from typing import Literal, get_args

import jax

Backend = Literal["auto", "xla", "pallas", "interpret"]

# jit keys its cache on a user context, so a new choice retraces.
choice = jax.make_user_context(default_value="auto")


def backend(name: Backend) -> AbstractContextManager[None]:
    """Choose how the operators called inside a ``with`` block are lowered.

    Args:
        name: ``"auto"`` (the default) uses the kernels on CUDA where they apply, and XLA
            elsewhere. ``"xla"`` never uses a kernel. ``"pallas"`` raises ``NotImplementedError``
            with the reason where no kernel applies. ``"interpret"`` is ``"auto"`` with the
            kernels interpreted, on any machine.

    Example:
        >>> with jaxops.backend("interpret"):
        ...     jaxops.embedding([2], jnp.arange(4.0))
        Array([2.], dtype=float32)
    """
    if name not in get_args(Backend):
        raise ValueError(f"backend: name must be one of {get_args(Backend)}, got {name!r}")
    return choice(name)
