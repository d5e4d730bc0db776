"""Check the kernels, run the GPU tests and record the GPU benchmarks, in under ten minutes. See --help."""

import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    sys.path[:1] = [str(root), str(root / "kernels")]  # a plain checkout will do
    from bench.recording import main

    main("gpu")
