"""Completing the optimizer states that earlier releases stored."""

import jax
import optax

from jaxops._jax.pytrees import PyTree, SameTree
from jaxops.optim._lazy.step_counts import with_counts_like
from jaxops.optim._param_ema import with_last_seen


def upgrade_state(
    params: PyTree, state: SameTree, opt: optax.GradientTransformation | None = None
) -> SameTree:
    """Add to a stored state what ``opt.init`` gives today, and an earlier release did not store.

    Two things can be missing. A pickle opens without them, but other formats need a target:

    - The ``last_seen`` of `param_ema`. The target is ``optax.tree.set(opt.init(params),
      last_seen=None)``, which Orbax takes as ``ocp.args.PyTreeRestore(target,
      partial_restore=True)``.
    - The step count of an optimizer of 16-bit parameters that has no count of its own, such as
      `sgd` or `adagrad`. The target is ``opt.init(optax.tree.cast(params, "float32"))``.

    Args:
        params: The parameters that were stored with the state, as ``opt.init`` takes them.
        state: The optimizer's state, with all its chains and wrappers.
        opt: The optimizer. Without it, no step count is added.

    Returns:
        A state with the structure that ``init`` gives. A complete state is left as it is.

    Raises:
        ValueError: If ``state`` does not match ``params`` or ``opt``.

    Example:
        >>> opt, table = jaxops.optim.sgd(0.1), jnp.ones(2, jnp.bfloat16)
        >>> stored = opt.init(table.astype("float32"))
        >>> jaxops.optim.upgrade_state(table, stored, opt)[-1]
        RoundingState(rounding_count=Array(0, dtype=int32))
    """
    state = with_last_seen(params, state)
    return state if opt is None else with_counts_like(jax.eval_shape(opt.init, params), state)
