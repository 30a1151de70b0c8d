"""Finding the tables among an optimizer's arguments, and the part of its state that each has."""

from dataclasses import dataclass, field

import jax
import optax
from jax.tree_util import keystr

from jaxops._jax import sharding
from jaxops._jax.pytrees import KeyPath, PyTree
from jaxops.optim._trees import params_of
from jaxops.sparse.selected_rows import SelectedRows, check_changeable, is_sparse

# A height that no real axis has, for seeing which axes of a state follow a table's height.
_PROBE_HEIGHT = 2**31 + 11
# These hold a row's gradient back for a later step, which might not touch that row.
_ACCUMULATOR_STATES = (optax.ApplyEvery, optax.MultiStepsState)


@dataclass(eq=False)
class Table:
    """A parameter whose gradient is sparse.

    Attributes:
        path: Where it is among the parameters.
        position: The number of its gradient among the leaves of the gradients.
        gradient: That gradient.
        param: The parameter, if the optimizer was given it.
        state: The arrays of the state that have its rows, by their numbers among the leaves.
    """

    path: KeyPath
    position: int
    gradient: SelectedRows
    param: jax.Array | None
    state: dict[int, jax.Array] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"params{keystr(self.path)}"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.gradient.shape

    def dense_gradient_type(self) -> jax.ShapeDtypeStruct:
        """It is sharded like the table, or failing that like its state."""
        known = self.state.values() if self.param is None else [self.param]
        like = jax.typeof(next((x for x in known if x.shape == self.shape), self.gradient.value))
        return jax.ShapeDtypeStruct(
            self.shape,
            self.gradient.dtype,
            sharding=None if like.sharding.mesh.empty else like.sharding,
            manual_axis_type=sharding.aval(self.gradient.value).manual_axis_type,
        )


def find_tables(
    tx: optax.GradientTransformation, grads: PyTree, state: PyTree, params: PyTree
) -> list[Table]:
    """A `Table` for each sparse leaf of ``grads``."""
    leaves = zip(jax.tree.leaves_with_path(grads, is_sparse), params_of(grads, params))
    tables = [
        Table(path, position, _check_unbatched(g), param)
        for position, ((path, g), param) in enumerate(leaves)
        if is_sparse(g)
    ]
    _share_out_state(tables, tx, grads, state)
    _refuse_accumulators(tables, state)
    for table in tables:
        if table.param is not None and table.param.shape != table.shape:
            raise ValueError(
                f"The gradient of {table.name} must have shape {table.param.shape}, "
                f"got {table.shape}"
            )
    return tables


def _check_unbatched(g: SelectedRows) -> SelectedRows:
    if g.rows.ndim != 1:
        raise ValueError(
            f"An optimizer takes a SelectedRows without batch axes, got rows of shape "
            f"{g.rows.shape}. Call it inside the vmap, or combine the examples first."
        )
    return check_changeable("update", g)


def _share_out_state(
    tables: list[Table], tx: optax.GradientTransformation, grads: PyTree, state: PyTree
) -> None:
    """Find the state of each table, by giving each a height of its own and tracing ``init``."""
    by_height = dict(enumerate(tables, _PROBE_HEIGHT))
    probes, tree = jax.tree.flatten(grads, is_sparse)
    for height, table in by_height.items():
        shape = (height, *table.shape[1:])
        probes[table.position] = jax.ShapeDtypeStruct(shape, table.gradient.dtype)
    probed = jax.tree.leaves(jax.eval_shape(tx.init, jax.tree.unflatten(tree, probes)))
    given = jax.tree.leaves_with_path(state)
    if len(probed) != len(given):
        raise ValueError(
            f"lazy: the state must come from init of the same parameters, which gives "
            f"{len(probed)} arrays; got {len(given)}"
        )
    for number, (probe, (path, x)) in enumerate(zip(probed, given)):
        owner = by_height.get(probe.shape[0]) if probe.shape else None
        expected = (owner.shape[0], *probe.shape[1:]) if owner else probe.shape
        if (shape := jax.typeof(x).shape) != expected:
            raise _state_mismatch(f"state{keystr(path)}", shape, expected, owner)
        if owner:
            owner.state[number] = x


def _state_mismatch(
    name: str, shape: tuple[int, ...], expected: tuple[int, ...], owner: Table | None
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


def _refuse_accumulators(tables: list[Table], state: PyTree) -> None:
    def is_accumulator(node: PyTree) -> bool:
        return isinstance(node, _ACCUMULATOR_STATES)

    nodes = jax.tree.leaves(state, is_accumulator)
    is_held_back = [is_accumulator(node) for node in nodes for _ in jax.tree.leaves(node)]
    for table in tables:
        if any(is_held_back[number] for number in table.state):
            raise ValueError(
                f"lazy: optax.apply_every and optax.MultiSteps would lose the gradients of rows of "
                f"{table.name} that the last micro-batch does not touch. Use "
                "jaxops.optim.accumulate, with use_grad_mean=False for a sum."
            )
