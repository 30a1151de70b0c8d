"""What the state dict of one of Paddle's optimizers says of each weight.

Its keys are ``<internal name>[_fp32_master_0][_<optimizer's name>]_<accumulator>_0``, beside
``"master_weights"`` and ``"LR_Scheduler"``. No hyperparameter is among them, and no count of steps.
"""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxops.paddle_files.arrays import NAME_TABLE

ADAM = "Adam or AdamW"
ADAGRAD = "Adagrad"
MOMENTUM = "Momentum"
_ACCUMULATORS = {
    ADAM: {"moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc"},
    ADAGRAD: {"moment"},
    MOMENTUM: {"velocity"},
}


class SavedWeight(NamedTuple):
    """A weight that Paddle trained.

    Attributes:
        key: Its key in the model's state dict.
        name: Its internal name, which tied weights share.
        value: The weight.
        master: Its float32 original, if it has 16 bits and the optimizer kept one.
        accumulators: What the optimizer kept for it, by Paddle's names, such as ``"moment1"``.
    """

    key: str
    name: str
    value: np.ndarray
    master: np.ndarray | None
    accumulators: dict[str, np.ndarray]

    @property
    def optimizer(self) -> str:
        """Which optimizer has these accumulators."""
        for optimizer, names in _ACCUMULATORS.items():
            if names == self.accumulators.keys():
                return optimizer
        return f"an optimizer that keeps {', '.join(sorted(self.accumulators))}"


class Steps(NamedTuple):
    """How many steps Adam took. If its powers have underflowed, that is only a lower bound."""

    number: int
    is_exact: bool


def trained_weights(weights: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, SavedWeight]:
    """Those of ``weights`` for which ``saved`` has a state, by their keys."""
    # In a static graph's state dict, the keys are the internal names.
    names = weights.get(NAME_TABLE, {key: key for key in weights})
    accumulators = _accumulators_by_name(saved, set(names.values()))
    masters = saved.get("master_weights", {})
    return {
        key: SavedWeight(key, name, np.asarray(weights[key]), masters.get(name), accumulators[name])
        for key, name in names.items()
        if key in weights and name in accumulators
    }


def _accumulators_by_name(
    saved: Mapping[str, Any], names: Collection[str]
) -> dict[str, dict[str, np.ndarray]]:
    known = "|".join(set().union(*_ACCUMULATORS.values()))
    found: dict[str, dict[str, np.ndarray]] = {}
    for key, array in saved.items():
        stem = re.sub(r"_\d+$", "", key)
        # One name may start with another, so the longest wins.
        starts = [stem[: gap.start()] for gap in re.finditer("_", stem)]
        if name := next((start for start in reversed(starts) if start in names), None):
            rest = re.sub(r"^_(fp32_master_\d+_)?", "", stem.removeprefix(name))
            accumulator = re.sub(rf".*_({known})$", r"\1", rest)
            own = found.setdefault(name, {})
            own[key if accumulator in own else accumulator] = array
    return found


def adam_steps(weight: SavedWeight, betas: tuple[float, float]) -> Steps | None:
    """The steps that the powers of ``betas`` tell, or None if they are powers of other numbers."""
    powers = (np.ravel(weight.accumulators[f"beta{i}_pow_acc"])[0] for i in (1, 2))
    first, second = map(_steps_to, powers, betas)
    if first is None or second is None:
        return None
    longer = max(first, second)
    exact = {steps.number for steps in (first, second) if steps.is_exact}
    return longer if exact <= {longer.number} else None


def _steps_to(power: np.floating, beta: float) -> Steps | None:
    """The power starts at ``beta``, and each step multiplies it by ``beta`` and rounds it."""
    factor, tiny = power.dtype.type(beta), np.finfo(power.dtype).tiny
    if 0 <= power < tiny:
        return Steps(int(math.log(tiny, factor)) - 1 if factor else 0, is_exact=False)
    if not (0 < power < 1 and factor > 0):
        return None
    exponent = max(1, round(math.log(power, factor)))
    product = np.full(exponent, factor).cumprod()[-1]
    is_power = abs(product / power - 1) <= 4 * np.finfo(power.dtype).eps
    return Steps(exponent - 1, is_exact=True) if is_power else None
