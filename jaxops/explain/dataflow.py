"""A jaxpr as one graph of values and operations, with its calls and control flow opened up."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from jaxops._jax import control_flow, jaxprs, primitives, scopes
from jaxops.explain.accesses import HANDED_ON, Access, Touch, accesses
from jaxops.lookups.sources import user_line

Vertex = TypeVar("Vertex")


@dataclass(eq=False)
class StepValue:
    """An array in the step.

    Attributes:
        shape: Its shape, which inside ``shard_map`` is that of a shard.
        makers: What computes it. A result of ``cond`` and the carry of a loop have several.
        uses: The uses that some result or effect of the step depends on.
    """

    shape: tuple[int, ...]
    makers: list["Operation"] = field(default_factory=list)
    uses: list["Use"] = field(default_factory=list)


@dataclass(eq=False)
class Operation:
    """An equation, or the passage of one value into or out of the body of an equation.

    Attributes:
        calls: The equation, preceded by the calls that lead to it.
        operands: What it takes.
        accesses: How it touches each.
        results: What it gives.
        order: Its position in the step.
    """

    calls: tuple[JaxprEqn, ...]
    operands: Sequence[StepValue]
    accesses: Sequence[Access]
    results: Sequence[StepValue]
    order: int

    @property
    def primitive(self) -> Primitive:
        return self.calls[-1].primitive

    @property
    def source(self) -> str | None:
        return user_line(self.calls)

    @property
    def is_in_loss(self) -> bool:
        """Whether it is in the forward pass of something that is differentiated."""
        return self.is_under("jvp") and not self.is_under("transpose")

    def is_within(self, scope: str) -> bool:
        """Whether it is part of the work of ours that one of `scopes` marks."""
        return scopes.is_within(scope, self.calls)

    def is_under(self, transformation: str) -> bool:
        """Whether JAX made it in a ``"jvp"``, a ``"transpose"`` or the like."""
        return scopes.is_under(transformation, self.calls)


class Use(NamedTuple):
    """One operand of an operation."""

    operation: Operation
    position: int

    @property
    def operand(self) -> StepValue:
        return self.operation.operands[self.position]

    @property
    def access(self) -> Access:
        return self.operation.accesses[self.position]

    @property
    def successor(self) -> StepValue | None:
        """The result that takes over the operand's buffer, if one does."""
        result = self.access.result
        return None if result is None else self.operation.results[result]


