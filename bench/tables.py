"""Make the tables of docs/benchmarks.md and the plot docs/ratios.svg from bench/results/."""

import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    sys.path[:1] = [str(root), str(root / "kernels")]  # a plain checkout will do
    from bench.publishing import publish

    publish(root / "bench" / "results", root / "docs")
