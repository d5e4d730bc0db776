"""Write bench/results/ into the tables of the README and of docs/, and draw docs/ratios.svg."""

import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    sys.path[:1] = [str(root), str(root / "kernels")]  # a plain checkout will do
    from bench.publishing import publish

    publish(root)
