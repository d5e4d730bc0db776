"""The manual's examples run as they are printed, and its links lead somewhere."""

import re
import shlex

import pytest
import torch

from fastrec.benchmarks.peers.news import YflylAttention
from tests.support.cli import fastrec
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(autouse=True)
def on_kernels():
    """The choice of route stays automatic, as it is for a reader."""


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize("page", ["README.md", "docs/layers.md", "docs/din.md", "docs/profiling.md"])
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "python"):
        names = {"model": torch.nn.Sequential(YflylAttention(8, 4))}  # the reader's own
        exec(block, names)
        if "accelerate(model)" in block:
            assert len(names["report"].swapped) == 1


def test_the_readmes_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [line for block in blocks("README.md", "sh") for line in block.splitlines() if line.startswith("fastrec ")]
    assert lines
    for line in lines:
        result = fastrec(*shlex.split(line, comments=True)[1:])
        assert result.code == 0, result.err
        assert "synthetic" in (result.out + result.err).lower()


def anchors(page):
    """As GitHub makes them of headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (file or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((file, anchor))
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
