"""Finding the parameters with sparse gradients, and the arrays of the state that belong to each."""

from dataclasses import dataclass, field

import jax
import optax
from jax.tree_util import keystr

from jaxops._jax import sharding
from jaxops._jax.pytrees import KeyPath, PyTree
from jaxops.optim._row_states import find_row_states
from jaxops.optim._trees import for_each_row, params_of
from jaxops.sparse.parts import Parts
from jaxops.sparse.selected_rows import SelectedRows, changeable_parts, is_sparse

# These defer a row's gradient to a later step, which might not touch that row.
_ACCUMULATOR_STATES = (optax.ApplyEvery, optax.MultiStepsState)


@dataclass(eq=False)
class SparseParam:
    """A parameter whose gradient is sparse.

    Attributes:
        path: The key path of the parameter.
        position: The index of its gradient among the leaves of the gradients.
        gradient: The sparse gradient.
        param: The parameter, if the optimizer was given it.
        state: The arrays of the state that have an entry for each of its rows, keyed by leaf index.
    """

    path: KeyPath
    position: int
    gradient: Parts
    param: jax.Array | None
    state: dict[int, jax.Array] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"params{keystr(self.path)}"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.gradient.shape

    def dense_gradient_type(self) -> jax.ShapeDtypeStruct:
        """The type of the dense gradient, sharded like the parameter, or else like its state."""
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
) -> list[SparseParam]:
    """A `SparseParam` for each sparse leaf of ``grads``."""
    leaves = zip(jax.tree.leaves_with_path(grads, is_sparse), params_of(grads, params))
    tables = [
        SparseParam(path, position, _check_unbatched(g), param)
        for position, ((path, g), param) in enumerate(leaves)
        if is_sparse(g)
    ]
    _assign_state_arrays(tables, tx, grads, state)
    _refuse_accumulators(tables, state)
    for table in tables:
        if table.param is not None and table.param.shape != table.shape:
            raise ValueError(
                f"The gradient of {table.name} must have shape {table.param.shape}, "
                f"got {table.shape}"
            )
    return tables


def _check_unbatched(gradient: SelectedRows) -> Parts:
    g = changeable_parts("update", gradient)
    if g.rows.ndim != 1:
        raise ValueError(
            f"An optimizer takes a SelectedRows without batch axes, got rows of shape "
            f"{g.rows.shape}. Call it inside the vmap, or combine the examples first."
        )
    return g


def _assign_state_arrays(
    tables: list[SparseParam], tx: optax.GradientTransformation, grads: PyTree, state: PyTree
) -> None:
    def init(dense: list[jax.Array]) -> PyTree:
        rest = iter(dense)
        return tx.init(
            jax.tree.map(lambda g: next(rest) if is_sparse(g) else g, grads, is_leaf=is_sparse)
        )

    remedy = "Use jaxops.optim.densify() and the plain transformation."
    gradients = {table.path: table.gradient for table in tables}
    leaves = jax.tree.leaves(state)
    for table, numbers in zip(tables, find_row_states("lazy", init, gradients, state, remedy)):
        table.state = {number: leaves[number] for number in numbers}
        if table.gradient.levels is not None:
            table.state = {n: for_each_row(x, table.shape[:2]) for n, x in table.state.items()}


def _refuse_accumulators(tables: list[SparseParam], state: PyTree) -> None:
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
