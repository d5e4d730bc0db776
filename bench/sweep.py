"""Time every layer and adapter against eager PyTorch on seeded random shapes, and list the worst gaps first."""

import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    sys.path[:1] = [str(root), str(root / "kernels")]  # a plain checkout will do
    from bench.recording import run_command
    from bench.sweeping import sweep

    run_command(sweep)
