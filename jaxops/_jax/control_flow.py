"""Taking a ``cond``, ``scan`` or ``checkpoint`` apart, and making it again around new bodies."""

from typing import Literal, TypeAlias

from jax.extend.core import JaxprEqn

ScanRole: TypeAlias = Literal["constant", "carry", "scanned"]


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
