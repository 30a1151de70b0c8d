"""The row-local rules that optax lacks, written for dense arrays; `lazy` makes them sparse."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxops._base import sharding
from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.pytrees import PyTree
from jaxops._base.rows import per_row


class ScaleByAdamPerRowState(NamedTuple):
    """Adam's moments, and for each leaf the number of steps that touched each of its rows."""

    counts: PyTree
    mu: PyTree
    nu: PyTree


def scale_by_rss(
    initial: ArrayLike, eps: ArrayLike, eps_in_sqrt: bool, *, rowwise: bool
) -> optax.GradientTransformation:
    """Divide by the root of the sum of squares, kept for each element or for each row."""

    def init(params: PyTree) -> optax.ScaleByRssState:
        def start(p: jax.Array) -> jax.Array:
            if rowwise:
                return _one_per_row(p, initial, accumulator_dtype(jnp.result_type(p)))
            return jnp.full_like(p, initial)

        return optax.ScaleByRssState(jax.tree.map(start, params))

    def accumulate(g: jax.Array, total: jax.Array) -> jax.Array:
        square = jnp.square(jnp.abs(g).astype(total.dtype))
        return total + (square.mean(tuple(range(1, square.ndim))) if rowwise else square)

    def scale(g: jax.Array, total: jax.Array) -> jax.Array:
        small = jnp.asarray(eps, total.dtype)
        root = jnp.sqrt(total + small) if eps_in_sqrt else jnp.sqrt(total) + small
        factor = per_row(jnp.where(total > 0, 1 / root, 0), jnp.ndim(g))
        return g * factor.astype(jnp.result_type(g))

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None
    ) -> tuple[PyTree, optax.ScaleByRssState]:
        totals = jax.tree.map(accumulate, updates, state.sum_of_squares)
        return jax.tree.map(scale, updates, totals), optax.ScaleByRssState(totals)

    return optax.GradientTransformation(init, update)


def scale_by_adam_per_row(
    b1: ArrayLike,
    b2: ArrayLike,
    eps: ArrayLike,
    eps_root: ArrayLike,
    mu_dtype: DTypeLike | None,
    nesterov: bool,
) -> optax.GradientTransformation:
    """``optax.scale_by_adam`` with a step count for each row."""
    plain = optax.scale_by_adam(mu_dtype=mu_dtype)

    def init(params: PyTree) -> ScaleByAdamPerRowState:
        moments: PyTree = plain.init(params)
        counts = jax.tree.map(lambda p: _one_per_row(p, 0, jnp.int32), params)
        return ScaleByAdamPerRowState(counts, moments.mu, moments.nu)

    def unbiased(moment: jax.Array, decay: ArrayLike, count: jax.Array) -> jax.Array:
        wide = accumulator_dtype(moment.real.dtype)
        bias = 1 - jnp.asarray(decay, wide) ** count.astype(wide)
        return moment / per_row(bias, moment.ndim).astype(moment.dtype)

    def scale(g: jax.Array, count: jax.Array, mu: jax.Array, nu: jax.Array) -> jax.Array:
        if isinstance(eps, float) and eps_root == 0 and 0 < eps < jnp.finfo(nu.dtype).tiny:
            raise ValueError(f"adam: eps must be one that {nu.dtype} can hold, got {eps}")
        direction = unbiased(mu, b1, count + 1 if nesterov else count)
        if nesterov:
            direction = b1 * direction + (1 - b1) * unbiased(g, b1, count)
        return direction / (jnp.sqrt(unbiased(nu, b2, count) + eps_root) + eps)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None
    ) -> tuple[PyTree, ScaleByAdamPerRowState]:
        counts = jax.tree.map(optax.safe_increment, state.counts)
        mu = optax.tree.update_moment(updates, state.mu, b1, 1)
        nu = optax.tree.update_moment_per_elem_norm(updates, state.nu, b2, 2)
        steps = jax.tree.map(scale, updates, counts, mu, nu)
        return steps, ScaleByAdamPerRowState(counts, optax.tree.cast_like(mu, state.mu), nu)

    return optax.GradientTransformation(init, update)


def _one_per_row(p: jax.Array, fill: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """A vector as long as ``p`` is high, and sharded as its rows are."""
    placement = (jax.typeof(p) if isinstance(p, jax.core.Tracer) else jnp.asarray(p)).sharding
    if not isinstance(placement, jax.NamedSharding) or placement.mesh.empty:
        return jnp.full_like(p, fill, dtype, jnp.shape(p)[:1])
    rows = placement.update(spec=jax.P(*placement.spec[:1]))
    filled = jnp.full(jnp.shape(p)[:1], fill, dtype, device=rows)
    return sharding.vary_over(filled, sharding.varying(p))
