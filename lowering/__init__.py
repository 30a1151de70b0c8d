"""XLA lowerings: plain functions from arrays to arrays, the default on every platform."""
