"""Splitting a traced optimizer update into shared work and a row program for each table.

Equations that depend on no table, such as a schedule, are evaluated as usual. The others are
recorded in a `RowProgram`, a list of primitives that a kernel runs on each touched row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxops._base import locality, stacks
from jaxops._base.row_program import RowOperands, RowProgram, Source, SourceKind, Step
from jaxops._base.summation import Summands
from jaxops._jax import jaxprs, kinds, primitives, sharding

# The value of a variable during `evaluate`: an array, a `Literal`, a `RowValue`, a
# `DeferredBroadcast` or `Noise`.
Value: TypeAlias = Any

_UNCHANGED = kinds.COPIES | kinds.PLACEMENTS


class RowValue(NamedTuple):
    """A value whose first axis runs over the rows of a table."""

    builder: "ProgramBuilder"
    source: Source


class DeferredBroadcast(NamedTuple):
    """A broadcast that is not made until we know whether it spans a whole table."""

    eqn: JaxprEqn
    operand: Value


class Noise(NamedTuple):
    """An array that was computed from a random key."""

    array: jax.Array


@dataclass(eq=False)
class ProgramBuilder:
    """The row program of one table while it is being recorded.

    Attributes:
        name: The name of the table, for error messages.
        shape: The shape of the table.
        is_stack: Whether the table is a stack, whose first two axes index rows. The program sees
            these axes reshaped into one.
        operands: The arrays that the program takes, by kind.
        steps: The program so far.
        elementwise: As in `RowProgram`.
        reads_param: Whether ``operands["read"][0]`` is the table itself.
    """

    name: str
    shape: tuple[int, ...]
    is_stack: bool
    operands: dict[SourceKind, list[Value]] = field(
        default_factory=lambda: {"state": [], "read": [], "shared": [], "constant": []}
    )
    steps: list[Step] = field(default_factory=list)
    elementwise: bool = True
    reads_param: bool = False

    def add_operand(self, kind: SourceKind, x: jax.Array | np.ndarray) -> RowValue:
        expected = self.shape if kind in ("state", "read") else ()
        self.elementwise &= np.shape(x) == expected
        self.operands[kind].append(self.flattened(x) if kind in ("state", "read") else x)
        return RowValue(self, Source(kind, len(self.operands[kind]) - 1))

    def flattened(self, x: Value) -> Value:
        if self.is_stack and np.shape(x)[:2] != self.shape[:2]:
            raise self.not_row_local("keeps or reads one number for each level of the stack")
        return stacks.flattened(x) if self.is_stack else x

    def can_hold(self, eqn: JaxprEqn) -> bool:
        """Whether an equation treats each row separately, and so can be a step of the program."""
        return _stays_in_rows(eqn, self.shape[0]) and not (
            self.is_stack and _as_one_table(eqn, self.shape) is None
        )

    def add_step(self, eqn: JaxprEqn, operands: Sequence[Value]) -> RowValue:
        sources = tuple(map(self.source_of, operands))
        if not _operand_shape(eqn) and eqn.params.get("shape") == self.shape:
            self.steps.append(Step(None, sources))
        else:
            self.elementwise &= eqn.primitive in kinds.ELEMENTWISE
            changes = _as_one_table(eqn, self.shape) if self.is_stack else None
            self.steps.append(Step.of(eqn, sources, **changes or {}))
        return RowValue(self, Source("step", len(self.steps) - 1))

    def source_of(self, x: Value) -> Source:
        """The `Source` of ``x`` in the program, after adding ``x`` to the program if necessary."""
        if isinstance(x, RowValue):
            if x.builder is not self:
                raise self.not_row_local(f"mixes its rows with those of {x.builder.name}")
            return x.source
        if isinstance(x, Literal):
            constant = np.asarray(x.val, sharding.aval(x.aval).dtype)
            return self.add_operand("constant", constant).source
        spans_rows = (
            isinstance(x, DeferredBroadcast) and x.eqn.params["shape"][:1] == self.shape[:1]
        )
        if spans_rows and self.can_hold(x.eqn):
            return self.add_step(x.eqn, [x.operand]).source
        array = computed(x)
        has_rows = np.shape(array)[:1] == self.shape[:1]
        if has_rows and isinstance(x, Noise):
            raise ValueError(
                f"lazy: the transformation draws random numbers for the whole of {self.name}, so a "
                "step would take time in proportion to the table and not to the batch. Add noise "
                "to the touched rows with jaxops.tree.map, or use jaxops.optim.densify() and the "
                "plain transformation."
            )
        return self.add_operand("read" if has_rows else "shared", array).source

    def build(
        self, update: Value, fresh: Sequence[Value], update_dtype: np.dtype, rounds: bool
    ) -> RowProgram:
        """The program that gives an update and each new state."""
        sources = self.source_of(update), tuple(map(self.source_of, fresh))
        constants = tuple((x.dtype, x.tobytes()) for x in self.operands["constant"])
        steps = tuple(self.steps)
        return RowProgram(
            steps,
            constants,
            *sources,
            update_dtype,
            self.elementwise,
            rounds,
            levels=self.shape[0] if self.is_stack else None,
        )

    def arrays_for(self, grad: Summands) -> RowOperands:
        """The operands of the finished program."""
        state, read, shared = self.operands["state"], self.operands["read"], self.operands["shared"]
        return RowOperands(grad, tuple(state), tuple(read), tuple(shared))

    def not_row_local(self, what: str) -> ValueError:
        return ValueError(
            f"lazy: the transformation is not row-local: for {self.name} it {what}. Clip with "
            "jaxops.optim.clip_by_global_norm, accumulate with jaxops.optim.accumulate, or use "
            "jaxops.optim.densify() and the plain transformation."
        )


def evaluate(closed: jaxprs.AnyJaxpr, inputs: Sequence[Value]) -> list[Value]:
    """Evaluate a jaxpr, but record each equation that reads a `RowValue` in its table's program."""

    def constant(atom: jaxprs.Atom, value: jax.Array) -> Value:
        return atom if isinstance(atom, Literal) and not np.ndim(value) else value

    return jaxprs.interpret(closed, inputs, lambda _, eqn, xs: _apply(eqn, xs), constant)


