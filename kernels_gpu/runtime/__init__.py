"""What all kernels share: tiles, and the way to launch."""
