"""What the Numba kernels share: the JIT policy, threads, vectors and matrix tiles. Nothing here imports torch."""
