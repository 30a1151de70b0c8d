"""Reading NumPy's indices and Paddle's slices, and assigning through them."""
