"""What all kernels share: their view of memory, tiles, and the routes from a kernel to a GPU."""
