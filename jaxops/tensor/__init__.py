"""Paddle's dense tensor: a flat holder, the strides through which it is seen, and its sequences."""
