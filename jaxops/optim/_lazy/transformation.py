"""Running a row-local optax transformation on the touched rows alone.

The dense update is traced, and never run. `_row_tracing` takes from it a program for each table's
rows, and `update_rows` runs that on the touched rows of the state.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
import optax
from jax.extend.core import Literal
from jax.tree_util import keystr

from jaxops._base.dtypes import is_narrow_float
from jaxops._base.row_program import Source
from jaxops._base.summation import Sums
from jaxops._jax import jaxprs, sharding
from jaxops._jax.pytrees import KeyPath, PyTree, TreeDef
from jaxops.optim._catch_up.missed_steps import CatchUpState
from jaxops.optim._lazy.precision import (
    is_narrow,
    step_to_neighbour,
    stored_like,
    widened,
    with_wide_state,
)
from jaxops.optim._lazy.row_tracing import ProgramBuilder, Rows, computed, evaluate
from jaxops.optim._trees import params_of, states_within
from jaxops.primitives.ordering import order_after
from jaxops.primitives.update_rows import run_program
from jaxops.sparse.roles import Role
from jaxops.sparse.selected_rows import (
    SelectedRows,
    check_changeable,
    from_sums,
    is_sparse,
    sums_of,
    with_role,
)

Optimizer: TypeAlias = optax.GradientTransformationExtraArgs
# For each leaf of a tree, the builder of the table whose rows its first axis runs over, if any.
Owners: TypeAlias = list[ProgramBuilder | None]

# A height that no real axis has, for seeing which axes of a state follow a table's height.
_PROBE_HEIGHT = 2**31 + 11
# These hold a row's gradient back for a later step, which might not touch that row.
_ACCUMULATOR_STATES = (optax.ApplyEvery, optax.MultiStepsState)


def lazy(tx: optax.GradientTransformation) -> Optimizer:
    """Run a row-local transformation on only the rows that a gradient touches.

    On dense leaves this is ``tx``, and its state is that of ``tx``. For a `SelectedRows` it merges
    duplicates, updates those rows of the state, and returns a `SelectedRows`. Other rows keep
    their state, and do not move. State without rows, such as a step count, advances every step.

    For 16-bit parameters, ``tx`` computes in float32, and has the state that float32 ones get.

    Args:
        tx: A transformation that computes each row from the same row of the gradient, state and
            parameter, and from values that no table enters. It may be a chain or a partition, and
            may contain the optimizers of this module.

    Returns:
        A transformation for gradients whose leaves may be `SelectedRows`.

    Raises:
        ValueError: From ``update``, if for a table ``tx`` mixes rows, draws noise, accumulates
            gradients over steps, or has a state that cannot be mapped to the rows.

    Example:
        >>> opt = jaxops.optim.lazy(optax.lion(0.5, weight_decay=0))
        >>> table = jnp.ones(3)
        >>> updates, _ = opt.update(jaxops.SelectedRows([1], 3, [7.0]), opt.init(table), table)
        >>> optax.apply_updates(table, updates)
        Array([1. , 0.5, 1. ], dtype=float32)
    """
    return _lazy(tx, gives_steps=False)


def lazy_optimizer(tx: optax.GradientTransformation) -> Optimizer:
    """`lazy` for a ``tx`` whose updates are the steps that the parameters take.

    A dense update is added by code that rounds to the nearest value, so that of a 16-bit parameter
    is rounded stochastically beforehand.
    """
    return _lazy(tx, gives_steps=True)


def _lazy(tx: optax.GradientTransformation, gives_steps: bool) -> Optimizer:
    dense = optax.with_extra_args_support(tx)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: PyTree
    ) -> tuple[PyTree, PyTree]:
        grads = jax.tree.leaves(updates, is_sparse)
        has_tables = any(map(is_sparse, grads))
        if not any(map(is_narrow, [*grads, *jax.tree.leaves(params)])):
            if has_tables:
                return _update_touched_rows(dense, updates, state, params, extra, widen=_as_it_is)
            return dense.update(updates, state, params, **extra)
        if has_tables:
            steps, fresh = _update_touched_rows(dense, updates, state, params, extra, widen=widened)
        else:
            steps, fresh = dense.update(*widened((updates, state, params)), **extra)
        steps = _narrowed_updates(steps, updates, params, gives_steps)
        return steps, jax.tree.map(stored_like, fresh, state)

    return optax.GradientTransformationExtraArgs(with_wide_state(tx.init), update)


def _as_it_is(tree: PyTree) -> PyTree:
    return tree


def _narrowed_updates(updates: PyTree, grads: PyTree, params: PyTree, are_steps: bool) -> PyTree:
    """Updates that were computed in float32, ready for parameters that have 16 bits."""

    def narrowed(update: PyTree, g: PyTree, param: PyTree) -> PyTree:
        if is_sparse(update):
            return with_role(update, Role.UPDATE) if is_narrow(g) or is_narrow(param) else update
        if are_steps and is_narrow(param):
            update = step_to_neighbour(update, param)
        return update.astype(g.dtype) if is_narrow(g) else update

    tree: TreeDef
    leaves, tree = jax.tree.flatten(grads, is_sparse)
    own_params = params_of(grads, params)
    return tree.unflatten(map(narrowed, tree.flatten_up_to(updates), leaves, own_params))


def _update_touched_rows(
    tx: optax.GradientTransformationExtraArgs,
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    extra: dict[str, PyTree],
    widen: Callable[[PyTree], PyTree],
) -> tuple[PyTree, PyTree]:
    """``tx.update`` of what ``widen`` makes of its arguments."""
    grads_tree: TreeDef
    state_tree: TreeDef
    named, grads_tree = jax.tree.flatten_with_path(grads, is_sparse)
    leaves = [_unbatched(g) if is_sparse(g) else widen(g) for _, g in named]
    builders = [ProgramBuilder(_name(path), g.shape) if is_sparse(g) else None for path, g in named]
    _refuse_catching_up(state)
    state_leaves, state_tree = jax.tree.flatten(state)
    owners = _state_owners(tx, grads_tree, leaves, builders, state)
    _refuse_accumulators(state, owners)
    own_params = params_of(grads, params)
    tables = {b: x for b, x in zip(builders, own_params) if b and x is not None}
    others = {_name(path): widen(x) for (path, g), x in zip(named, own_params) if not is_sparse(g)}

    def dense_update(grads: list[Any], state: list[Any], given: list[Any]) -> PyTree:
        by_name = others | {builder.name: x for builder, x in zip(tables, given)}
        tree = jax.tree.map_with_path(lambda path, x: by_name.get(_name(path), x), params)
        updates, new = tx.update(
            grads_tree.unflatten(grads), state_tree.unflatten(widen(state)), tree, **extra
        )
        return grads_tree.flatten_up_to(updates), state_tree.flatten_up_to(new)

    # The outputs of `dense_update` are the updates, then the state. Each table has some of them.
    outputs: dict[ProgramBuilder, list[int]] = {}
    for i, builder in enumerate([*builders, *owners]):
        if builder:
            outputs.setdefault(builder, []).append(i)
    stand_ins = list(leaves)
    for builder, (i, *of_state) in outputs.items():
        own_state = [state_leaves[j - len(leaves)] for j in of_state]
        stand_ins[i] = widen(_dense_type(leaves[i], builder.name, tables.get(builder), own_state))
    widening = {builder: jax.make_jaxpr(widen)(x) for builder, x in tables.items()}
    table_types = [x.out_avals[0] for x in widening.values()]
    jaxpr = jax.make_jaxpr(dense_update)(stand_ins, state_leaves, table_types)

    inputs = [Rows(b, Source("grad")) if b else g for g, b in zip(leaves, builders)]
    inputs += [b.add_operand("state", x) if b else x for x, b in zip(state_leaves, owners)]
    # A table enters its program only if the transformation reads it.
    for (b, x), is_read in zip(tables.items(), _inputs_read(jaxpr)[len(inputs) :]):
        inputs += evaluate(widening[b], [b.add_operand("read", x)]) if is_read else [x]
    results = evaluate(jaxpr, inputs)

    for i, builder in enumerate([*builders, *owners]):
        if not builder and isinstance(results[i], Rows):
            raise results[i].builder.not_row_local("keeps rows in a state that is not theirs")
        results[i] = results[i] if builder else computed(results[i])
    for builder, places in outputs.items():
        dtypes = [sharding.aval(jaxpr.out_avals[i]).dtype for i in places]
        fresh = _run_program(builder, leaves[places[0]], [results[i] for i in places], dtypes)
        for i, result in zip(places, fresh):
            results[i] = result
    count = len(leaves)
    return grads_tree.unflatten(results[:count]), state_tree.unflatten(results[count:])


def _run_program(
    builder: ProgramBuilder, g: SelectedRows, results: list[Rows], dtypes: list[np.dtype]
) -> list[SelectedRows | jax.Array]:
    """The update of one table, then each array of its new state. ``results`` have ``dtypes``."""
    # A wrapper may choose between the update and zeros like the gradient, so the two are alike.
    update_dtype = g.dtype if is_narrow(g) else dtypes[0]
    stored = [update_dtype, *(x.dtype for x in builder.operands["state"])]
    rounds = any(is_narrow_float(new) and new != old for new, old in zip(stored, dtypes))
    program = builder.build(results, update_dtype, rounds)
    operands = (tuple(builder.operands[kind]) for kind in ("state", "read", "shared"))  # type: ignore[index]
    sums = sums_of(g)
    update, *state = run_program(program, sums, g.height, *operands)
    if not program.update_reads_gradient:
        update = order_after(update, sums.rows, sums.values)
    return [from_sums(Sums(sums.rows, update, None), g.height, g.rows.size, update_dtype), *state]


def _name(path: KeyPath) -> str:
    return f"params{keystr(path)}"


def _unbatched(g: SelectedRows) -> SelectedRows:
    if g.rows.ndim != 1:
        raise ValueError(
            f"An optimizer takes a SelectedRows without batch axes, got rows of shape "
            f"{g.rows.shape}. Call it inside the vmap, or combine the examples first."
        )
    return check_changeable("update", g)


def _inputs_read(closed: jaxprs.AnyJaxpr) -> list[bool]:
    jaxpr, _ = jaxprs.open_jaxpr(closed)
    read = {x for eqn in jaxpr.eqns for x in eqn.invars if not isinstance(x, Literal)}
    return [x in read for x in jaxpr.invars]


def _dense_type(
    g: SelectedRows, name: str, param: jax.Array | None, state: list[jax.Array]
) -> jax.ShapeDtypeStruct:
    """The type of the dense gradient, which is sharded like its table or the table's state."""
    if param is not None and param.shape != g.shape:
        raise ValueError(f"The gradient of {name} must have shape {param.shape}, got {g.shape}")
    known = state if param is None else [param]
    like = next((jax.typeof(x) for x in known if x.shape == g.shape), jax.typeof(g.value))
    return jax.ShapeDtypeStruct(
        g.shape,
        g.dtype,
        sharding=None if like.sharding.mesh.empty else like.sharding,
        manual_axis_type=sharding.aval(g.value).manual_axis_type,
    )


