"""What primitives and back ends agree on: rows, sums, row programs, bags, windows and dtypes."""
