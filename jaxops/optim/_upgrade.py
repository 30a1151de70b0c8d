"""Completing the optimizer states that earlier releases stored."""

import jax
import jax.numpy as jnp
import optax

from jaxops._jax.pytrees import PyTree, SameTree
from jaxops.optim._lazy.step_counts import with_counts_like
from jaxops.optim._owners import with_owners_like
from jaxops.optim._param_ema import with_last_seen
from jaxops.optim._trees import for_each_row


def upgrade_state(
    params: PyTree, state: SameTree, opt: optax.GradientTransformation | None = None
) -> SameTree:
    """Add to a stored state what ``opt.init`` gives today, and an earlier release did not store.

    If ``opt`` has `with_owners` and the stored optimizer had not, the state gains owners, as yet
    unknown. Three more things can be missing. A pickle opens without them, but other formats need a
    target:

    - The ``last_seen`` of `param_ema`. The target is ``optax.tree.set(opt.init(params),
      last_seen=None)``, which Orbax takes as ``ocp.args.PyTreeRestore(target,
      partial_restore=True)``.
    - The step count of an optimizer of 16-bit parameters that has no count of its own, such as
      `sgd` or `adagrad`. The target is ``opt.init(optax.tree.cast(params, "float32"))``.
    - For a stack of tables, a number for each row where there was one for each level. The target is
      ``opt.init(params)``, which Orbax's ``PyTreeCheckpointer`` fills whatever the stored shapes.

    Args:
        params: The parameters that were stored with the state, as ``opt.init`` takes them.
        state: The optimizer's state, with all its chains and wrappers.
        opt: The optimizer. Without it, only ``last_seen`` is added.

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
    if opt is None:
        return state
    expected = jax.eval_shape(opt.init, params)
    state = with_owners_like(expected, state, params)
    return jax.tree.map(_for_each_row_of_a_stack, with_counts_like(expected, state), expected)


def _for_each_row_of_a_stack(x: jax.Array, expected: jax.ShapeDtypeStruct) -> jax.Array:
    is_per_level = expected.ndim == 2 and jnp.shape(x) == expected.shape[:1]
    return for_each_row(x, expected.shape) if is_per_level else x
