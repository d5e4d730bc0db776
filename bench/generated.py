"""Seeded input files for timing the commands: `python -m bench.generated mind|log PATH SIZE...`."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import typer

from fastrec.data.events import synthetic_log
from fastrec.data.mind import synthetic_mind
from fastrec.data.mind.packed import Packed

DISTINCT_IMPRESSIONS = 200_000  # a longer file repeats them under new ids, which no reader can profit from
UNCUT = 500  # tokens of a text and clicks of a history; the readers do the cutting
ENTITY = {"Label": "Some Name", "Type": "P", "WikidataId": "Q1", "Confidence": 1.0, "SurfaceForms": ["Some Name"]}
EVENTS_A_USER, EVENTS_AN_ITEM = 200, 40

app = typer.Typer(add_completion=False)


@app.command()
def mind(folder: Path, articles: int, impressions: int) -> None:
    """Write one labelled split, with capitals, punctuation and entities, as MIND has."""
    block = min(impressions, DISTINCT_IMPRESSIONS)
    lengths = dict.fromkeys(("title_length", "body_length", "history_length"), UNCUT)
    lexicon, split, _ = synthetic_mind(block, articles, words=articles * 3 // 4, **lengths)
    news, shown, rng = split.articles, split.impressions, np.random.default_rng(0)
    folder.mkdir(parents=True)

    words = [f"word{number}" for number in range(lexicon.vocab_size)]
    forms = [*words, *map(str.title, words), *(f"{word}," for word in words), *(f"{word}'s" for word in words)]
    title, body = (
        _spelled(text, forms, len(words) * rng.choice(4, len(text.values), p=(0.7, 0.2, 0.08, 0.02)))
        for text in (news.title, news.body)
    )
    rest = "\t".join(["https://example.org/article.html", json.dumps([ENTITY] * 2), json.dumps([ENTITY] * 2)])
    rows = zip(news.ids, news.category, news.subcategory, title, body, strict=True)
    with (folder / "news.tsv").open("w") as file:
        file.writelines("{}\tc{}\ts{}\t{}\t{}\t".format(*row) + f"{rest}\n" for row in rows)

    labelled = [f"{name}-{label}" for label in (0, 1) for name in news.ids]
    lists = _spelled(shown.history, list(news.ids), 0), _spelled(shown.candidates, labelled, articles * shown.clicked)
    ends = [f"11/9/2019 9:05:58 AM\t{read}\t{candidates}\n" for read, candidates in zip(*lists, strict=True)]
    with (folder / "behaviors.tsv").open("w") as file:
        file.writelines(f"{number + 1}\tU{number}\t{ends[number % block]}" for number in range(impressions))


def _spelled(sequences: Packed, spellings: list[str], shift: np.ndarray | int) -> list[str]:
    words = pa.array(spellings).take(sequences.values + shift)
    return pc.binary_join(pa.LargeListArray.from_arrays(sequences.offsets, words), " ").to_pylist()


@app.command()
def log(folder: Path, events: int) -> None:
    """Write log.csv, with about this many events in the order of time, and its newest tenth as samples.csv."""
    made = synthetic_log(events // EVENTS_A_USER, events // EVENTS_AN_ITEM, 300, EVENTS_A_USER)
    rows = made.samples.take(np.argsort(made.time))
    table = pa.table(
        {
            "user": made.users.ids.take(rows.user),
            "item": made.items.ids.take(rows.item),
            "time": pa.array(rows.time, pa.timestamp("us")).cast(pa.timestamp("s")),
            "category": made.categories.ids.take(rows.category),
        }
    )
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in ("log.csv", table), ("samples.csv", table.slice(len(table) * 9 // 10)):
        pyarrow.csv.write_csv(part, folder / name, pyarrow.csv.WriteOptions(quoting_style="none"))


if __name__ == "__main__":
    app()
