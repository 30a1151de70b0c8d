"""What a `SelectedRows` is for. That is part of its tree structure, so ``jit`` keeps it."""

import enum
from dataclasses import dataclass
from typing import NoReturn


class Role(enum.IntEnum):
    """A combination of several `SelectedRows` has the greatest of their roles."""

    # A gradient, or anything else that is not one of the two below.
    PLAIN = 0
    # The update of a 16-bit table. Adding it to the table rounds stochastically.
    UPDATE = 1
    # The update of an optimizer with `catch_up=True`. It also must reach its table as it is.
    FINAL = 2


@dataclass(eq=False)
class Structure:
    """The static part of a `SelectedRows` that is not plain. That of a plain one is its height.

    Attributes:
        height: The height.
        role: The role, or None for zeros that were made in the shape of a gradient. Wrappers such
            as ``optax.apply_if_finite`` return those from one branch of a ``cond``, and an update
            from the other, so the zeros take the role of the first structure that they meet.
    """

    height: int
    role: Role | None

    def decided_role(self) -> Role:
        """Zeros whose role is asked for become plain, so that no cache takes them for an update."""
        if self.role is None:
            self.role = Role.PLAIN
        return self.role

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            other = Structure(other, Role.PLAIN)
        if not isinstance(other, Structure):
            return NotImplemented
        if self.height != other.height:
            return False
        if self.role is None:
            self.role = other.role
        elif other.role is None:
            other.role = self.role
        return self.role == other.role

    def __hash__(self) -> int:
        return hash(self.height)

    def __repr__(self) -> str:
        return f"{self.height}{_DESCRIPTIONS.get(self.role, '')}"


_DESCRIPTIONS: dict[Role | None, str] = {
    Role.UPDATE: ", the update of a 16-bit table",
    Role.FINAL: ", the update of an optimizer with catch_up=True",
}


def refuse_change_of_final_update(op: str) -> NoReturn:
    raise TypeError(
        f"{op}: the updates of an optimizer with catch_up=True must be applied as they are, "
        "because the steps that a row misses would not be changed in the same way. Put that "
        "optimizer last in its chain, with any scaling in its learning_rate. Freeze with "
        "optax.partition, and skip steps with optax.apply_if_finite around it. Or do without "
        "catch_up."
    )
