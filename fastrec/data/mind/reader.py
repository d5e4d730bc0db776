"""Reads news.tsv and behaviors.tsv."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastrec.data.ahead import map_ahead
from fastrec.data.mind.lines import Column, Layout, read_rows
from fastrec.data.mind.packed import Packed
from fastrec.data.mind.split import HISTORY_LENGTH, Impressions, News
from fastrec.files import PathLike
from fastrec.progress import progress_bar

NEWS_FILE, BEHAVIORS_FILE = "news.tsv", "behaviors.tsv"
ROWS_PER_CHUNK = 50_000  # bounds the text held in memory
LOOKUP_THREADS = 4  # Arrow looks ids up without the GIL, in four times as long as Python takes to split the rows

NEWS = Layout(
    "4 to 8: id, category, subcategory, title, and optionally abstract, URL and two lists of entities",
    width=8,
    least=4,
    wanted=(
        Column(0, ("id", "newsid", "articleid", "nid")),
        Column(1, ("category", "vert"), optional=True),
        Column(2, ("subcategory", "subvert"), optional=True),
        Column(3, ("title", "headline")),
        Column(4, ("abstract", "body", "text"), optional=True),
    ),
)
BEHAVIORS = Layout(
    "5: impression id, user, time, history, candidates",
    width=5,
    least=5,
    wanted=(
        Column(0, ("id", "impressionid")),
        Column(3, ("history", "clickhistory", "userhistory", "clickednews")),
        Column(4, ("impressions", "impression", "candidates")),
    ),
)


def find_split(folder: PathLike, *names: str) -> Path | None:
    """The subfolder with one of these names, also as MIND's archives spell them (MINDsmall_train)."""
    folder = Path(folder)
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder: MIND data is a folder of {NEWS_FILE} and {BEHAVIORS_FILE}")
    found = sorted(
        child for child in folder.iterdir() if child.is_dir() and child.name.lower().rpartition("_")[2] in names
    )
    if len(found) > 1:
        raise ValueError(f"{folder} holds both {found[0].name} and {found[1].name}: keep one of them there")
    return found[0] if found else None


def find_file(folder: Path, name: str) -> Path | None:
    """The folder's file `name`, in any letter case, perhaps compressed. Failing that, a copy saved as CSV or text."""
    children = {child.name.lower(): child for child in sorted(folder.glob("*"))}
    stem = Path(name).stem
    spellings = (stem + suffix + packing for suffix in (".tsv", ".csv", ".txt") for packing in ("", ".gz"))
    return next((children[spelling] for spelling in spellings if spelling in children), None)


def file_in(path: PathLike, name: str) -> Path:
    """`path` itself, or if that is a folder, its file `name`."""
    path = Path(path)
    if (found := find_file(path, name) if path.is_dir() else path) is None:
        raise FileNotFoundError(f"{path} has no {name}")
    return found


def read_news(path: PathLike) -> News:
    """Read a news.tsv, or the one in a split's folder. An article may be listed again with the same content."""
    path = file_in(path, NEWS_FILE)
    articles: dict[str, list[str]] = {}
    for line, fields in read_rows(path, NEWS):
        if len(fields[0].split()) != 1:
            raise ValueError(f"{path}, line {line}: the article id {fields[0][:40]!r} is empty or holds a space")
        if articles.setdefault(fields[0], fields) != fields:
            raise ValueError(f"{path}, line {line}: article {fields[0]} was listed before, with other content")
    return News(*zip(*articles.values(), strict=True))


def read_impressions(
    path: PathLike, article_ids: Sequence[str], history_length: int = HISTORY_LENGTH, labels: bool = True
) -> Impressions:
    """Read a behaviors.tsv, keeping each history's newest clicks. Without `labels`, a file need not have any."""
    path = file_in(path, BEHAVIORS_FILE)
    plain = pa.array(article_ids, pa.large_string())
    # One look-up finds both the article and its label.
    spellings = pa.array([article + suffix for suffix in ("-0", "-1", "") for article in article_ids], plain.type)

    def parse(chunk: list[Any]) -> Impressions:
        lines, ids, history_text, candidate_text = (chunk[column::4] for column in range(4))

        def refuse(row: int, reason: str) -> ValueError:
            return ValueError(f"{path}, line {lines[row]}: {reason}")

        if "" in ids:
            raise refuse(ids.index(""), "the impression has no id")
        if "" in candidate_text:
            raise refuse(candidate_text.index(""), "the impression has no candidates")
        history = _look_up(history_text, plain, refuse).last(history_length)
        spelled = _look_up(candidate_text, spellings, refuse)
        label, article = np.divmod(spelled.values, np.int32(len(plain)))
        if labels and label.max() > 1:
            position = int(label.argmax())
            reason = f"candidate {article_ids[article[position]]} has no label (-0 or -1), so it can only be ranked"
            raise refuse(int(spelled.row_of(position)), f"{reason}, by `fastrec predict`")
        return Impressions(ids, history, Packed(article, spelled.offsets), label == 1)

    parts = []
    with progress_bar(f"Reading {path.name}", None) as update:
        for part in map_ahead(parse, _chunks(path), LOOKUP_THREADS, min(LOOKUP_THREADS, pa.cpu_count())):
            parts.append(part)
            update(advance=len(part))
    return Impressions(
        [name for part in parts for name in part.ids],
        Packed.concatenate([part.history for part in parts]),
        Packed.concatenate([part.candidates for part in parts]),
        np.concatenate([np.asarray(part.clicked) for part in parts]) if labels else None,
    )


def _chunks(path: Path) -> Iterator[list[Any]]:
    """Line numbers and fields in one flat list: a list for every row would keep the garbage collector busy."""
    rows = read_rows(path, BEHAVIORS)
    while chunk := [cell for line, fields in islice(rows, ROWS_PER_CHUNK) for cell in (line, *fields)]:
        yield chunk


def _look_up(texts: Sequence[str], known: pa.Array, refuse: Callable[[int, str], ValueError]) -> Packed:
    """The position in `known` of every word of every text."""
    lists = pc.ascii_split_whitespace(pa.array([text or None for text in texts], known.type))
    words = lists.flatten()
    positions = pc.index_in(words, known).fill_null(-1).to_numpy()
    found = Packed.of(positions, lists.value_lengths().fill_null(0).to_numpy())
    if positions.min(initial=0) < 0:
        missing = int(positions.argmin())
        raise refuse(
            int(found.row_of(missing)),
            f"{words[missing].as_py()[:40]!r} is not an article of {NEWS_FILE} (ids are separated by spaces, "
            "and a candidate's may end in -0 or -1)",
        )
    return found
