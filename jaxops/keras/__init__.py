"""Sparse gradients in Keras's ``fit``."""
