"""fastrec beside PyTorch: the cases, and how they are measured. docs/benchmarks.md describes the method."""
