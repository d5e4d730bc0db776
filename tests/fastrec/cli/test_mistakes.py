"""Mistakes that any command can meet. Those of one model family are beside its other tests."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fastrec as package
from tests.support.cli import fastrec
from tests.support.processes import run_python

NAML = Path(__file__).parents[1] / "training" / "naml" / "format_1"
DIN = Path(__file__).parents[1] / "training" / "din" / "run_format_1"


def refusal(*arguments):
    result = fastrec(*arguments)
    assert result.code != 0
    return result.err.splitlines()[-1]


@pytest.fixture(params=["naml", "din"])
def evaluation(request, tmp_path):
    """A copy of a run, and the command that evaluates it."""
    run = shutil.copytree(NAML / "run" if request.param == "naml" else DIN, tmp_path / "run")
    (tmp_path / "log.csv").write_text("user,item,time\nu0,i1,2024-01-01\nu0,i2,2024-01-02\n")
    data = (NAML / "data",) if request.param == "naml" else (tmp_path / "log.csv", "--period", "all")
    return run, ("evaluate", run, "--data", *data)


def test_weights_that_are_not_finite_give_no_metrics(evaluation):
    run, command = evaluation
    assert fastrec(*command).code == 0
    weights = load_file(run / "model.safetensors")
    save_file({name: torch.full_like(value, torch.nan) for name, value in weights.items()}, run / "spoiled")
    (run / "spoiled").replace(run / "model.safetensors")
    assert "not finite" in refusal(*command)


@pytest.mark.parametrize("content", ["", "[]", '{"columns": {"new": 1}}'])
def test_a_damaged_file_of_a_run_is_named(evaluation, content):
    run, command = evaluation
    for name in {"run.json", "source.json", "lexicon.json"} & {path.name for path in run.iterdir()}:
        whole = (run / name).read_bytes()
        (run / name).write_text(content)
        assert str(run / name) in refusal(*command)
        (run / name).write_bytes(whole)


@pytest.mark.parametrize(
    ("command", "place"),
    [
        (("prepare", ""), "prepare"),
        (("train", "din", "--label", ""), "--label"),
        (("train", "naml", "--data="), "--data="),
    ],
)
def test_an_unset_shell_variable_is_neither_a_path_nor_ignored(tmp_path, command, place):
    assert f"after {place} is empty" in refusal(*command, "--out", tmp_path)


def test_a_tilde_that_the_shell_left_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    run = shutil.copytree(NAML / "run", tmp_path / "home" / "run")
    assert fastrec("predict", "~/run", "--data", NAML / "data", "--out=~/ranks.txt").code == 0
    assert (run.parent / "ranks.txt").exists()


def test_check_does_not_compare_the_reference_with_itself():
    with package.backend("reference"):
        assert "nothing to check" in refusal("check")


def test_an_output_that_lacks_a_character_still_gets_the_result():
    script = "from fastrec import cli; cli.main = lambda: print('2\\xd7'); cli.program()"
    assert run_python(script, PYTHONIOENCODING="ascii").stdout == "2\\xd7\n"


def test_one_of_a_thing_is_singular(tmp_path):
    (tmp_path / "log.csv").write_text("user,item,time\nann,tea,2024-01-01\n,tea,2024-01-01\n")
    printed = fastrec("prepare", tmp_path / "log.csv", "--out", tmp_path / "prepared").out
    assert "1 event, 1 user, 1 item, " in printed and printed.endswith("left out 1 anonymous row\n")
