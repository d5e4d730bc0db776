"""Time other tiles for the Triton kernels on this card, to choose those of gpu/settings.py. See --help."""

import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    sys.path[:1] = [str(root), str(root / "kernels")]  # a plain checkout will do
    from bench.recording import run_command
    from bench.tuning import tune

    run_command(tune)
