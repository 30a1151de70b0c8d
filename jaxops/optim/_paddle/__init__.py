"""Resuming a run of one of Paddle's optimizers."""
