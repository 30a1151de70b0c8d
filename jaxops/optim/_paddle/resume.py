"""Putting what one of Paddle's optimizers saved into the state of an optax transformation."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxops._frontend.arguments import as_int
from jaxops._jax.pytrees import KeyPath, PyTree, SameTree
from jaxops.optim._paddle.counts import Counter
from jaxops.optim._paddle.sources import PaddleWeight, find_sources, name_of
from jaxops.optim._row_rules import ScaleByAdamPerRowState
from jaxops.optim._trees import replace_leaves
from jaxops.paddle_files.optimizer_state import ADAGRAD, ADAM, MOMENTUM

# For each class of state, Paddle's optimizer that fills it, and the accumulator of each field.
_COUNTERPARTS: dict[type, tuple[str, dict[str, str]]] = {
    optax.ScaleByAdamState: (ADAM, {"mu": "moment1", "nu": "moment2"}),
    ScaleByAdamPerRowState: (ADAM, {"mu": "moment1", "nu": "moment2"}),
    optax.ScaleByRssState: (ADAGRAD, {"sum_of_squares": "moment"}),
    optax.TraceState: (MOMENTUM, {"trace": "velocity"}),
}


def from_paddle(
    opt: optax.GradientTransformation,
    params: SameTree,
    weights: Mapping[str, Any],
    saved: Mapping[str, Any],
    *,
    rename: Mapping[str, str | None] | None = None,
    betas: tuple[float, float] = (0.9, 0.999),
    steps: int | None = None,
    sparse: Collection[str] = (),
) -> tuple[SameTree, PyTree]:
    """Resume training from the state of Paddle's ``Adam``, ``AdamW``, ``Adagrad`` or ``Momentum``.

    Paddle saves no hyperparameters, so give ``opt`` the ones that Paddle used. State that Paddle
    does not have, such as that of `accumulate` or `param_ema`, is freshly initialized. Call this
    function outside ``jit``.

    Args:
        opt: The optimizer to continue with, from this module or from optax, in any chains,
            partitions and wrappers. With ``catch_up=True``, every row starts up to date.
        params: The parameters, which must hold the values of ``weights``, in any dtype, sharding
            and order of axes. The state gets the same dtype, sharding and order of axes, except
            that 16-bit parameters get a float32 state.
        weights: The model's state dict, from `load_paddle` with ``keep_name_table=True``.
        saved: The optimizer's state dict, such as a ``.pdopt``, from `load_paddle`.
        rename: A map from the path of a parameter, joined by dots, to its key in ``weights``, where
            the two differ. Map a path to None if that parameter takes no state from Paddle, as when
            it is new or frozen.
        betas: The ``beta1`` and ``beta2`` of Paddle's Adam. Paddle saves their powers instead of a
            step count, so they are needed to recover the count.
        steps: The number of steps taken so far. The schedules of ``opt`` resume from it, and so
            does Adam if the saved powers do not determine its count. If ``opt`` has a schedule,
            ``steps`` is required unless the powers determine the count and Paddle's scheduler
            agrees with them.
        sparse: The keys of tables whose bias correction should run one step ahead, as it does in
            Paddle's Adam for a sparse gradient. These tables need an Adam of their own in ``opt``.
            By default no table runs ahead.

    Returns:
        The parameters and the state. A parameter of 32 bits or more takes the value of its master
        weight, if ``saved`` has one.

    Raises:
        TypeError: If ``weights`` or ``saved`` is not a dict.
        ValueError: If the kind of optimizer, a name, a shape, a value or ``betas`` does not match,
            if a weight that Paddle trained would be left out, or if ``steps`` is needed.

    Example:
        >>> weights = {"bias": np.float32([1.0]), "StructuredToParameterName@@": {"bias": "b_0"}}
        >>> saved = {"b_0_velocity_0": np.float32([4.0])}
        >>> opt, params = jaxops.optim.sgd(0.25, momentum=0.5), {"bias": jnp.ones(1)}
        >>> params, state = jaxops.optim.from_paddle(opt, params, weights, saved)
        >>> opt.update({"bias": jnp.zeros(1)}, state)[0]
        {'bias': Array([-0.5], dtype=float32)}
    """
    _check_arguments(weights, saved, betas, sparse)
    if steps is not None and (steps := as_int("from_paddle", "steps", steps)) < 0:
        raise ValueError(f"from_paddle: steps must not be negative, got {steps}")
    sources = find_sources(params, weights, saved, rename or {})
    resumed = {path: source for path, source in sources.items() if source is not None}
    leaves = dict(jax.tree.leaves_with_path(params))
    params = replace_leaves(params, {path: x.precise(leaves[path]) for path, x in resumed.items()})
    counter = Counter(betas, steps, sparse, saved.get("LR_Scheduler"))
    filled: set[KeyPath] = set()

    def resume(node: PyTree) -> PyTree:
        if _counts_for_schedule(node):
            count = counter.of_schedules(source.weight for source in resumed.values())
            return node._replace(count=jnp.full_like(node.count, count))
        if not _scales(node):
            return node
        paths = [path for field in node for path, _ in jax.tree.leaves_with_path(field)]
        own = {path: resumed[path] for path in paths if path in resumed}
        filled.update(own)
        return _filled(node, own, counter) if own else node

    state = jax.tree.map(
        resume, opt.init(params), is_leaf=lambda node: _scales(node) or _counts_for_schedule(node)
    )
    for path, source in resumed.items():
        if path not in filled:
            name = name_of(path)
            raise ValueError(
                f"from_paddle: {name!r} was trained by {source.weight.optimizer}, and opt has no "
                f"such state for it. To drop that state, give rename={{{name!r}: None}}."
            )
    return params, state


def _check_arguments(
    weights: object, saved: object, betas: tuple[float, float], sparse: Collection[str]
) -> None:
    for name, given in {"weights": weights, "saved": saved}.items():
        if not isinstance(given, Mapping):
            raise TypeError(
                f"from_paddle: {name} must be a dict from load_paddle, got {type(given).__name__}"
            )
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"from_paddle: betas must be two numbers from 0 to below 1, got {betas}")
    if isinstance(sparse, str) or not all(key in weights for key in sparse):  # type: ignore[operator]
        raise ValueError(f"from_paddle: sparse must be a list of keys of weights, got {sparse!r}")


def _counts_for_schedule(node: PyTree) -> bool:
    """Whether ``node`` is a schedule's state. optax exports only one of their classes."""
    return isinstance(node, tuple) and getattr(node, "_fields", None) == ("count",)


