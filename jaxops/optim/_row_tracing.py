"""Splitting a traced optimizer update into what is shared and a program for each table's rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxops._base import compat, sharding
from jaxops._base.row_program import RowProgram, Source, Step

_ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type cos cosh div eq erf erfc exp exp2 expm1 floor ge gt imag integer_pow
    is_finite le log log1p logistic lt max min mul ne neg nextafter not or pow real
    reduce_precision rem round rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh
    xor""".split()  # noqa: SIM905
)
_UNCHANGED = frozenset({"copy", "pvary", "reshard", "sharding_constraint"})
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class Rows(NamedTuple):
    """A value whose first axis runs over the rows of a table."""

    table: "Table"
    source: Source


class Broadcast(NamedTuple):
    """A broadcast that is not made until we know whether it spans a whole table."""

    eqn: JaxprEqn
    operand: Any


@dataclass(eq=False)
class Table:
    """The row program of one table while it is being written, and its operands."""

    name: str
    shape: tuple[int, ...]
    operands: dict[str, list[Any]] = field(
        default_factory=lambda: {"state": [], "read": [], "shared": [], "constant": []}
    )
    steps: list[Step] = field(default_factory=list)
    elementwise: bool = True

    def operand(self, kind: Any, x: Any) -> Rows:
        expected = self.shape if kind in ("state", "read") else ()
        self.elementwise &= np.shape(x) == expected
        self.operands[kind].append(x)
        return Rows(self, Source(kind, len(self.operands[kind]) - 1))

    def source(self, x: Any) -> Source:
        """Where the program finds ``x``, which is brought into it if need be."""
        if isinstance(x, Rows):
            if x.table is not self:
                raise self.refusal(f"mixes its rows with those of {x.table.name}")
            return x.source
        if isinstance(x, Literal):
            return self.operand("constant", np.asarray(x.val, sharding.aval(x.aval).dtype)).source
        if isinstance(x, Broadcast):
            eqn = x.eqn
            if eqn.params["shape"][:1] == self.shape[:1] and _stays_in_rows(eqn):
                return self.step(eqn, [x.operand]).source
            x = force(x)
        return self.operand("read" if np.shape(x)[:1] == self.shape[:1] else "shared", x).source

    def step(self, eqn: JaxprEqn, operands: Sequence[Any]) -> Rows:
        sources = tuple(map(self.source, operands))
        if not _operand_shape(eqn) and eqn.params.get("shape") == self.shape:
            self.steps.append(Step(None, sources))
        else:
            self.elementwise &= eqn.primitive.name in _ELEMENTWISE
            params = {k: None if "sharding" in k else v for k, v in eqn.params.items()}
            self.steps.append(Step(eqn.primitive, sources, tuple(sorted(params.items()))))
        return Rows(self, Source("step", len(self.steps) - 1))

    def program(self, results: Sequence[Any], update_dtype: Any) -> RowProgram:
        sources = tuple(map(self.source, results))
        constants = tuple((x.dtype, x.tobytes()) for x in self.operands["constant"])
        return RowProgram(tuple(self.steps), constants, sources, update_dtype, self.elementwise)

    def refusal(self, what: str) -> ValueError:
        return ValueError(
            f"lazy: the transformation is not row-local: for {self.name} it {what}. Clip with "
            "jaxops.optim.clip_by_global_norm, accumulate with jaxops.optim.accumulate, or use "
            "jaxops.optim.densify() and the plain transformation."
        )


def evaluate(closed: Any, inputs: Sequence[Any]) -> list[Any]:
    """Run a jaxpr, but add each equation that touches `Rows` to its table's program instead."""
    jaxpr, consts = compat.open_jaxpr(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs]))

    def read(atom: Any) -> Any:
        if isinstance(atom, Literal):
            return atom.val if np.ndim(atom.val) else atom
        return values[atom]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _apply(eqn, [read(x) for x in eqn.invars])))
    return [read(x) for x in jaxpr.outvars]


def force(x: Any) -> Any:
    """The array that a value of `evaluate` other than `Rows` stands for."""
    if isinstance(x, Broadcast):
        return compat.rebind(x.eqn, [force(x.operand)])[0]
    return x.val if isinstance(x, Literal) else x


def _apply(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    name = eqn.primitive.name
    table = next((x.table for x in operands if isinstance(x, Rows)), None)
    if table is None:
        if name == "broadcast_in_dim":
            return [Broadcast(eqn, operands[0])]
        return compat.rebind(eqn, [force(x) for x in operands])
    if name in _CALLS:
        return evaluate(eqn.params[_CALLS[name]], operands)
    if name in _UNCHANGED:
        return operands
    if not _stays_in_rows(eqn):
        raise table.refusal(f"applies {name}, which is not known to treat each row on its own")
    return [table.step(eqn, operands)]


def _stays_in_rows(eqn: JaxprEqn) -> bool:
    """Whether each row of the result depends on the same row of the operands alone."""
    name, params = eqn.primitive.name, eqn.params
    if name in _ELEMENTWISE:
        return True
    before = _operand_shape(eqn)
    if name == "broadcast_in_dim":
        return not before or params["broadcast_dimensions"][0] == 0
    if name == "reshape":
        return params["dimensions"] is None and params["new_sizes"][:1] == before[:1]
    if name.startswith(("reduce_", "arg")):
        return 0 not in params.get("axes", (0,))
    if name.startswith("cum"):
        return params["axis"] != 0
    return name == "squeeze" and 0 not in params["dimensions"]


def _operand_shape(eqn: Any) -> tuple[int, ...]:
    return eqn.invars[0].aval.shape