def computed(x: Value) -> jax.Array:
    """Materialize any `Value` other than a `RowValue` as an array."""
    if isinstance(x, DeferredBroadcast):
        return jaxprs.rebind(x.eqn, [computed(x.operand)])[0]
    if isinstance(x, Noise):
        return x.array
    return x.val if isinstance(x, Literal) else x


def _apply(eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    primitive = eqn.primitive
    builder = next((x.builder for x in operands if isinstance(x, RowValue)), None)
    if builder is None:
        if primitive is primitives.broadcast_in_dim_p:
            return [DeferredBroadcast(eqn, operands[0])]
        results = jaxprs.rebind(eqn, [computed(x) for x in operands])
        is_random = any(isinstance(x, Noise) for x in operands) or any(map(_is_key, eqn.invars))
        return [Noise(x) for x in results] if is_random else results
    if (body := jaxprs.callee(eqn)) is not None:
        return evaluate(body, operands)
    if primitive in _UNCHANGED:
        return operands
    if not builder.can_hold(eqn):
        raise builder.not_row_local(
            f"applies {primitive.name}, which is not known to treat each row on its own"
        )
    return [builder.add_step(eqn, operands)]


def _stays_in_rows(eqn: JaxprEqn, height: int) -> bool:
    """Whether an equation is row-local and has a single result, as a step of a program must.

    A program treats every operand whose first axis has length ``height`` as having the table's
    rows. So these must be exactly the operands that the equation reads row by row.
    """
    sources = locality.row_sources(eqn)
    if sources is None or eqn.primitive.multiple_results:
        return False
    keeps_height = jaxprs.array_type(eqn.outvars[0]).shape[0] == height
    return keeps_height and sources == locality.operands_of_height(eqn, height)


def _as_one_table(eqn: JaxprEqn, stack: tuple[int, ...]) -> dict[str, object] | None:
    """The new ``eqn.params`` for a stack that is reshaped to one table, or None if unsupported.

    Only the entries that change are returned.
    """
    params, shape = eqn.params, jaxprs.array_type(eqn.outvars[0]).shape
    if shape[:2] != stack[:2]:
        return None
    if eqn.primitive in kinds.ELEMENTWISE:
        has_rows = (jaxprs.array_type(x).shape[:2] in ((), stack[:2]) for x in eqn.invars)
        return {} if all(has_rows) else None
    if eqn.primitive in kinds.REDUCTIONS and 1 not in params["axes"]:
        return {"axes": tuple(axis - 1 for axis in params["axes"])}
    if eqn.primitive is primitives.broadcast_in_dim_p:
        axes = tuple(params["broadcast_dimensions"])
        if min(axes, default=2) >= 2 or (
            axes[:2] == (0, 1) and _operand_shape(eqn)[:2] == stack[:2]
        ):
            flat = (shape[0] * shape[1], *shape[2:])
            return {"shape": flat, "broadcast_dimensions": tuple(axis - 1 for axis in axes if axis)}
    return None


def _operand_shape(eqn: JaxprEqn) -> tuple[int, ...]:
    return sharding.aval(eqn.invars[0].aval).shape


def _is_key(atom: Var | Literal) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jax.dtypes.prng_key)
