"""The user's choice of back end."""

from contextlib import AbstractContextManager
from typing import Literal

import jax

Backend = Literal["auto", "xla", "pallas", "native", "interpret"]

# For each choice, the back ends that it allows.
ALLOWED = {
    "auto": {"pallas", "native", "xla"},
    "xla": {"xla"},
    "pallas": {"pallas"},
    "native": {"native"},
    "interpret": {"pallas", "xla"},
}

# jit keys its cache on a user context, so a new choice retraces.
choice = jax.make_user_context(default_value="auto")


def backend(name: Backend) -> AbstractContextManager[None]:
    """Choose how the operators called inside a ``with`` block are lowered.

    Args:
        name: ``"auto"`` (the default) uses the GPU kernels on CUDA where they apply, the native
            kernels on a CPU where they are installed and pay, and XLA elsewhere. ``"xla"`` never
            uses a kernel. ``"pallas"`` insists on the GPU kernels, and ``"native"`` on the CPU
            kernels. ``"interpret"`` interprets the GPU kernels where they apply, on any machine.

    Returns:
        A context manager. ``jit`` keys its cache on the choice.

    Raises:
        ValueError: If ``name`` is none of these.
        NotImplementedError: Under ``"pallas"`` or ``"native"``, from compiling a call that the
            operator's kernel cannot take. It gives the reason.

    Example:
        >>> with jaxops.backend("interpret"):
        ...     jaxops.embedding([2], jnp.arange(4.0))
        Array([2.], dtype=float32)
    """
    if name not in tuple(ALLOWED):
        raise ValueError(f"backend: name must be one of {tuple(ALLOWED)}, got {name!r}")
    return choice(name)
