"""Runs a script in a fresh interpreter, for what a process settles once: caches, vector widths and thread pools."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(script, *paths, **environment):
    """Returns the finished process. A variable that is None is removed from its environment."""
    search = os.pathsep.join(map(str, (*paths, ROOT, ROOT / "kernels")))
    merged = {key: str(value) for key, value in (os.environ | environment).items() if value is not None}
    command = [sys.executable, "-B", "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=merged | {"PYTHONPATH": search}, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done
