"""Transformations that go before or after an optimizer in a chain."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxops._base.dtypes import accumulator_dtype, is_narrow_float
from jaxops._jax import sharding
from jaxops._jax.pytrees import PyTree
from jaxops.optim._trees import params_of
from jaxops.primitives.embedding import read_rows
from jaxops.sparse.selected_rows import (
    SelectedRows,
    assemble,
    check_changeable,
    check_sparse,
    is_sparse,
    map_values,
    wide_sums,
)


def densify() -> optax.GradientTransformation:
    """Turn sparse gradients dense, so that what follows in a chain behaves exactly as in optax.

    The step then costs the whole table.

    Returns:
        A transformation without a state. Given the parameters, it shards each gradient like them.

    Example:
        >>> opt = optax.chain(jaxops.optim.densify(), optax.sgd(1.0, momentum=0.9))
        >>> opt.update(jaxops.SelectedRows([1], 2, [3.0]), opt.init(jnp.ones(2)))[0]
        Array([-0., -3.], dtype=float32)
    """

    def dense(g: jax.Array | SelectedRows, p: jax.Array | None) -> jax.Array:
        if not isinstance(g, SelectedRows):
            return g
        g = check_changeable("densify", g)
        return g.to_dense() if p is None else jnp.zeros_like(p, g.dtype) + g

    def update(grads: PyTree, params: PyTree) -> PyTree:
        leaves, tree = jax.tree.flatten(grads, is_sparse)
        return jax.tree.unflatten(tree, map(dense, leaves, params_of(grads, params)))

    return optax.stateless(update)


def global_norm(tree: PyTree) -> jax.Array:
    """The L2 norm of all leaves together, with duplicate rows merged first, in float32 or wider.

    Args:
        tree: A tree of arrays and `SelectedRows`.

    Returns:
        A scalar, which is what ``optax.tree.norm`` gives for the dense tree.

    Example:
        >>> jaxops.optim.global_norm(jaxops.SelectedRows([1, 1], 4, [3.0, 4.0]))
        Array(7., dtype=float32)
    """
    arrays = [g.value if is_sparse(g) else g for g in jax.tree.leaves(_summed(tree), is_sparse)]
    sums = [
        jnp.square(jnp.abs(x).astype(accumulator_dtype(jnp.abs(x).dtype))).sum() for x in arrays
    ]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.sqrt(sum(sums))


def clip_by_global_norm(max_norm: jax.typing.ArrayLike) -> optax.GradientTransformation:
    """``optax.clip_by_global_norm`` by `global_norm`.

    If the norm exceeds ``max_norm``, every gradient is multiplied by ``max_norm / norm``. Sparse
    gradients leave merged, so the optimizer that follows does not sort them again.

    Args:
        max_norm: The largest norm that passes unchanged.

    Returns:
        A transformation without a state.

    Example:
        >>> clip = jaxops.optim.clip_by_global_norm(1.0)
        >>> clip.update(jaxops.SelectedRows([1, 1], 2, [3.0, 1.0]), clip.init(None))[0].to_dense()
        Array([0., 1.], dtype=float32)
    """

    def update(grads: PyTree, params: PyTree) -> PyTree:
        sums = _summed(grads)
        norm = global_norm(sums)
        factor = jnp.where(norm < max_norm, 1, jnp.asarray(max_norm, norm.dtype) / norm)

        def scale(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
            wide = accumulator_dtype(dtype)
            return (jnp.asarray(x, wide) * factor.astype(wide)).astype(dtype)

        def clip(total: PyTree, g: PyTree) -> PyTree:
            if is_sparse(g):
                check_changeable("clip_by_global_norm", g)
                return map_values(lambda value: scale(value, g.dtype), total)
            return scale(total, jnp.result_type(g))

        return jax.tree.map(clip, sums, grads, is_leaf=is_sparse)

    return optax.stateless(update)


class StochasticRoundState(NamedTuple):
    """The raw data of the random key, which any checkpoint format can hold."""

    key: jax.Array


def stochastic_round(key: jax.Array) -> optax.GradientTransformation:
    """Make the updates of 16-bit parameters unbiased. Put it last in a chain.

    An update smaller than half the spacing of a parameter's values is otherwise lost. This picks
    one of the two values around ``parameter + update``, each with the probability that makes the
    mean exact, and returns the float32 step to it. Wider parameters' updates pass unchanged.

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
    update = check_changeable("stochastic_round", update).astype(jnp.float32).merge()
    rows = sharding.reshard(read_rows(param, update.rows), sharding.spec(update.value))
    step = _step_to_neighbour(update.value, rows, key)
    return assemble(update.rows, update.height, step, merged=True, role=update._role)


def _step_to_neighbour(update: jax.Array, param: jax.Array, key: jax.Array) -> jax.Array:
    info, start = jnp.finfo(param.dtype), param.astype(jnp.float32)
    exact = start + update.astype(jnp.float32)
    # The spacing of the parameter's dtype around `exact`. Not by casting there and back, which
    # XLA may drop as excess precision.
    exponent = jnp.maximum(jnp.frexp(exact)[1] - 1, info.minexp) - info.nmant
    spacing = jnp.ldexp(jnp.float32(1), jnp.maximum(exponent, jnp.finfo(jnp.float32).minexp))
    units = exact / spacing
    below = jnp.floor(units)
    rises = jax.random.uniform(key, exact.shape, jnp.float32) < units - below
    step = jnp.where(rises, below + 1, below) * spacing - start
    return jnp.where(jnp.isfinite(exact), step, update.astype(jnp.float32))


def _summed(tree: PyTree) -> PyTree:
    """``tree`` with duplicate rows summed, and not yet rounded to a 16-bit dtype."""

    def total(g: PyTree) -> PyTree:
        return wide_sums(check_sparse("global_norm", g)) if is_sparse(g) else g

    return jax.tree.map(total, tree, is_leaf=is_sparse)
