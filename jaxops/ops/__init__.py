"""The public operators. Each turns its arguments into arrays and binds a primitive."""
