import csv
import json
import shlex
from html.parser import HTMLParser

import pytest

from fastrec.data.events import synthetic_log
from fastrec.models.din.options import parse_edges
from fastrec.training import Run
from tests.support.cli import fastrec

BRIEFLY = "--seconds", 0, "--batch-size", 8, "--device", "cpu"
AWKWARD = "<script>alert(1)</script> $\\frac{ {{ 7 * 7 }} [red]牛乳 &amp;"
COLUMNS = "--user", "who's there", "--time", "at", "--time-format", "us", "--category", "kind"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_log(path, **shape):
    rows = synthetic_log(items=100, categories=6, **shape).samples
    kinds = [f"{AWKWARD}{code}" for code in rows.category]
    with path.open("w", newline="", encoding="utf-8") as file:
        lines = zip(rows.user, rows.item, rows.time, kinds, strict=True)
        csv.writer(file).writerows([("who's there", "item", "at", "kind"), *lines])
    return path


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_summary_page_figures_and_trace(tmp_path):
    log = write_log(tmp_path / "my log & co.csv", users=10, mean_history=100)
    outputs = "--html", "out/page.html", "--json", "figures.json", "--trace", "trace.json"
    result = fastrec("profile", log.name, *COLUMNS, *BRIEFLY, *outputs)
    *lines, command = result.out.splitlines()
    assert result.code == 0 and len(lines) < 40 and max(map(len, lines)) <= 100

    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["events"] == len(log.read_text("utf-8").splitlines()) - 1 and not figures["synthetic"]
    assert figures["recommendation"]["command"] == command.strip()

    page = Page(tmp_path / "out/page.html")
    assert AWKWARD in page.text and log.name in page.text and command.strip() in page.text
    assert not page.tags & {"script", "link", "iframe"}
    assert len(page.links) == 6 and all(link.startswith("data:image/svg+xml") for link in page.links)

    ranges = {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    stages = "batch", "lookup", "attention", "attention.backward", "head", "optimiser"
    assert ranges >= {"fastrec DINMP, whole history", "padded PyTorch DIN, last 50", *(f"fastrec.{s}" for s in stages)}


@pytest.mark.parametrize(("days", "history", "model"), [(365, 100, "dinmp"), (0.002, 100, "dinmp"), (30, 5, "din")])
def test_train_accepts_the_recommendation_as_printed(days, history, model, tmp_path):
    log = write_log(tmp_path / "my log.csv", users=12, mean_history=history, days=days)
    printed = fastrec("profile", log, *COLUMNS, "--no-measure", "--json", "figures.json").out.splitlines()[-1]
    program, *arguments = shlex.split(printed)
    assert (program, *arguments[:2]) == ("fastrec", "train", model)
    assert fastrec(*arguments, "--max-steps", 1, "--batch-size", 8, "--device", "cpu").code == 0
    options, figures = Run.open("run").config["options"], json.loads((tmp_path / "figures.json").read_text())
    if model == "dinmp":
        edges = parse_edges(figures["partitions"]["suggested_windows"]["edges"])
        assert len(edges) > 2 and tuple(options["time_edges"]) == edges
        assert options["category_groups"] == figures["partitions"]["suggested_groups"] == 5
    else:
        assert options["last"] == int(arguments[arguments.index("--last") + 1]) <= 20


def test_the_recommendation_repeats_how_the_log_was_read(tmp_path):
    rows = (f"u{day % 2}~i{day % 5}~2024-01-{day:02}~{day % 3 % 2}~s{day % 4}\n" for day in range(1, 31))
    (tmp_path / "log.txt").write_text("".join(rows) + "broken\n")
    (tmp_path / "items.txt").write_text("item~category\n" + "".join(f"i{item}~c{item % 2}\n" for item in range(5)))
    given = "--label y --feature shop --items items.txt --columns user,item,time,y,shop --sep '~' --skip-malformed"
    result = fastrec("profile", "log.txt", *shlex.split(given), *BRIEFLY)
    printed = result.out.splitlines()[-1]
    assert f"--data log.txt {given} " in printed and "1 malformed row" in " ".join(result.out.split())
    assert fastrec(*shlex.split(printed)[1:], "--max-steps", 1, "--device", "cpu").code == 0


def test_a_prepared_folder_gives_the_same_figures(tmp_path):
    log = write_log(tmp_path / "log.csv", users=10, mean_history=30)
    fastrec("prepare", log, *COLUMNS, "--out", "prepared")
    figures = []
    for source in (log, *COLUMNS), ("prepared",):  # the second also replaces the first's file
        assert fastrec("profile", *source, "--no-measure", "--json", "figures.json").code == 0
        blanked = dict.fromkeys(("source", "data_options", "recommendation"))
        figures.append(json.loads((tmp_path / "figures.json").read_text()) | blanked)
    assert figures[0] == figures[1]


def test_no_log_is_synthetic_and_says_so():
    result = fastrec("profile", "--no-measure")
    assert result.out.startswith("A synthetic log") and "--data" not in result.out


@pytest.mark.filterwarnings("error::RuntimeWarning", "error:.*(log|limit|lim).*:UserWarning")
@pytest.mark.parametrize(
    ("rows", "advice"),
    [
        (["a,x,2024-01-01"], "Fix the log first"),
        ([f"u{day},x,2024-01-0{day}" for day in range(1, 9)], "no histories"),
        ([f"a,x,2024-01-0{day}" for day in range(1, 9)], "Histories are short"),
    ],
)
def test_degenerate_logs(rows, advice, tmp_path):
    (tmp_path / "log.csv").write_text("\n".join(["user,item,time", *rows]))
    result = fastrec("profile", "log.csv", *BRIEFLY, "--html", "page.html", "--json", "figures.json")
    for text in result.out, Page(tmp_path / "page.html").text:
        assert advice in text and not {"nan", "nan%", "inf", "None"} & set(text.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "absent.csv"),
        (["--user", "id"], "need a file"),
        (["log.csv", "--json", "log.csv"], "was not written by --json"),
        (["log.csv", "--trace", "log.csv"], "was not written by --trace"),
        (["log.csv", "--html", "log.csv/page.html"], "cannot be written"),
        (["--html", "."], "is a folder"),
        (["--html", "same", "--json", "same"], "different files"),
        (["--trace", "trace.json", "--no-measure"], "--no-measure"),
        (["--batch-size", 0], "batch size"),
        (["--seconds", "nan"], "seconds"),
        (["--memory", "inf"], "memory limit"),
        (["--seed", -1], "seed"),
    ],
)
def test_mistakes_are_named_and_lose_nothing(arguments, message, tmp_path):
    (log := tmp_path / "log.csv").write_text("user,item,time\na,x,2024-01-01\n")
    result = fastrec("profile", *arguments)
    assert result.code == 1 and message in result.err
    assert list(tmp_path.iterdir()) == [log] and log.read_text().startswith("user,item")
