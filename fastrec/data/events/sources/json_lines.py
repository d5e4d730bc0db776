"""JSON Lines. Values are read as text, so that no id is rounded."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastrec.data.events.errors import LogError
from fastrec.data.events.sources.chunk import Chunk, Request, plain_name, quoted
from fastrec.data.events.sources.lines import Lines
from fastrec.data.events.sources.sql import select

_KEYS = "SELECT CASE WHEN starts_with(text, '{') AND json_valid(text) THEN json_keys(text) END AS keys FROM source"
_VALUES = "SELECT json_extract_string(text, $pointers::VARCHAR[]) AS cells FROM source"


def read_json_lines(lines: Lines, request: Request) -> Iterator[Chunk]:
    """Yield one row for each object. A key that an object lacks is a missing value."""
    seen: dict[str, None] = {}  # keys, in order
    while True:
        first = lines.number
        if not (block := lines.read()):
            break
        text = pc.utf8_trim_whitespace(pc.split_pattern(pa.array([block]), "\n").flatten())
        keys = select(_KEYS, text)["keys"]
        valid = keys.is_valid().to_numpy()
        broken = np.flatnonzero(~valid & pc.not_equal(text, "").to_numpy(zero_copy_only=False))
        if len(broken):
            cause = f"expected one whole JSON object on each line, found {quoted(text[broken[0]])}"
            request.malformed(f"{lines.name}, line {first + broken[0]}", cause, len(broken))
        seen.update(dict.fromkeys(pc.list_flatten(keys).unique().to_pylist()))
        if valid.any():
            yield _extract(text.filter(valid), list(seen), request, lines.name, first + np.flatnonzero(valid))
    if lines.number == 1:
        raise LogError(f"{lines.name}: the file is empty")


def _extract(objects: pa.Array, keys: list[str], request: Request, source: str, numbers: np.ndarray) -> Chunk:
    request.locate(keys, f"{source}, line {numbers[0]}")
    if not request.whole_rows:
        wanted = set(map(plain_name, (*request.required, *request.optional)))
        keys = [key for key in keys if plain_name(key) in wanted]
    pointers = ["/" + key.replace("~", "~0").replace("/", "~1") for key in keys]
    cells = select(_VALUES, objects, pointers=pointers)["cells"]
    table = pa.table([pc.list_element(cells, i) for i in range(len(keys))], keys)
    return Chunk(table, request.locate(keys, source), source, "line", numbers)
