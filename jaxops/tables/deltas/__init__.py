"""Shipping the rows of a tree that changed. `chain` has the public functions."""
