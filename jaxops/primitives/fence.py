"""An identity whose operands are all computed before any of its results is used.

XLA copies a donated table unless every read of it provably precedes the write.
"""

from functools import partial

import jax
from jax.extend.core import JaxprEqn
from jax.interpreters import mlir

from jaxops._base.target import Target
from jaxops._jax import extending
from jaxops.primitives.core.identity import define_identity

fence_p = define_identity("fence", differentiable=True)


def _fence_dce_rule(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """An operand whose result is unused need not be computed at all."""
    if not any(used):
        return used, None
    return used, eqn.replace(
        invars=[x for x, keep in zip(eqn.invars, used) if keep],
        outvars=[x for x, keep in zip(eqn.outvars, used) if keep],
    )


def _fence_lowering(platform: str | None, *operands: jax.Array) -> list[jax.Array]:
    from jaxops.lowering.fence import fence

    return fence(list(operands), Target(platform))


extending.register_dce_rule(fence_p, _fence_dce_rule)
mlir.register_lowering(fence_p, mlir.lower_fun(partial(_fence_lowering, None)))
mlir.register_lowering(fence_p, mlir.lower_fun(partial(_fence_lowering, "cpu")), platform="cpu")
