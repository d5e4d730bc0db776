"""How much memory a measurement may take."""

from contextlib import suppress
from pathlib import Path

import torch

CGROUPS = Path("/sys/fs/cgroup")
# A container's limit and its use, in versions 2 and 1. The machine's own figures know nothing of them.
CGROUP_FILES = (("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    import psutil

    free = psutil.virtual_memory().available
    for files in CGROUP_FILES:
        with suppress(OSError, ValueError):  # no such file, or a limit of "max"
            limit, used = (int((CGROUPS / name).read_text()) for name in files)
            free = min(free, limit - used + _cached_bytes(CGROUPS / files[0]))
    return free


def _cached_bytes(limit_file: Path) -> int:
    """Files that a container has read count as its use, but give way."""
    counts = dict(line.split() for line in limit_file.with_name("memory.stat").read_text().splitlines())
    return int(counts.get("inactive_file", 0)) + int(counts.get("active_file", 0))
