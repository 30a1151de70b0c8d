"""All that may break with a new JAX."""
