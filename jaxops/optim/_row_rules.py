"""Update rules that optax lacks, written for dense arrays. `lazy` makes them sparse."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.rows import per_row
from jaxops._jax.pytrees import PyTree, TreeDef
from jaxops.optim._trees import one_per_row, params_of


class ScaleByAdamPerRowState(NamedTuple):
    """Adam's moments, and for each leaf the number of steps that touched each of its rows."""

    counts: PyTree
    mu: PyTree
    nu: PyTree


class FtrlState(NamedTuple):
    """The number of steps, and the sums ``n`` and ``z`` of `ftrl`."""

    count: jax.Array  # type: ignore[assignment]
    sum_of_squares: PyTree
    linear: PyTree


def scale_by_rss(
    initial: ArrayLike, eps: ArrayLike, eps_in_sqrt: bool, *, rowwise: bool
) -> optax.GradientTransformation:
    """Divide by the root of the sum of squares, kept for each element or for each row."""

    def init(params: PyTree) -> optax.ScaleByRssState:
        def start(p: jax.Array) -> jax.Array:
            if rowwise:
                return one_per_row(p, initial, accumulator_dtype(jnp.result_type(p)))
            return jnp.full_like(p, initial)

        return optax.ScaleByRssState(jax.tree.map(start, params))

    def accumulate(g: jax.Array, total: jax.Array) -> jax.Array:
        square = jnp.square(jnp.abs(g).astype(total.dtype))
        return total + (square.mean(tuple(range(total.ndim, square.ndim))) if rowwise else square)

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
        counts = jax.tree.map(lambda p: one_per_row(p, 0, jnp.int32), params)
        return ScaleByAdamPerRowState(counts, moments.mu, moments.nu)

    def unbiased(moment: jax.Array, decay: ArrayLike, count: jax.Array) -> jax.Array:
        wide = accumulator_dtype(moment.real.dtype)
        bias = 1 - jnp.asarray(decay, wide) ** count.astype(wide)
        return moment / per_row(bias, moment.ndim).astype(moment.dtype)

    def scale(g: jax.Array, count: jax.Array, mu: jax.Array, nu: jax.Array) -> jax.Array:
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


def with_weight_decay(
    rule: optax.GradientTransformation, weight_decay: ArrayLike | None
) -> optax.GradientTransformation:
    """``rule`` and then decoupled weight decay. Unlike a chain, this adds nothing to the state."""
    if weight_decay is None:
        return rule
    if callable(weight_decay):
        raise TypeError(
            "rowwise_adagrad: weight_decay must be a number, got a function. To schedule it, use "
            "optax.inject_hyperparams."
        )
    decay = optax.add_decayed_weights(weight_decay)  # type: ignore[arg-type]

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        updates, state = rule.update(updates, state)
        return decay.update(updates, decay.init(params), params)[0], state

    return optax.GradientTransformation(rule.init, update)


def follow_regularized_leader(
    learning_rate: optax.ScalarOrSchedule, l1: ArrayLike, l2: ArrayLike, beta: ArrayLike
) -> optax.GradientTransformation:
    """The dense rule of `ftrl`. Its update is the new weights minus the old weights."""

    def init(params: PyTree) -> FtrlState:
        def zeros(p: jax.Array) -> jax.Array:
            return jnp.zeros_like(p, accumulator_dtype(jnp.result_type(p)))

        count = jnp.zeros((), jnp.int32)
        return FtrlState(count, jax.tree.map(zeros, params), jax.tree.map(zeros, params))

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, FtrlState]:
        if params is None:
            raise ValueError("ftrl: update needs the parameters, got params=None")
        given_rate = learning_rate(state.count) if callable(learning_rate) else learning_rate

        def step(g: jax.Array, w: jax.Array, n: jax.Array, z: jax.Array) -> tuple[jax.Array, ...]:
            g, w, rate = (jnp.asarray(x, n.dtype) for x in (g, w, given_rate))
            # A schedule may start or end at a learning rate of zero. Such a step changes nothing.
            new_n = jnp.where(rate == 0, n, n + g * g)
            root = jnp.sqrt(new_n)
            new_z = jnp.where(rate == 0, z, z + g - (root - jnp.sqrt(n)) / rate * w)
            solution = (jnp.sign(new_z) * l1 - new_z) / ((beta + root) / rate + l2)
            new_w = jnp.where(jnp.abs(new_z) <= l1, 0, solution)
            # Keep a weight whose gradient has always been zero, since its `solution` would be zero.
            return jnp.where((rate == 0) | (new_n == 0), 0, new_w - w), new_n, new_z

        tree: TreeDef
        grads, tree = jax.tree.flatten(updates)
        sums = map(tree.flatten_up_to, (state.sum_of_squares, state.linear))
        results = list(map(step, grads, params_of(updates, params), *sums))
        steps, n, z = (tree.unflatten(x[i] for x in results) for i in range(3))
        return steps, FtrlState(optax.safe_increment(state.count), n, z)

    return optax.GradientTransformation(init, update)
