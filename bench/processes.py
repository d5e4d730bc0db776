"""Times a whole process, started as from a user's shell."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Finished(NamedTuple):
    seconds: float
    peak_gigabytes: float  # resident; Linux counts it from the parent's size, so keep the parent small
    out: str
    err: str


def run_module(*arguments: object, **variables: str) -> Finished:
    """Run `python -m ARGUMENTS` from this checkout, with further environment variables. A failure ends the script."""
    # The allocator settings of the other benchmarks keep freed memory, and a user's shell has none of them.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    environment |= {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")]), **variables}
    command = [sys.executable, "-m", *map(str, arguments)]
    with TemporaryFile("w+") as out, TemporaryFile("w+") as err:
        started = time.perf_counter()
        process = subprocess.Popen(command, env=environment, stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        out.seek(0), err.seek(0)
        if process.returncode:
            raise SystemExit(f"{err.read()}{' '.join(command)} ended with status {process.returncode}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Finished(seconds, round(peak / 1e9, 2), out.read(), err.read())