def _state_owners(
    tx: optax.GradientTransformation,
    grads_tree: TreeDef,
    grads: Sequence[jax.Array | SelectedRows],
    builders: Owners,
    state: PyTree,
) -> Owners:
    """Find the state of each table, by giving each a height of its own and tracing ``init``."""
    by_height = {_PROBE_HEIGHT + i: builder for i, builder in enumerate(builders) if builder}
    probes = [
        jax.ShapeDtypeStruct((_PROBE_HEIGHT + i, *g.shape[1:]), g.dtype) if builder else g
        for i, (g, builder) in enumerate(zip(grads, builders))
    ]
    probed = jax.tree.leaves(jax.eval_shape(tx.init, grads_tree.unflatten(probes)))
    named = jax.tree.leaves_with_path(state)
    if len(probed) != len(named):
        raise ValueError(
            f"lazy: the state must come from init of the same parameters, which gives "
            f"{len(probed)} arrays; got {len(named)}"
        )
    owners = []
    for probe, (path, x) in zip(probed, named):
        owner = by_height.get(probe.shape[0]) if probe.shape else None
        expected = (owner.shape[0], *probe.shape[1:]) if owner else probe.shape
        if (shape := jax.typeof(x).shape) != expected:
            raise _state_mismatch(f"state{keystr(path)}", shape, expected, owner)
        owners.append(owner)
    return owners


