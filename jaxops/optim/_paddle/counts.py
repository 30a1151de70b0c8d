"""Recovering optax's step counts from Paddle's powers of the betas and its scheduler's state."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxops.paddle_files.optimizer_state import ADAM, SavedWeight, adam_steps

# Once the powers of the betas are below this, the count has no effect on Adam's step.
_FADED = 1e-6


@dataclass(frozen=True)
class Counter:
    """The arguments of `from_paddle` that affect step counts, and the scheduler's state, if any."""

    betas: tuple[float, float]
    steps: int | None
    sparse: Collection[str]
    scheduler: Mapping[str, Any] | None

    def of_weight(self, weight: SavedWeight) -> int:
        """The step count that gives ``weight`` the same bias correction as in Paddle's Adam."""
        found = adam_steps(weight, self.betas)
        if found is not None:
            number = found.number if found.is_exact else max(found.number, self.steps or 0)
        elif self.steps is not None:
            number = self.steps
        else:
            raise ValueError(
                f"from_paddle: Paddle's Adam did not have betas={self.betas}: the powers that it "
                f"saved for {weight.key!r} do not match them. Pass its beta1 and beta2 as betas, "
                "and give opt the same values. If they differ between parameters, give steps."
            )
        return number + (weight.key in self.sparse)

    def shared_by(self, weights: Iterable[SavedWeight]) -> int:
        """The single step count of an Adam that updates all of ``weights``."""
        counts = {weight.key: self.of_weight(weight) for weight in weights}
        least, most = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
        if counts[least] != counts[most] and max(self.betas) ** counts[least] > _FADED:
            raise ValueError(
                f"from_paddle: an Adam has one count, but {least!r} needs {counts[least]} and "
                f"{most!r} needs {counts[most]}. Give each its own Adam, with optax.partition."
            )
        return counts[most]

    def of_schedules(self, weights: Iterable[SavedWeight]) -> int:
        """The step at which optax's schedules resume.

        Paddle's scheduler may count epochs, so its position is used only if Adam's count supports
        it.
        """
        if self.steps is not None:
            return self.steps
        told = (adam_steps(weight, self.betas) for weight in weights if weight.optimizer == ADAM)
        adam = max(filter(None, told), default=None)
        position = None if self.scheduler is None else self.scheduler.get("last_epoch")
        if adam is not None and adam.is_exact and position in (None, adam.number):
            return adam.number
        if adam is not None and not adam.is_exact and (position or 0) > adam.number:
            return int(position or 0)
        facts = "saved has no count of steps"
        if adam is not None:
            facts = f"Adam took {'' if adam.is_exact else 'at least '}{adam.number} steps"
        if position is not None:
            facts += f", and Paddle's scheduler is at {position}, in steps or in epochs"
        raise ValueError(
            "from_paddle: give steps, the step count from which the schedule of opt resumes: "
            f"{facts}."
        )
