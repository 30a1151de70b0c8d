"""XLA lowerings, which are complete on every platform: one module for each primitive."""