def _state_mismatch(
    name: str, shape: tuple[int, ...], expected: tuple[int, ...], owner: ProgramBuilder | None
) -> ValueError:
    # A factored state swaps its axes when the probe is taller than the table is wide.
    is_factored = owner and len(shape) < len(owner.shape) and set(shape[:1]) <= set(owner.shape[1:])
    if owner and len(shape) == len(expected) and not is_factored:
        return ValueError(
            f"lazy: {name} has shape {shape}, but {owner.name} has shape {owner.shape}. The state "
            "must come from init of a table of that shape: after resizing a table, resize its "
            "state too, or call init again."
        )
    return ValueError(
        f"lazy: cannot map {name}, of shape {shape}, to rows. Each state array must have its "
        "table's height as its first axis, or not depend on it. Use jaxops.optim.densify() and "
        "the plain transformation."
    )


def _refuse_catching_up(state: PyTree) -> None:
    if states_within(state, CatchUpState):
        raise ValueError(
            "lazy: an optimizer with catch_up=True cannot go inside lazy, because the steps that a "
            "row misses would not pass through the rest. It takes sparse gradients as it is. Put "
            "any scaling into its learning_rate, and give optax.partition a tree of labels."
        )


def _refuse_accumulators(state: PyTree, owners: Owners) -> None:
    remaining = iter(owners)
    for node in jax.tree.leaves(state, lambda x: isinstance(x, _ACCUMULATOR_STATES)):
        own = [next(remaining) for _ in jax.tree.leaves(node)]
        if isinstance(node, _ACCUMULATOR_STATES) and (owner := next(filter(None, own), None)):
            raise ValueError(
                f"lazy: optax.apply_every and optax.MultiSteps would lose the gradients of rows of "
                f"{owner.name} that the last micro-batch does not touch. Use "
                "jaxops.optim.accumulate, with use_grad_mean=False for a sum."
            )
