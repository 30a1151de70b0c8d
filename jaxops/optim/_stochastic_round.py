"""Stochastic rounding as the last stage of a chain, drawn from a random key."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxops._base.dtypes import is_narrow_float
from jaxops._jax import sharding
from jaxops._jax.pytrees import PyTree
from jaxops.optim._trees import params_of
from jaxops.primitives.embedding import read_rows
from jaxops.sparse.arithmetic import cast
from jaxops.sparse.merging import merge
from jaxops.sparse.selected_rows import (
    assemble,
    changeable_parts,
    is_sparse,
)


class StochasticRoundState(NamedTuple):
    """The raw data of the random key, which any checkpoint format can hold."""

    key: jax.Array


def stochastic_round(key: jax.Array) -> optax.GradientTransformation:
    """Round the updates of 16-bit parameters stochastically. Put this last in a chain.

    Rounding to the nearest value loses any update that is smaller than half the gap between two
    representable values. This transformation randomly picks one of the two representable values
    around ``parameter + update``, with probabilities that make the mean exact, and returns the
    float32 difference from the parameter. The updates of wider parameters pass unchanged.

    Args:
        key: A ``jax.random.key``, or the raw data of one.

    Returns:
        A transformation whose state is the key's data. Its ``update`` needs the parameters.

    Raises:
        TypeError: If ``key`` is not a key.
        ValueError: From ``update``, if it is not given the parameters.

    Example:
        >>> opt = jaxops.optim.stochastic_round(jax.random.key(0))
        >>> table, step = jnp.ones(1000, jnp.bfloat16), jnp.full(1000, 2.0**-9)
        >>> updates, _ = opt.update(step, opt.init(table), table)
        >>> print(jnp.unique(optax.apply_updates(table, updates)).astype("float32") * 128)
        [128. 129.]
    """
    if not hasattr(key, "dtype"):
        raise TypeError(f"stochastic_round: key must be a jax.random.key, got {key!r}")
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    impl = jax.random.key_impl(key)

    def init(params: PyTree) -> StochasticRoundState:
        # A copy, because the state will be donated.
        return StochasticRoundState(jnp.copy(jax.random.key_data(key)))

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None
    ) -> tuple[PyTree, StochasticRoundState]:
        if params is None:
            raise ValueError("stochastic_round: update needs the parameters, got params=None")
        leaves, tree = jax.tree.flatten(updates, is_sparse)
        keys = jax.random.split(jax.random.wrap_key_data(state.key, impl=impl), len(leaves) + 1)
        rounded = map(_round_leaf, leaves, params_of(updates, params), keys[1:])
        return jax.tree.unflatten(tree, rounded), StochasticRoundState(jax.random.key_data(keys[0]))

    return optax.GradientTransformation(init, update)


def _round_leaf(update: PyTree, param: PyTree, key: jax.Array) -> PyTree:
    if not is_narrow_float(jnp.result_type(param)):
        return update
    if not is_sparse(update):
        return _step_to_neighbour(update, param, key)
    update = merge(cast(changeable_parts("stochastic_round", update), jnp.dtype("float32")))
    rows = sharding.reshard(read_rows(param, update.rows), sharding.spec(update.value))
    step = _step_to_neighbour(update.value, rows, key)
    return assemble(update.with_slots(update.rows, step, merged=True))


def _step_to_neighbour(update: jax.Array, param: jax.Array, key: jax.Array) -> jax.Array:
    info, start = jnp.finfo(param.dtype), param.astype(jnp.float32)
    exact = start + update.astype(jnp.float32)
    # The gap between representable values around `exact`. Casting to the parameter's dtype and back
    # would not work, because XLA may remove such casts to keep excess precision.
    exponent = jnp.maximum(jnp.frexp(exact)[1] - 1, info.minexp) - info.nmant
    spacing = jnp.ldexp(jnp.float32(1), jnp.maximum(exponent, jnp.finfo(jnp.float32).minexp))
    units = exact / spacing
    below = jnp.floor(units)
    rises = jax.random.uniform(key, exact.shape, jnp.float32) < units - below
    step = jnp.where(rises, below + 1, below) * spacing - start
    return jnp.where(jnp.isfinite(exact), step, update.astype(jnp.float32))
