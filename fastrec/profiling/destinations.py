"""Checks the files to write before the work starts."""

import gzip
from contextlib import suppress
from pathlib import Path

from fastrec.files import PathLike, real_path, require_writable

# What an earlier file of each kind has near its start.
MARKS = {"html": b'content="fastrec profile"', "json": b'"fastrec_profile"', "trace": b'"schemaVersion"'}


def check_destinations(**paths: PathLike | None) -> None:
    """An earlier page, JSON file or trace may be replaced. Any other file, such as the log, may not."""
    given = {kind: Path(path) for kind, path in paths.items() if path is not None}
    if len({real_path(path) for path in given.values()}) < len(given):
        raise ValueError(f"give different files to {' and '.join(f'--{kind}' for kind in given)}")
    for kind, path in given.items():
        if path.exists() and not path.is_file():
            raise OSError(f"{path} is a folder, a device or a pipe: give --{kind} the name of a file")
        if path.exists() and path.stat().st_size and MARKS[kind] not in _start_of(path):
            raise FileExistsError(f"{path} exists and was not written by --{kind}: choose another path or remove it")
        require_writable(path)


def _start_of(path: Path) -> bytes:
    with suppress(gzip.BadGzipFile, EOFError), gzip.open(path) as packed:  # PyTorch compresses a trace named *.gz
        return packed.read(1024)
    with path.open("rb") as plain:
        return plain.read(1024)
