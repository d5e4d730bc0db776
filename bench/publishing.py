"""Writes the recorded results into the README and the manual, and draws their plot.

A page asks for one of `BLOCKS` with the lines `<!-- NAME -->` and `<!-- end -->`, and for the gain of the case
`accelerate-NAME` with `<!--NAME-->` before it.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path

from bench import tabulating
from fastrec.benchmarks import wording
from fastrec.benchmarks.plot import plot_ratios
from fastrec.benchmarks.results import STANDARD, Report
from fastrec.files import atomic_file

MACHINES = ("cpu", "avx2", "gpu")
PLOTTED = (
    "naml-step",
    "naml-per-position",
    "dinmp-step",
    "dinmp-serve",
    "target-train-real-1000",
    "target-train-full-1000",
    "dice-train-real-1000",
    "encoder-infer-real",
    *(f"{layer}-train-{fill}" for layer in ("encoder", "pooling", "cnn") for fill in ("real", "full")),
)
NOT_RECORDED = ["No run is recorded."]


def _from_reports(tabulate: Callable[..., list[str]], *names: str) -> Callable[[Path], list[str]]:
    def block(results: Path) -> list[str]:
        paths = [results / f"{name}.json" for name in names]
        return tabulate(*map(Report.read, paths)) if all(path.exists() for path in paths) else []

    return block


def _from_json(tabulate: Callable[..., list[str]], name: str) -> Callable[[Path], list[str]]:
    def block(results: Path) -> list[str]:
        path = results / f"{name}.json"
        return tabulate(json.loads(path.read_bytes())) if path.exists() else []

    return block


def _machines(results: Path) -> list[Report]:
    return [Report.read(path) for name in MACHINES if (path := results / f"{name}.json").exists()]


def _sweeps(results: Path) -> list[str]:
    paths = sorted(results.glob("sweep*.json"), key=lambda path: path.stem)
    return [paragraph for path in paths for paragraph in tabulating.sweep(Report.read(path))]


# From the folder of results to paragraphs of Markdown.
BLOCKS: dict[str, Callable[[Path], list[str]]] = {
    "headline": lambda results: tabulating.headline(_machines(results)),
    "cpu": _from_reports(tabulating.cases, "cpu"),
    "gpu": _from_reports(tabulating.cases, "gpu"),
    "avx2": _from_reports(tabulating.narrow_vectors, "avx2", "cpu"),
    "avx2-held": _from_reports(tabulating.narrow_vectors, "avx2-held", "cpu"),
    "sweep": _sweeps,
    "commands": _from_json(tabulating.commands, "commands"),
    "big-log": _from_json(tabulating.big_log, "big_log"),
    "ladder": _from_json(tabulating.ladder, "ladder"),
}


def pages(root: Path) -> list[Path]:
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def publish(root: Path) -> None:
    results = root / "bench" / "results"
    for page in pages(root):
        text = page.read_text(encoding="utf-8")
        if (fresh := filled(text, results)) != text:
            with atomic_file(page) as draft:
                draft.write_text(fresh, encoding="utf-8")
    draw(results, root / "docs" / "ratios.svg")


def draw(results: Path, path: Path) -> None:
    plot_ratios(_machines(results), path, PLOTTED)


def filled(page: str, results: Path) -> str:
    """The page, with everything that it asks for made afresh."""

    def block(found: re.Match[str]) -> str:
        if found[1] not in BLOCKS or not found[2]:
            raise ValueError(f"<!-- {found[1]} --> must name one of {', '.join(BLOCKS)}, and end in <!-- end -->")
        return "\n\n".join([f"<!-- {found[1]} -->", *(BLOCKS[found[1]](results) or NOT_RECORDED), found[2]])

    def gain(found: re.Match[str]) -> str:
        result = Report.read(results / "cpu.json").find(tabulating.PEERS + found[1])
        return f"<!--{found[1]}-->{wording.ratio(result, STANDARD) if result else wording.ABSENT}"

    page = re.sub(r"(?ms)^<!-- ([\w-]+) -->$(?:(?!<!--).)*(<!-- end -->)?", block, page)
    return re.sub(r"<!--([\w-]+)-->[^\s,|]*", gain, page)
