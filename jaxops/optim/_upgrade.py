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
    """Add the fields that a saved optimizer state lacks, as when an earlier release wrote it.

    If ``opt`` uses `with_owners` and the saved optimizer did not, the state gains its record of
    owners, in which no row has an owner yet.

    Three other things can be missing. A pickle loads without them. Other checkpoint formats must be
    restored into a target that matches what was saved, before this function is called:

    - The ``last_seen`` of `param_ema`. The target is ``optax.tree.set(opt.init(params),
      last_seen=None)``, which Orbax takes as ``ocp.args.PyTreeRestore(target,
      partial_restore=True)``.
    - The step count of an optimizer of 16-bit parameters that has no count of its own, such as
      `sgd` or `adagrad`. The target is ``opt.init(optax.tree.cast(params, "float32"))``.
    - For a stack of tables, state for each row, which earlier releases kept for each level. The
      target is ``opt.init(params)``, which Orbax's ``PyTreeCheckpointer`` fills even if the stored
      shapes differ.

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
