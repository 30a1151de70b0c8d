"""Making XLA finish some values before it uses any of them."""

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxops._base.target import Target


def fence(values: list[jax.Array], target: Target) -> list[jax.Array]:
    """The same values, all computed before any is used."""
    if not target.cpu:
        return lax.optimization_barrier(values)
    # XLA:CPU drops an optimization barrier before it fuses, but keeps a call.
    with set_xla_metadata(inlineable="false"):
        return jax.jit(lambda same: same)(values)
