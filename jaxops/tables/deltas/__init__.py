"""Incremental checkpoints, which store only changed rows. `chain` has the public functions."""
