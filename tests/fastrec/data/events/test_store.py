"""Prepared logs: what is saved comes back, what is damaged is refused, and a failed save loses nothing."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from fastrec.data.events import Columns, EventLog, LogError, synthetic_log
from fastrec.data.events.store import COLUMNS, MANIFEST
from tests.support.cli import fastrec
from tests.support.logs import EVENTS, in_order, log_text, rows_of, write
from tests.support.processes import run_python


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


@pytest.mark.parametrize("room", [0, 1000], ids=["for the arrays", "for the manifest"])
def test_running_out_of_room_leaves_what_was_there(log, store, tmp_path, room):
    """The system refuses the writes, as on a full disk. The small log's arrays fit in 1,000 bytes each."""
    resource, small = pytest.importorskip("resource"), labelled_log()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for folder in (store, tmp_path / "new"):
        with pytest.raises(OSError, match="too large"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            try:
                small.save(folder)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    np.testing.assert_equal(contents(EventLog.open(store)), contents(log))
    assert (list(tmp_path.iterdir()), len(list(store.iterdir()))) == ([store], 2)


KILL_AT_EACH_STEP = """
    import itertools, os, shutil, signal, sys
    from pathlib import Path
    from fastrec import EventLog

    def kill_at(step, steps=itertools.count()):
        def watch(event, arguments):
            halfway = event == "open" and str(arguments[0]).endswith("/time.bin")
            if (halfway or event in ("os.rename", "os.rmdir")) and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)

    os.fsync = lambda descriptor: None  # it is slow, and matters only if the machine stops too
    store, small = Path(os.environ["STORE"]), EventLog.open(os.environ["SMALL"])
    for step in itertools.count():
        copy = shutil.copytree(store, store.with_name(f"killed-{step}"))
        if not os.fork():
            kill_at(step)
            small.save(copy)
            small.save(store.with_name(f"new-{step}"))
            os._exit(0)
        if os.waitstatus_to_exitcode(os.wait()[1]) != -signal.SIGKILL:
            break
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kill_leaves_a_whole_log_and_the_next_save_clears_up(log, store, tmp_path):
    small = labelled_log()
    run_python(KILL_AT_EACH_STEP, STORE=store, SMALL=Path(__file__).parent / "format-1")
    assert {len(EventLog.open(copy)) for copy in tmp_path.glob("killed-*")} == {len(log), len(small)}
    assert {len(EventLog.open(new)) for new in tmp_path.glob("new-*")} == {len(small)}

    inside = {draft.parent for draft in tmp_path.glob("killed-*/.*.partial")}
    beside = {tmp_path / draft.name.split(".")[1] for draft in tmp_path.glob(".new-*.partial")}
    assert inside
    assert {folder.exists() for folder in beside} == {False, True}  # killed before the draft took its place, and after
    for folder in inside | beside:
        small.save(folder)
        assert len(list(folder.iterdir())) == 2
    assert not list(tmp_path.rglob("*.partial"))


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


def test_categories_given_for_a_prepared_folder_are_not_ignored_silently(store, capsys):
    EventLog.read(store, items="newer-items.csv")
    assert "keeps the categories that it was prepared with" in capsys.readouterr().err


def test_prepare_refuses_a_folder_of_other_things_before_reading(tmp_path):
    write(tmp_path / "notes.txt", "mine")
    result = fastrec("prepare", "absent.csv", "--out", tmp_path)
    assert (result.code, [file.name for file in tmp_path.iterdir()]) == (1, ["notes.txt"])
    assert "not a prepared log" in result.err


def test_given_columns_override_stored_ones_even_with_a_default_name():
    stored = Columns("who", "sku", category="kind", features=["slot"])
    assert Columns().over(stored) == stored
    assert Columns(user="user", sep=";").over(stored) == Columns("user", "sku", "time", "kind", None, ["slot"], sep=";")
