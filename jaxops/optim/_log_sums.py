"""The product of a factor over any stretch of steps, from a running sum of its logarithms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

# In place of the logarithm of zero. Its exponential is zero in float32, and it cancels.
LEAST_LOG = -200.0


class LogSum(NamedTuple):
    """A sum in two parts, so that a small term still counts after billions of steps.

    Attributes:
        high: The sum, rounded.
        low: What that rounding left out.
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
