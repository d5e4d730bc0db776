"""Files and data frames as chunks of rows. Nothing here knows what a column means."""

import glob
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from fastrec.data.events.errors import LogError
from fastrec.data.events.sources.chunk import Chunk, Request
from fastrec.data.events.sources.delimited import read_delimited
from fastrec.data.events.sources.json_lines import read_json_lines
from fastrec.data.events.sources.lines import COMPRESSED, open_lines
from fastrec.data.events.sources.typed import FRAME, read_frame, read_parquet

__all__ = ["Chunk", "Request", "Source"]

PARQUET = (".parquet", ".parq", ".pq")
JSON_LINES = (".jsonl", ".ndjson", ".json")
UNREADABLE = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".tgz", ".xz", ".7z", ".feather", ".pkl", ".bin", ".safetensors")


class Source:
    """A path, a glob, a folder of files, a list of those, or a data frame. It can be read more than once."""

    def __init__(self, source: Any) -> None:
        self._frame, self._files = None, []
        if isinstance(source, str | os.PathLike | list | tuple):
            patterns = [os.fspath(part) for part in (source if isinstance(source, list | tuple) else [source])]
            self.name = ", ".join(patterns)
            # A file counts once, even if a link or a second pattern leads to it too.
            self._files = list({file.resolve(): file for part in patterns for file in _find_files(part)}.values())
            return
        self.name = FRAME
        self._frame = source.collect() if hasattr(source, "collect_schema") and hasattr(source, "collect") else source
        if isinstance(self._frame, pa.RecordBatchReader):
            self._frame = self._frame.read_all()
        if not any((isinstance(source, Mapping), *(hasattr(self._frame, a) for a in ("iloc", "__arrow_c_stream__")))):
            raise TypeError(f"expected a path or a pandas, Polars or Arrow frame, not {type(source).__name__}")

    def chunks(self, request: Request) -> Iterator[Chunk]:
        """Yield the rows in order, file by file."""
        if self._frame is not None:
            yield from read_frame(self._frame, request)
        for path in self._files:
            try:
                yield from _read_file(path, request)
            except (OSError, UnicodeError, pa.ArrowException) as error:
                raise LogError(f"{path} cannot be read: {error}") from None


def _find_files(pattern: str) -> list[Path]:
    if not pattern:  # which as a path is the working folder
        raise LogError("the path is empty")
    path = Path(pattern).expanduser()
    matches = [path]
    if not path.exists():  # so that log[1].csv is a name, not a pattern
        found = map(Path, glob.glob(str(path), recursive=True))
        matches = [match for match in found if not (match.name.startswith("_") and match.is_dir())]
    visited: set[Path] = set()
    if not (files := sorted(file for match in matches for file in _files_under(match, visited))):
        raise LogError(f"{pattern}: {'the folder holds no files' if visited else 'no such file'}")
    return files


def _files_under(path: Path, visited: set[Path]) -> Iterator[Path]:
    """A file itself, or a folder's files without the markers that Spark and its like start with _ or a dot."""
    if path.is_file():
        yield path
    elif not path.exists():
        raise LogError(f"{path} is a link to a file that does not exist")
    elif not path.is_dir():
        raise LogError(f"{path} is not a regular file: write what a pipe gives to a file first")
    elif path.resolve() not in visited:
        visited.add(path.resolve())
        for child in sorted(path.iterdir()):
            if child.name[0] not in "._":
                yield from _files_under(child, visited)


def _read_file(path: Path, request: Request) -> Iterator[Chunk]:
    suffix = (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()
    if suffix in UNREADABLE:
        raise LogError(f"{path}: {suffix} files are not read: give CSV, TSV or JSON Lines (gzip is fine), or Parquet")
    if suffix in PARQUET:
        yield from read_parquet(path, request)
    else:
        with open_lines(path, request.options.encoding) as lines:
            yield from (read_json_lines if suffix in JSON_LINES else read_delimited)(lines, request)