class Dataflow:
    """The graph of a jaxpr.

    Attributes:
        inputs: The values that the jaxpr takes.
        outputs: Those that it returns.
        operations: All that an output or an effect depends on, in order.
    """

    def __init__(self, closed: jaxprs.AnyJaxpr) -> None:
        self.operations: list[Operation] = []
        self._effects: list[Operation] = []
        self.inputs = _values(jaxprs.open_jaxpr(closed)[0].invars)
        self.outputs = self._add_jaxpr(closed, self.inputs, ())
        self._keep_what_is_needed()

    def _add_jaxpr(
        self, closed: jaxprs.AnyJaxpr, inputs: Sequence[StepValue], calls: tuple[JaxprEqn, ...]
    ) -> list[StepValue]:
        def add(_: int, eqn: JaxprEqn, operands: list[StepValue]) -> list[StepValue]:
            return self._add_equation((*calls, eqn), operands)

        return jaxprs.interpret(closed, inputs, add, constant=lambda atom, _: _values([atom])[0])

    def _add_equation(
        self, calls: tuple[JaxprEqn, ...], operands: list[StepValue]
    ) -> list[StepValue]:
        eqn = calls[-1]
        primitive, params = eqn.primitive, eqn.params
        if (body := jaxprs.callee(eqn)) is not None:
            return self._add_jaxpr(body, operands, calls)
        results = _values(eqn.outvars)
        if primitive is primitives.shard_map_p:
            shards = _values(jaxprs.open_jaxpr(params["jaxpr"])[0].invars)
            self._link(calls, operands, shards)
            self._link(calls, self._add_jaxpr(params["jaxpr"], shards, calls), results)
        elif primitive is primitives.cond_p:
            for branch in params["branches"]:
                chosen = self._add_jaxpr(branch, operands[1:], calls)
                self._link(calls, chosen, results, decided_by=operands[:1])
        elif primitive is primitives.scan_p:
            self._add_scan(calls, operands, results)
        elif primitive is primitives.while_p:
            self._add_while(calls, operands, results)
        else:
            operation = self._add(calls, operands, accesses(eqn), results)
            if eqn.effects:
                self._effects.append(operation)
        return results

    def _add_scan(
        self, calls: tuple[JaxprEqn, ...], operands: list[StepValue], results: list[StepValue]
    ) -> None:
        body = calls[-1].params["jaxpr"]
        roles = control_flow.scan_roles(calls[-1])
        inputs = _values(jaxprs.open_jaxpr(body)[0].invars)
        for operand, inner, role in zip(operands, inputs, roles):
            self._link(calls, [operand], [inner], in_place=role != "scanned")
        outputs = self._add_jaxpr(body, inputs, calls)
        carry = [x for x, role in zip(inputs, roles) if role == "carry"]
        count = len(carry)
        self._link(calls, outputs[:count], carry)
        self._link(calls, carry, results[:count])
        self._link(calls, outputs[count:], results[count:], in_place=False)

    def _add_while(
        self, calls: tuple[JaxprEqn, ...], operands: list[StepValue], results: list[StepValue]
    ) -> None:
        params = calls[-1].params
        tested = params["cond_nconsts"]
        count = tested + params["body_nconsts"]
        carry = _values(calls[-1].outvars)
        self._link(calls, operands[count:], carry)
        test = self._add_jaxpr(params["cond_jaxpr"], operands[:tested] + carry, calls)
        outputs = self._add_jaxpr(params["body_jaxpr"], operands[tested:count] + carry, calls)
        self._link(calls, outputs, carry)
        self._link(calls, carry, results, decided_by=test)

    def _link(
        self,
        calls: tuple[JaxprEqn, ...],
        sources: Sequence[StepValue],
        targets: Sequence[StepValue],
        *,
        in_place: bool = True,
        decided_by: Sequence[StepValue] = (),
    ) -> None:
        whole = Access(Touch.WHOLE)
        touches = [Access(Touch.NOTHING, 0) if in_place else whole, *(whole for _ in decided_by)]
        for source, target in zip(sources, targets):
            self._add(calls, [source, *decided_by], touches, [target])

    def _add(
        self,
        calls: tuple[JaxprEqn, ...],
        operands: Sequence[StepValue],
        touches: Sequence[Access],
        results: Sequence[StepValue],
    ) -> Operation:
        operation = Operation(calls, operands, touches, results, len(self.operations))
        self.operations.append(operation)
        for x in results:
            x.makers.append(operation)
        return operation

    def _keep_what_is_needed(self) -> None:
        def needs(value: StepValue) -> Iterable[StepValue]:
            for maker in value.makers:
                if maker.primitive in HANDED_ON:
                    yield maker.operands[maker.results.index(value)]
                else:
                    yield from maker.operands

        observed = [x for operation in self._effects for x in operation.operands]
        needed = reachable([*self.outputs, *observed], needs)
        kept = {maker for x in needed for maker in x.makers}.union(self._effects)
        self.operations = [x for x in self.operations if x in kept]
        for operation in self.operations:
            for position, operand in enumerate(operation.operands):
                if operand in needed:
                    operand.uses.append(Use(operation, position))


def reachable(
    starts: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]]
) -> set[Vertex]:
    """``starts``, their neighbours, and so on."""
    found = set(starts)
    pending = list(found)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def uses_of(values: Iterable[StepValue]) -> list[Use]:
    """In the order of the step."""
    uses = (use for x in values for use in x.uses)
    return sorted(uses, key=lambda use: (use.operation.order, use.position))


def versions_of(value: StepValue) -> set[StepValue]:
    """A value, and those that take over its buffer as it is handed on and written to."""
    return reachable([value], lambda x: filter(None, (use.successor for use in x.uses)))


def is_filled(value: StepValue) -> bool:
    """Whether an array is filled with one number, as zeros are."""
    sources = reachable([value], lambda x: (y for maker in x.makers for y in maker.operands))
    return all(x.makers or not x.shape for x in sources)


def _values(atoms: Sequence[Var | Literal]) -> list[StepValue]:
    return [StepValue(getattr(x.aval, "shape", ())) for x in atoms]
