"""Prepared logs: what is saved comes back, what is damaged is refused, and a failed save loses nothing."""

import errno
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from fastrec.data.events import Columns, EventLog, LogError, synthetic_log
from fastrec.data.events.store import COLUMNS, MANIFEST
from tests.support.cli import fastrec
from tests.support.logs import EVENTS, in_order, log_text, rows_of, write


@pytest.fixture(scope="module")
def log():
    return synthetic_log(users=40, items=100, mean_history=100)


@pytest.fixture
def store(log, tmp_path):
    log.save(tmp_path / "store")
    return tmp_path / "store"


def labelled_log():
    user, item, time, category = zip(*EVENTS, strict=True)
    return EventLog.from_arrays(user, item, time, category, label=[1, 0, 1, 1, 0, 1], features={"a/b": list("xyxyxy")})


def contents(log):
    vocabularies = [v.ids.to_pylist() for v in (log.users, log.items, log.categories, *log.features.values())]
    return [getattr(log, name) for name in COLUMNS], vars(log.samples), vocabularies, list(log.features)


@pytest.mark.parametrize(
    "make", [lambda: synthetic_log(users=9), labelled_log, lambda: EventLog.from_arrays([], [], [])]
)
def test_a_log_comes_back_from_disk_and_from_a_pickle(tmp_path, make):
    log = make()
    log.save(tmp_path)
    opened = EventLog.open(tmp_path)
    for copy in (opened, EventLog.read(tmp_path), pickle.loads(pickle.dumps(opened)), pickle.loads(pickle.dumps(log))):
        np.testing.assert_equal(contents(copy), contents(log))
        assert not copy.item.flags.writeable


def test_a_store_of_format_1_opens():
    """The folder was written by version 0.1.0. It must never be written again."""
    np.testing.assert_equal(contents(EventLog.open(Path(__file__).parent / "format-1")), contents(labelled_log()))


def test_an_event_takes_under_32_bytes(log, store):
    assert sum(file.stat().st_size for file in store.rglob("*.*")) < 32 * len(log)


def test_any_changed_cut_or_missing_file_is_noticed(store):
    for file in list(store.rglob("*.*")):
        whole = file.read_bytes()
        flipped = bytearray(whole)
        flipped[len(whole) // 3] ^= 1
        for damaged in (flipped, whole[:-1], None):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            with pytest.raises(LogError, match=f"is damaged: .*{file.name}"):
                EventLog.read(store)
        file.write_bytes(whole)


def test_a_newer_store_and_other_folders_are_refused(store, tmp_path):
    write(store / MANIFEST, json.dumps({"format_version": 2}))
    with pytest.raises(LogError, match="newer fastrec, in format version 2"):
        EventLog.open(store)
    with pytest.raises(LogError, match="not a prepared log"):
        EventLog.open(tmp_path)


def test_saving_again_replaces_only_the_log(log, store):
    before = EventLog.open(store)
    handle = pickle.dumps(before)
    write(store / "notes.txt", "mine")
    labelled_log().save(store)
    assert EventLog.open(store).labelled
    assert (len(list(store.iterdir())), (store / "notes.txt").read_text()) == (3, "mine")
    np.testing.assert_equal(before.time, log.time)
    with pytest.raises(LogError, match="prepared again while it was in use"):
        pickle.loads(handle)


@pytest.mark.parametrize("failing", ["write_bytes", "write_text"])
def test_a_full_disk_leaves_what_was_there(log, store, tmp_path, monkeypatch, failing):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, failing, fill)
    for folder in (store, tmp_path / "new"):
        with pytest.raises(OSError, match="No space"):
            labelled_log().save(folder)
    np.testing.assert_equal(contents(EventLog.open(store)), contents(log))
    assert (list(tmp_path.iterdir()), len(list(store.iterdir()))) == ([store], 2)


def test_a_kill_at_any_step_leaves_a_whole_log(log, store, tmp_path, monkeypatch):
    """A copy of the folder before each rename and flush is what a kill there would leave."""
    copies = []

    def after_copying(step):
        def run(*arguments):
            copies.append(shutil.copytree(store, tmp_path / f"killed-{len(copies)}"))
            return step(*arguments)

        return run

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", after_copying(Path.replace))
        patch.setattr(os, "fsync", after_copying(os.fsync))
        labelled_log().save(store)
    assert {len(EventLog.open(copy)) for copy in copies} == {len(log), 4}
    log.save(copies[0])
    assert len(list(copies[0].iterdir())) == 2


def test_prepare_writes_a_folder_that_stands_for_the_log(tmp_path):
    source = write(tmp_path / "log.dat", log_text("::", header=None) + "::7::2023-01-01::jam\nbroken\n")
    options = "--columns", "who,item,time,kind", "--user", "who", "--category", "kind", "--out", tmp_path / "store"
    refused = fastrec("prepare", source, *options)
    assert refused.code == 1
    assert "log.dat, line 8: expected 4 fields" in refused.err
    assert not (tmp_path / "store").exists()

    result = fastrec("prepare", source, *options, "--skip-malformed", "--feature", "kind")
    assert "6 events, 3 users, 5 items" in result.out
    assert "left out 1 malformed row and 1 anonymous row" in result.out
    log = EventLog.read(tmp_path / "store")
    assert (rows_of(log), list(log.features), log.column_names["user"]) == (in_order(EVENTS), ["kind"], "who")
    with pytest.raises(LogError, match="prepared without --feature slot and --label"):
        EventLog.read(tmp_path / "store", label="y", features=["slot"])


def test_prepare_refuses_a_folder_of_other_things_before_reading(tmp_path):
    write(tmp_path / "notes.txt", "mine")
    result = fastrec("prepare", "absent.csv", "--out", tmp_path)
    assert (result.code, [file.name for file in tmp_path.iterdir()]) == (1, ["notes.txt"])
    assert "not a prepared log" in result.err


def test_given_columns_override_stored_ones_even_with_a_default_name():
    stored = Columns("who", "sku", category="kind", features=["slot"])
    assert Columns().over(stored) == stored
    assert Columns(user="user", sep=";").over(stored) == Columns("user", "sku", "time", "kind", None, ["slot"], sep=";")
