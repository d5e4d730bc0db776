"""What the Triton kernels share: launching, launch settings, tiles, and work split by rows."""
