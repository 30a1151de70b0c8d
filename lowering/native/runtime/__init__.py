"""What all native kernels share: their types and vectors, and the bridge to XLA."""
