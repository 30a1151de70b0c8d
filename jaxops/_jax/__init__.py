"""All that may break with a new JAX. Importing it traces nothing, and needs no one primitive."""
