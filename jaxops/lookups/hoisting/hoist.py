"""Moving lookups ahead of the row-local work on a table: ``f(table)[ids]`` to ``f(table[ids])``.

The jaxpr is traced again. Every equation runs as it did, and `row_local` notes beside its results
how to compute some of their rows. A lookup in such a result gets a short table, of just the rows
that it names, and the work on all the rows is dropped unless something else needs it. What is left
reads the table by plain lookups, which `survey` knows.
"""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxops._base.dtypes import saturate_to_int32
from jaxops._base.rows import is_live, names_row, per_row
from jaxops._jax import control_flow, jaxprs, primitives, sharding
from jaxops._jax.jaxprs import array_type
from jaxops.lookups import equations
from jaxops.lookups.hoisting import row_local
from jaxops.lookups.hoisting.row_local import Lineage, Node, RowChoice
from jaxops.lookups.sources import is_library_jit
from jaxops.lookups.survey import keeps_table
from jaxops.primitives.embedding import embedding_p
from jaxops.primitives.embedding_bag import embedding_bag_p

# Rows are computed by recursion, which branches wherever they move. A longer chain than this is
# the model itself, and not work on a table.
_GREATEST_DEPTH = 120
_DEPTH_OF_A_MOVE = 20
_LEAST_ENTRIES_OF_A_HUGE_ROW = 256


def hoist_lookups(
    closed: ClosedJaxpr, inputs: Sequence[jax.Array], tables: Collection[int]
) -> ClosedJaxpr:
    """A jaxpr with the same values and derivatives, traced on ``inputs``. It may be ``closed``."""
    if not tables:
        return closed
    hoister = _Hoister()

    def run(*arrays: jax.Array) -> list[jax.Array]:
        lineages = (Lineage.TABLE if i in tables else Lineage.OTHER for i in range(len(arrays)))
        return hoister.run_body(closed, list(map(Node, arrays, lineages)))

    jaxpr, consts = jaxprs.open_jaxpr(jax.make_jaxpr(run)(*inputs))
    if not hoister.has_hoisted:
        return closed
    needed, _ = jaxprs.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, needed, consts))(*inputs)


