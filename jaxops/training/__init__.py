"""Whole training steps in each framework, applying updates, and sums across devices."""
