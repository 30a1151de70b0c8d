"""Taking a ``cond``, ``scan`` or ``checkpoint`` apart, and making it again around new bodies.

Each has a method ``rebuild(run_body, operands, array, extra)``, which gives its results and what
the body gave beside its outputs:

- ``run_body(number, inputs, extra)`` gives the outputs of a body, and any pytree beside them.
- ``operands`` may be anything. The bodies close over them, so they get them as they are.
- ``array`` gives the array of an operand that JAX must see: an index, a carry, or what is scanned.
- ``extra`` is a pytree for the body. A ``scan`` gives each step a slice, and stacks what it gives.

Two that are equal rebuild alike.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxops._jax import primitives
from jaxops._jax.jaxprs import AnyJaxpr
from jaxops._jax.pytrees import PyTree

Held = TypeVar("Held")
ScanRole: TypeAlias = Literal["constant", "carry", "scanned"]
Results: TypeAlias = tuple[list[jax.Array], PyTree]
Body: TypeAlias = Callable[[int, Sequence[Held | jax.Array], PyTree], Results]
ToArray: TypeAlias = Callable[[Held], jax.Array]


@dataclass(frozen=True)
class Cond:
    """A ``cond`` or ``switch``, or with ``platforms`` a ``platform_dependent``."""

    branch_count: int
    platforms: tuple[tuple[str, ...] | None, ...] | None

    def rebuild(
        self, run_body: Body[Held], operands: Sequence[Held], array: ToArray[Held], extra: PyTree
    ) -> Results:
        index, *inputs = operands
        branches = [partial(run_body, n, inputs, extra) for n in range(self.branch_count)]
        if self.platforms is None:
            return lax.switch(array(index), branches)
        by_platform = {
            name: branch
            for branch, names in zip(branches, self.platforms)
            for name in names or ["default"]
        }
        return lax.platform_dependent(**by_platform)


@dataclass(frozen=True)
class Checkpoint:
    """A ``jax.checkpoint``."""

    policy: Callable[..., bool] | None
    prevent_cse: bool

    def rebuild(
        self, run_body: Body[Held], operands: Sequence[Held], array: ToArray[Held], extra: PyTree
    ) -> Results:
        body = partial(run_body, 0, operands)
        return jax.checkpoint(body, policy=self.policy, prevent_cse=self.prevent_cse)(extra)


@dataclass(frozen=True)
class Scan:
    """A ``scan``. Its constants come first among the operands, and then its carry."""

    roles: tuple[ScanRole, ...]
    length: int
    reverse: bool
    unroll: int

    def rebuild(
        self, run_body: Body[Held], operands: Sequence[Held], array: ToArray[Held], extra: PyTree
    ) -> Results:
        def with_role(role: ScanRole) -> list[Held]:
            return [x for x, own in zip(operands, self.roles) if own == role]

        def step(carry: list[jax.Array], slices: Results) -> tuple[list[jax.Array], Results]:
            scanned, extra = slices
            outputs, beside = run_body(0, [*with_role("constant"), *carry, *scanned], extra)
            return outputs[: len(carry)], (outputs[len(carry) :], beside)

        start = [array(x) for x in with_role("carry")]
        scanned = [array(x) for x in with_role("scanned")]
        carry, per_step = lax.scan(
            step, start, (scanned, extra), self.length, self.reverse, self.unroll
        )
        stacked, beside = per_step
        return carry + stacked, beside


@dataclass(frozen=True)
class While:
    """A ``while_loop``, whose bodies are its test and its step. It gives nothing beside results.

    Its operands are the constants of the test, those of the step, and then the carry.
    """

    test_constants: int
    step_constants: int

    def split(self, operands: Sequence[Held]) -> tuple[Sequence[Held], ...]:
        """The three kinds of operand."""
        first, second = self.test_constants, self.test_constants + self.step_constants
        return operands[:first], operands[first:second], operands[second:]

    def rebuild(
        self, run_body: Body[Held], operands: Sequence[Held], array: ToArray[Held], extra: PyTree
    ) -> Results:
        *constants, start = self.split(operands)

        def run(number: int, carry: list[jax.Array]) -> list[jax.Array]:
            return run_body(number, [*constants[number], *carry], extra)[0]

        return lax.while_loop(lambda x: run(0, x)[0], partial(run, 1), [*map(array, start)]), None


ControlFlow: TypeAlias = Cond | Checkpoint | Scan | While


def take_apart(eqn: JaxprEqn) -> tuple[ControlFlow, Sequence[AnyJaxpr]] | None:
    """What it takes to make an equation again, and its bodies. None if it is none of the three."""
    params = eqn.params
    if eqn.primitive is primitives.cond_p:
        return Cond(len(params["branches"]), params.get("branches_platforms")), params["branches"]
    if eqn.primitive is primitives.remat_p:
        prevent_cse = bool(np.any(params["prevent_cse"]))  # It may be given for each operand.
        return Checkpoint(params["policy"], prevent_cse), [params["jaxpr"]]
    if eqn.primitive is primitives.scan_p:
        scan = Scan(scan_roles(eqn), params["length"], params["reverse"], params["unroll"])
        return scan, [params["jaxpr"]]
    return None


def take_apart_while(eqn: JaxprEqn) -> tuple[While, Sequence[AnyJaxpr]] | None:
    """The same for a ``while_loop``, which only work that needs no derivative can enter.

    None also if ``vmap`` has given each example a test of its own.
    """
    params = eqn.params
    if eqn.primitive is not primitives.while_p or params["cond_jaxpr"].out_avals[0].shape:
        return None
    loop = While(params["cond_nconsts"], params["body_nconsts"])
    return loop, [params["cond_jaxpr"], params["body_jaxpr"]]


def scan_roles(eqn: JaxprEqn) -> tuple[ScanRole, ...]:
    """What each operand of a ``scan`` equation is to its body."""
    params = eqn.params
    if "num_consts" in params:
        consts, carry = params["num_consts"], params["num_carry"]
    else:
        consts, carry, _ = (len(list(group)) for group in params["ft_in"].unpack())
    roles: list[ScanRole] = ["constant"] * consts
    roles += ["carry"] * carry
    roles += ["scanned"] * (len(eqn.invars) - len(roles))
    return tuple(roles)
