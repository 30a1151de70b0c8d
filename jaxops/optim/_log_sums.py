"""Running sums of logarithms, which give the product of a factor over any range of steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

# Replaces log(0). Its exponential is zero in float32, and unlike -inf it can be subtracted again.
LEAST_LOG = -200.0


class LogSum(NamedTuple):
    """A compensated (Kahan) sum, so that a small term still counts after billions of steps.

    Attributes:
        high: The sum, rounded.
        low: The rounding error of ``high``.
    """

    high: jax.Array
    low: jax.Array

    def plus(self, term: jax.Array) -> "LogSum":
        """The sum with one more term."""
        term = jnp.maximum(term, LEAST_LOG) + self.low
        high = self.high + term
        return LogSum(high, term - (high - self.high))

    def since(self, earlier: "LogSum") -> jax.Array:
        """The sum of the terms that came after ``earlier``."""
        return (self.high - earlier.high) + (self.low - earlier.low)
