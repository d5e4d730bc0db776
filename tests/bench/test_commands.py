import json

import pytest

from bench import commands, generated
from bench.processes import Finished, run_module
from fastrec import EventLog
from fastrec.data.mind import read_impressions, read_news


def test_the_generated_files_have_the_sizes_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(generated, "DISTINCT_IMPRESSIONS", 20)
    generated.mind(tmp_path / "mind", 100, 50)
    news = read_news(tmp_path / "mind")
    assert (len(news.ids), len(set(read_impressions(tmp_path / "mind", news.ids).ids))) == (100, 50)
    generated.log(tmp_path, 20_000)
    log, samples = (EventLog.read(tmp_path / name, category="category") for name in ("log.csv", "samples.csv"))
    assert len(log) == pytest.approx(20_000, rel=0.2) == 10 * len(samples)


def test_a_run_that_compiled_is_repeated_and_misses_are_marked(tmp_path, monkeypatch):
    runs = iter([Finished(90, 1, "", "compiling"), Finished(5, 2, json.dumps({"start": 3, "share": 0.7}), "")])
    monkeypatch.setattr(commands, "run_module", lambda *arguments, **variables: next(runs))
    (tmp_path / "run").mkdir()
    start, share = commands.time_training("naml", "", tmp_path, tmp_path / "run")
    assert (start["value"], start["peak_gigabytes"], start["met"]) == (3, 2, None)
    assert (share["value"], share["met"]) == (70, False)
    assert [commands.row("", "", value, under=2)["met"] for value in (1.9, 2.1)] == [True, False]


def test_a_command_that_fails_is_not_timed():
    with pytest.raises(SystemExit, match=r"(?s)No such command.*status 2"):
        run_module("fastrec", "trian")
