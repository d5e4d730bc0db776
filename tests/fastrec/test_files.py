import os

import pytest

from fastrec.files import atomic_file, atomic_folder


def test_a_folder_appears_only_when_it_is_complete(tmp_path):
    target = tmp_path / "new" / "store"
    with atomic_folder(target) as folder:
        (folder / "part").write_text("data")
        assert not target.exists()
    assert (target / "part").read_text() == "data"
    assert list(target.parent.iterdir()) == [target]
    assert target.stat().st_mode == target.parent.stat().st_mode


def test_an_empty_folder_is_filled_and_a_full_one_is_refused(tmp_path):
    with atomic_folder(tmp_path) as folder:
        (folder / "part").write_text("first")
    with pytest.raises(FileExistsError, match="already exists"), atomic_folder(tmp_path):
        pass
    assert (tmp_path / "part").read_text() == "first"


def test_a_folder_that_appears_meanwhile_is_not_overwritten(tmp_path):
    with pytest.raises(OSError), atomic_folder(tmp_path / "store"):
        (tmp_path / "store").mkdir()
        (tmp_path / "store" / "theirs").write_text("kept")
    assert (tmp_path / "store" / "theirs").read_text() == "kept"


def test_a_failed_write_leaves_what_was_there(tmp_path):
    target = tmp_path / "file"
    target.write_text("old")
    with pytest.raises(OSError, match="full"), atomic_file(target) as draft:
        draft.write_text("half of the ne")
        raise OSError("disk full")
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


def test_a_draft_in_use_is_not_taken_for_an_abandoned_one(tmp_path):
    with atomic_file(tmp_path / "file") as first:
        first.write_text("slow")
        with atomic_file(tmp_path / "file") as second:
            second.write_text("quick")
    assert (tmp_path / "file").read_text() == "slow"


def test_what_was_private_stays_so(tmp_path):
    (tmp_path / "folder").mkdir(0o700)
    (tmp_path / "file").touch(0o600)
    with atomic_folder(tmp_path / "folder"), atomic_file(tmp_path / "file") as draft:
        draft.write_text("new")
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("folder", "file")] == [0o700, 0o600]


def test_the_working_folder_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OSError, match="new folder inside it"), atomic_folder("."):
        pass


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="name of a file"), atomic_file(tmp_path / "pipe"):
        pass
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("write", [atomic_file, atomic_folder])
def test_a_loop_of_links_is_named(tmp_path, write):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match="symbolic links"), write(tmp_path / "loop"):
        pass
