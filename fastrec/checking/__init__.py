"""Shows that the kernels are right on this machine, and that they compile for cards that it lacks."""
