"""Speed and memory targets. Run them all with ``python -m benchmarks``."""
