"""The row-sparse container, and what keeps other people's tree code from spoiling it."""
