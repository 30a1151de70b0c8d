"""Running a dense optax transformation on the touched rows alone."""
