"""Writing files and folders so that a kill or a full disk never leaves half of one."""

import glob
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

PathLike = str | os.PathLike[str]
DRAFT_SUFFIX = ".partial"
LOCK = ".fastrec-lock"


def real_path(path: PathLike) -> Path:
    """`Path.resolve`, but a loop of links raises an OSError, as any other unusable path does."""
    with suppress(FileNotFoundError, NotADirectoryError):
        os.stat(path)
    return Path(path).resolve()


def require_writable(path: PathLike) -> None:
    """Raise unless something can be written at `path`. Call it before work whose result would otherwise be lost."""
    folder = next((parent for parent in real_path(path).parents if parent.exists()), Path(path))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise OSError(f"{path} cannot be written: {folder} is {'read-only' if folder.is_dir() else 'not a folder'}")


def require_vacant(path: PathLike, advice: str = "choose another path or remove it") -> None:
    """Raise unless `path` is absent or an empty folder, in a place that can be written."""
    path = Path(path)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} already exists: {advice}")
    if path.is_dir() and (os.path.ismount(path) or path.samefile(".")):  # neither survives being renamed over
        raise OSError(f"{path} is the working folder or a mount point: name a new folder inside it")
    require_writable(path)


@contextmanager
def atomic_folder(path: PathLike) -> Iterator[Path]:
    """Yield an empty folder that becomes `path` when the block succeeds. Nothing is ever overwritten."""
    require_vacant(path)
    with _draft_of(path) as draft:
        draft.mkdir()
        yield draft


@contextmanager
def atomic_file(path: PathLike) -> Iterator[Path]:
    """Yield a path to write to, which replaces the file `path` when the block succeeds."""
    if Path(path).exists() and not Path(path).is_file():
        raise OSError(f"{path} is a folder, a device or a pipe: give the name of a file")
    with _draft_of(path) as draft:
        yield draft


def remove_abandoned_drafts(path: Path) -> None:
    """Delete what killed processes were writing for `path`, or for anything in it. A live writer's draft stays."""
    path, ending = real_path(path), f".????????{DRAFT_SUFFIX}"
    for workplace in (*path.parent.glob(f".{glob.escape(path.name)}{ending}"), *path.glob(f".*{ending}")):
        with _locked(workplace) as abandoned:
            if abandoned:
                shutil.rmtree(workplace, ignore_errors=True)


@contextmanager
def _draft_of(path: PathLike) -> Iterator[Path]:
    target = real_path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_drafts(target)
    # Beside the target, because a rename is atomic only within one file system. A folder also catches the
    # temporary files of whichever library does the writing.
    with TemporaryDirectory(DRAFT_SUFFIX, f".{target.name}.", target.parent) as workplace, _locked(Path(workplace)):
        draft = Path(workplace, target.name)
        yield draft
        for written in (*draft.rglob("*"), draft):
            _flush(written)
        with suppress(OSError):  # what was private stays so, if there was something and it has a mode
            shutil.copymode(target, draft)
        draft.replace(target)
        _flush(target.parent)


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Yield whether the folder could be locked. The system releases the locks of a process that is killed."""
    with ExitStack() as stack:
        locked = False
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                # A file, because network file systems lock only what is open for writing.
                fcntl.flock(stack.enter_context((folder / LOCK).open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                locked = True
        yield locked


def _flush(path: Path) -> None:
    if os.name != "posix":  # Windows cannot open a folder, nor flush a file opened for reading
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
