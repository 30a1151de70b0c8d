"""What one supported version of JAX has or does, and another does not."""

from typing import Any

import jax

# Before 0.12, XLA:CPU scatters into a bfloat16 array by converting all of it to float32.
CPU_WIDENS_BFLOAT16_SCATTER = jax.__version_info__ < (0, 12)

# Not every version exports this class.
DynamicSlice: Any = type(jax.ds(0, 1))
