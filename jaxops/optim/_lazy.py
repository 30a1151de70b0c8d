"""Running a row-local optax transformation on the touched rows alone."""

from collections.abc import Sequence
from typing import Any

import jax
import optax
from jax.tree_util import keystr

from jaxops._base import sharding
from jaxops._base.row_program import Source
from jaxops._base.summation import Summation, most_distinct_rows
from jaxops.optim._row_tracing import Rows, Table, evaluate, force
from jaxops.optim._trees import params_of
from jaxops.primitives.find_runs import plan_sums
from jaxops.primitives.update_rows import update_rows_p
from jaxops.selected_rows import SelectedRows, assemble, checked, is_sparse, terms_of

# A height that no real axis has, for seeing which axes of a state follow a table's height.
_PROBE_HEIGHT = 2**31 + 11


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Run a row-local transformation on only the rows that a gradient touches.

    On dense leaves this is ``tx``, and its state is that of ``tx``. For a `SelectedRows` it merges
    duplicates, updates those rows of the state, and returns a `SelectedRows`. Other rows keep
    their state, and do not move. State without rows, such as a step count, advances every step.

    Args:
        tx: A transformation that computes each row from the same row of the gradient, state and
            parameter, and from values that no table enters.

    Raises:
        ValueError: From ``update``, if ``tx`` mixes rows or has a state that cannot be mapped
            to them.

    Example:
        >>> opt = jaxops.optim.lazy(optax.lion(0.5, weight_decay=0))
        >>> table = jnp.ones(3)
        >>> updates, _ = opt.update(jaxops.SelectedRows([1], 3, [7.0]), opt.init(table), table)
        >>> optax.apply_updates(table, updates)
        Array([1. , 0.5, 1. ], dtype=float32)
    """
    tx = optax.with_extra_args_support(tx)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if not any(map(is_sparse, jax.tree.leaves(updates, is_sparse))):
            return tx.update(updates, state, params, **extra)
        return _update_touched_rows(tx, updates, state, params, extra)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def _update_touched_rows(
    tx: Any, grads: Any, state: Any, params: Any, extra: dict[str, Any]
) -> tuple[Any, Any]:
    grads_tree: Any
    state_tree: Any
    named, grads_tree = jax.tree.flatten_with_path(grads, is_sparse)
    leaves = [_unbatched(g) if is_sparse(g) else g for _, g in named]
    tables = [Table(_name(path), g.shape) if is_sparse(g) else None for path, g in named]
    state_leaves, state_tree = jax.tree.flatten(state)
    owners = _state_owners(tx, grads_tree, leaves, tables, state)
    own = {
        table: x for table, x in zip(tables, params_of(grads, params)) if table and x is not None
    }

    def dense_update(grads: list[Any], state: list[Any], given: list[Any]) -> Any:
        names = {table.name: x for table, x in zip(own, given)}
        tree = jax.tree.map_with_path(lambda path, x: names.get(_name(path), x), params)
        updates, new = tx.update(
            grads_tree.unflatten(grads), state_tree.unflatten(state), tree, **extra
        )
        return grads_tree.flatten_up_to(updates), state_tree.flatten_up_to(new)

    stand_ins = [
        _dense_type(g, table, state_leaves, owners, own.get(table)) if table else g
        for g, table in zip(leaves, tables)
    ]
    jaxpr = jax.make_jaxpr(dense_update)(stand_ins, state_leaves, list(own.values()))
    inputs = [Rows(table, Source("grad")) if table else g for g, table in zip(leaves, tables)]
    inputs += [table.operand("state", x) if table else x for x, table in zip(state_leaves, owners)]
    inputs += [_parameter(own[table], table, jaxpr, i) for i, table in enumerate(own, len(inputs))]
    results = evaluate(jaxpr, inputs)

    places: dict[Table, list[int]] = {}
    for i, table in enumerate([*tables, *owners]):
        if table:
            places.setdefault(table, []).append(i)
        elif isinstance(results[i], Rows):
            raise results[i].table.refusal("keeps rows in a state that does not belong to them")
        else:
            results[i] = force(results[i])
    for table, (i, *rest) in places.items():
        program = table.program([results[j] for j in (i, *rest)], jaxpr.out_avals[i].dtype)
        operands = (tuple(table.operands[kind]) for kind in ("state", "read", "shared"))
        g = leaves[i]
        rows, *gradient = _distinct_rows(g)
        update, *fresh = jax.tree.leaves(
            update_rows_p(rows, *gradient, *operands, height=g.height, program=program)
        )
        results[i] = assemble(rows, g.height, update, merged=True)
        for j, x in zip(rest, fresh):
            results[j] = x
    count = len(leaves)
    return grads_tree.unflatten(results[:count]), state_tree.unflatten(results[count:])


def _name(path: Any) -> str:
    return f"params{keystr(path)}"


def _unbatched(g: SelectedRows) -> SelectedRows:
    if g.rows.ndim != 1:
        raise ValueError(
            f"An optimizer takes a SelectedRows without batch axes, got rows of shape "
            f"{g.rows.shape}. Call it inside the vmap, or combine the examples first."
        )
    return checked("merge_selected_rows", g)


def _distinct_rows(g: SelectedRows) -> tuple[jax.Array, jax.Array, Summation | None]:
    """The first operands of `update_rows`: merged rows, values, and how to sum those if need be."""
    if g._merged:
        return g.rows, g.value, None
    terms = terms_of(g)
    rows, summation = plan_sums(g.rows, terms, g.height, most_distinct_rows(g.rows.size, g.height))
    return rows, terms.values, summation


def _parameter(x: Any, table: Table, jaxpr: Any, position: int) -> Any:
    """A table enters its program only if the transformation reads it."""
    variable = jaxpr.jaxpr.invars[position]
    if any(atom is variable for eqn in jaxpr.jaxpr.eqns for atom in eqn.invars):
        return table.operand("read", x)
    return x


def _dense_type(
    g: SelectedRows, table: Table, state: list[Any], owners: list[Any], param: Any
) -> jax.ShapeDtypeStruct:
    """The type of the dense gradient, which is sharded like its table or the table's state."""
    if param is not None and param.shape != g.shape:
        raise ValueError(
            f"The gradient of {table.name} must have shape {param.shape}, got {g.shape}"
        )
    known = [param] * (param is not None) + [x for x, owner in zip(state, owners) if owner is table]
    like = next((jax.typeof(x) for x in known if x.shape == g.shape), jax.typeof(g.value))
    return jax.ShapeDtypeStruct(
        g.shape,
        g.dtype,
        sharding=None if like.sharding.mesh.empty else like.sharding,
        manual_axis_type=sharding.aval(g.value).manual_axis_type,
    )


def _state_owners(
    tx: Any, grads_tree: Any, grads: Sequence[Any], tables: Sequence[Table | None], state: Any
) -> list[Table | None]:
    """For each leaf of the state, the table whose rows its first axis runs over, if any."""
    by_height = {_PROBE_HEIGHT + i: table for i, table in enumerate(tables) if table}
    probes = [
        jax.ShapeDtypeStruct((_PROBE_HEIGHT + i, *g.shape[1:]), g.dtype) if table else g
        for i, (g, table) in enumerate(zip(grads, tables))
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
        if jax.typeof(x).shape != expected:
            raise ValueError(
                f"lazy: cannot map state{keystr(path)}, of shape {jax.typeof(x).shape}, to rows. "
                "Each state array must have its table's height as its first axis, or not depend "
                "on it. Use jaxops.optim.densify() and the plain transformation."
            )
        owners.append(owner)
    return owners
