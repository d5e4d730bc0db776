"""A text file, compressed or not, as blocks of whole lines."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from fastrec.data.events.errors import LogError

BLOCK_SIZE = 16 << 20  # characters
MAX_LINE = 16 << 20
COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}


class Lines:
    """Reads a file front to back with every line end as "\\n", and counts the lines."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self.name = name
        self.number = 1  # of the next line
        self._stream = stream
        self._returned = ""

    def read(self, size: int | None = None) -> str:
        """Return whole lines of about `size` characters, and nothing at the end of the file."""
        text, self._returned = self._returned + self._stream.read(size or BLOCK_SIZE), ""
        if text and not text.endswith("\n"):
            rest = self._stream.readline(MAX_LINE)
            if len(rest) == MAX_LINE:
                line = self.number + text.count("\n")
                raise LogError(f"{self.name}, line {line}: longer than the limit of {MAX_LINE:,} characters")
            text += rest.removesuffix("\n") + "\n"
        self._check_decoded(text)
        self.number += text.count("\n")
        return text

    def unread(self, lines: list[str]) -> None:
        """Put back the last lines that were read."""
        self._returned = "".join(lines)
        self.number -= len(lines)

    def _check_decoded(self, text: str) -> None:
        position = text.find("\0")
        try:
            text.isascii() or text.encode()  # bytes that did not decode are lone surrogates, which do not encode
        except UnicodeEncodeError as error:
            position = error.start
        if position >= 0:
            line = self.number + text.count("\n", 0, position)
            cause = "a NUL character is not" if text[position] == "\0" else "this is not"
            raise LogError(
                f"{self.name}, line {line}: {cause} {self._stream.encoding.removesuffix('-sig').upper()} text. "
                "Save the file as CSV in UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16"
            )


def split_lines(text: str) -> list[str]:
    """Split at "\\n" alone and keep it. `str.splitlines` also splits at characters that a value may hold."""
    return io.StringIO(text, newline="\n").readlines()


@contextmanager
def open_lines(path: Path, encoding: str | None) -> Iterator[Lines]:
    """Open a text file, decompressing it as its suffix says."""
    with pa.input_stream(str(path), COMPRESSED.get(path.suffix.lower())) as raw:
        codec = "utf-8-sig" if (encoding or "utf8").lower().replace("-", "") == "utf8" else encoding
        try:
            stream = io.TextIOWrapper(raw, codec, errors="surrogateescape")
        except LookupError:
            raise LogError(f"{encoding!r} is not an encoding: try utf-8, cp1252 or utf-16") from None
        yield Lines(stream, str(path))