@dataclass
class _Hoister:
    has_hoisted: bool = False

    def run_body(self, closed: jaxprs.AnyJaxpr, inputs: Sequence[Node]) -> list[jax.Array]:
        return [x.whole for x in self.run(closed, inputs)]

    def run(
        self, closed: jaxprs.AnyJaxpr, inputs: Sequence[Node], library_call: JaxprEqn | None = None
    ) -> list[Node]:
        """The outputs. Within a library's jit, every equation takes the source line of the call."""

        def apply(_: int, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
            if library_call is not None:
                eqn = eqn.replace(source_info=library_call.source_info)
            if eqn.primitive is primitives.jit_p and any(x.lineage for x in operands):
                return self.inline(eqn, operands, bool(library_call) or is_library_jit(eqn))
            return self.run_equation(eqn, operands)

        return jaxprs.interpret(closed, inputs, apply, constant=lambda atom, value: Node(value))

    def inline(self, eqn: JaxprEqn, operands: list[Node], is_library: bool) -> list[Node]:
        body = eqn.params["jaxpr"]
        with jaxprs.at_source_of(eqn):
            inputs = list(map(_placed, operands, jaxprs.open_jaxpr(body)[0].invars))
            results = self.run(body, inputs, eqn if is_library else None)
            return list(map(_placed, results, eqn.outvars))

    def run_equation(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        if any(x.lineage for x in operands):
            with jaxprs.at_source_of(eqn):
                if parts := control_flow.take_apart(eqn):
                    return self.run_control_flow(*parts, operands)
                if (found := _hoisted_lookup(eqn, operands)) is not None:
                    self.has_hoisted = True
                    return [Node(found)]
        nodes = _nodes(eqn, operands, jaxprs.rebind(eqn, [x.whole for x in operands]))
        if _is_short_window(eqn) and nodes[0].compute:
            return [self.look_up_window(eqn, operands[0], nodes[0])]
        return nodes

    def look_up_window(self, eqn: JaxprEqn, table: Node, window: Node) -> Node:
        """A short slice is a lookup of its rows, so what follows is not work on a table."""
        if _needs_hoisting(eqn, table):
            self.has_hoisted = True
            with jaxprs.at_source_of(eqn):
                found = RowChoice(lax.iota(jnp.int32, window.whole.shape[0])).of(window)
                window = replace(window, whole=sharding.conform(found, array_type(eqn.outvars[0])))
        return replace(window, lineage=Lineage.OTHER)

    def run_control_flow(
        self,
        flow: control_flow.ControlFlow,
        bodies: Sequence[jaxprs.AnyJaxpr],
        operands: list[Node],
    ) -> list[Node]:
        """The bodies close over their operands, and so over the ways to compute their rows."""

        def run_body(
            number: int, inputs: Sequence[Node | jax.Array], _: None
        ) -> control_flow.Results:
            nodes = [x if isinstance(x, Node) else Node(x) for x in inputs]
            return self.run_body(bodies[number], nodes), None

        results, _ = flow.rebuild(run_body, operands, lambda node: node.whole, None)
        return list(map(Node, results))


def _nodes(eqn: JaxprEqn, operands: list[Node], results: list[jax.Array]) -> list[Node]:
    """The results of an equation, each with a way to compute its rows if there is one."""
    if keeps_table(eqn) and operands[0].lineage is Lineage.TABLE:
        return [Node(results[0], Lineage.TABLE)]
    if (rule := row_local.rule_for(eqn)) is None:
        return list(map(Node, results))
    sources = [operands[i] for i in rule.sources]
    depth = max((x.depth for x in sources), default=0)
    depth += _DEPTH_OF_A_MOVE if rule.moves_rows else 1
    if depth > _GREATEST_DEPTH:
        return list(map(Node, results))

    def compute(position: int, rows: RowChoice) -> jax.Array:
        with jaxprs.at_source_of(eqn):
            return rule.compute(eqn, operands, rows)[position]

    lineage = Lineage.DERIVED if any(x.lineage for x in sources) else Lineage.OTHER
    return [Node(x, lineage, functools.partial(compute, i), depth) for i, x in enumerate(results)]


def _placed(node: Node, variable: Var) -> Node:
    """As a ``jit`` would place it on an explicit mesh."""
    aval = variable.aval
    if not isinstance(aval, ShapedArray) or not aval.sharding.mesh.explicit_axes:
        return node
    whole = sharding.conform(node.whole, aval)
    return node if whole is node.whole else replace(node, whole=whole)


def _needs_hoisting(eqn: JaxprEqn, table: Node) -> bool:
    """Whether an equation that reads some rows is more than a plain lookup in a plain table."""
    if table.lineage is Lineage.TABLE:
        return equations.rule_for(eqn, batch_rank=0) is None
    return table.lineage is Lineage.DERIVED


def _is_short_window(eqn: JaxprEqn) -> bool:
    """A slice of most of the rows is no lookup, though there may be one in its result."""
    if eqn.primitive not in (primitives.slice_p, primitives.dynamic_slice_p):
        return False
    match array_type(eqn.outvars[0]).shape, array_type(eqn.invars[0]).shape:
        case (int(count), *_), (int(height), *_):
            return 2 * count <= height
    return False


def _hoisted_lookup(eqn: JaxprEqn, operands: list[Node]) -> jax.Array | None:
    """The result of a lookup by ids that needs hoisting. None for any other equation."""
    if eqn.primitive in (embedding_p.primitive, embedding_bag_p.primitive):
        if (
            operands[1].lineage is not Lineage.DERIVED
            or equations.rule_for(eqn, batch_rank=0) is None
        ):
            return None
        found = _hoisted_embedding(eqn, *operands)
    elif eqn.primitive is primitives.gather_p and _needs_hoisting(eqn, operands[0]):
        numbers = eqn.params["dimension_numbers"]
        takes_single_rows = 0 in numbers.start_index_map and eqn.params["slice_sizes"][0] == 1
        if (
            not takes_single_rows
            or numbers.operand_batching_dims
            or _reads_little_of_huge_rows(eqn)
        ):
            return None
        found = _hoisted_gather(eqn, *operands)
    else:
        return None
    return sharding.conform(found, array_type(eqn.outvars[0]))


def _reads_little_of_huge_rows(eqn: JaxprEqn) -> bool:
    """Whether this is ``x[i, j]``, for which a whole row for each ``i`` would be ``x`` or more."""
    shape, numbers = array_type(eqn.invars[0]).shape, eqn.params["dimension_numbers"]
    inner = math.prod(shape[axis] for axis in numbers.collapsed_slice_dims if axis != 0)
    count = math.prod(array_type(eqn.invars[1]).shape[:-1])
    if not isinstance(inner, int) or inner < _LEAST_ENTRIES_OF_A_HUGE_ROW:
        return False
    return isinstance(shape[0], int) and (not isinstance(count, int) or count >= shape[0])


def _hoisted_embedding(eqn: JaxprEqn, given: Node, table: Node, *others: Node) -> jax.Array:
    ids = _whole_int32(given)
    is_named = names_row(ids, eqn.params["padding_idx"])
    exists = is_live(ids, table.whole.shape[0])
    short, positions = _short_table(table, ids, is_named & exists)
    positions = jnp.where(is_named, jnp.where(exists, positions, short.shape[0]), -1)
    return row_local.bind(eqn, [positions, short, *(x.whole for x in others)], padding_idx=-1)[0]


def _hoisted_gather(eqn: JaxprEqn, table: Node, given: Node) -> jax.Array:
    """The gather itself then takes the columns, and fills in for what is out of range."""
    indices, mode = _whole_int32(given), eqn.params["mode"]
    column = eqn.params["dimension_numbers"].start_index_map.index(0)
    ids = indices[..., column]
    has_gradient = is_live(ids, table.whole.shape[0]) | (mode == lax.GatherScatterMode.CLIP)
    short, positions = _short_table(table, ids, has_gradient)
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        positions = jnp.where(has_gradient, positions, -1)
    elif mode != lax.GatherScatterMode.CLIP and ids.size != 0:
        # The nearest row is read, but nothing that went into it gets a gradient.
        short = jnp.where(
            per_row(has_gradient.ravel(), short.ndim), short, lax.stop_gradient(short)
        )
    parts = indices[..., :column], positions[..., None], indices[..., column + 1 :]
    hints = {"unique_indices": False, "indices_are_sorted": False}
    return row_local.bind(eqn, [short, jnp.concatenate(parts, -1)], **hints)[0]


def _short_table(
    table: Node, ids: jax.Array, has_gradient: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A table with the nearest row to each id, and the position in it of each id."""
    rows = RowChoice(jnp.clip(ids.ravel(), 0, table.whole.shape[0] - 1), has_gradient.ravel())
    if ids.size == 0:  # Even an empty lookup needs a table that has a row.
        rows = RowChoice(jnp.zeros(1, jnp.int32), jnp.zeros(1, bool))
    return rows.of(table), lax.iota(jnp.int32, ids.size).reshape(ids.shape)


def _whole_int32(ids: Node) -> jax.Array:
    array = jnp.asarray(ids.whole)
    return saturate_to_int32(sharding.unsplit(array, array.ndim))
