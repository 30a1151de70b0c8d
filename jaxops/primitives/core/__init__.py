"""What all primitives share: `define`, the batching rule, and the choice of implementation."""