def _scales(node: PyTree) -> bool:
    """Whether ``node`` is the state of an optimizer's own rule, and not that of a wrapper."""
    is_other_rule = isinstance(node, tuple) and type(node).__name__.startswith("ScaleBy")
    return is_other_rule or type(node) in _COUNTERPARTS


def _filled(node: PyTree, sources: dict[KeyPath, PaddleWeight], counter: Counter) -> PyTree:
    optimizer, fields = _COUNTERPARTS.get(type(node), (None, {}))
    for path, source in sources.items():
        if source.weight.optimizer != optimizer:
            raise ValueError(
                f"from_paddle: {name_of(path)!r} was trained by {source.weight.optimizer}, but opt "
                f"has a {type(node).__name__} for it. Paddle's Adam, AdamW, Adagrad and Momentum "
                "resume as adam, adamw, adagrad and sgd with momentum. Other optimizers, and "
                "amsgrad, cannot be resumed."
            )
    new = {}
    for field, accumulator in fields.items():
        fresh = dict(jax.tree.leaves_with_path(getattr(node, field)))
        arrays = {path: x.accumulator(accumulator, fresh[path]) for path, x in sources.items()}
        new[field] = replace_leaves(getattr(node, field), arrays)
    if isinstance(node, optax.ScaleByAdamState):
        count = counter.shared_by(source.weight for source in sources.values())
        new["count"] = jnp.full_like(node.count, count)
    elif isinstance(node, ScaleByAdamPerRowState):
        zeros = dict(jax.tree.leaves_with_path(node.counts))
        counts = {path: zeros[path] + counter.of_weight(x.weight) for path, x in sources.items()}
        new["counts"] = replace_leaves(node.counts, counts)
    return node._replace(**new)
