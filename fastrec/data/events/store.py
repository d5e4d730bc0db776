"""A prepared log on disk: a manifest, and a folder of raw little-endian arrays that are mapped into memory.

Saving writes a new folder of arrays and then replaces the manifest, so a reader finds the old log or the new one.
"""

import json
import mmap
import re
import shutil
import uuid
import zlib
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fastrec.data.events.batches import Samples
from fastrec.data.events.errors import LogError
from fastrec.data.events.log import EventLog
from fastrec.data.events.vocabulary import TEXT, Vocabulary, text_buffers
from fastrec.files import atomic_file, atomic_folder, remove_abandoned_drafts, require_vacant

FORMAT_VERSION = 1
MANIFEST = "fastrec-log.json"
ARRAYS_FOLDER = r"arrays-[0-9a-f]{16}"
VOCABULARIES = ("users", "items", "categories")
COLUMNS = ("offsets", "item", "time", "category", "next_same", "running_count", "item_category", "item_category_since")
CHECKSUM_BLOCK = 4096  # bytes


def is_store(folder: Path) -> bool:
    """Whether the folder is a prepared log, whole or damaged."""
    return folder.is_dir() and ((folder / MANIFEST).exists() or bool(_array_folders(folder)))


def check_destination(folder: Path) -> None:
    """Refuse a path that holds anything but a prepared log."""
    if not is_store(folder):
        require_vacant(folder, "it is not a prepared log, so choose another path or remove it")


def save_store(log: EventLog, folder: Path) -> None:
    """See `EventLog.save`."""
    check_destination(folder)
    if not is_store(folder):
        with atomic_folder(folder) as draft:
            _write(log, draft)
        return
    remove_abandoned_drafts(folder)  # first, because their space may be needed
    stale = _array_folders(folder)
    _write(log, folder)
    for path in stale:
        shutil.rmtree(path, ignore_errors=True)


def _array_folders(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if re.fullmatch(ARRAYS_FOLDER, path.name)]


def _write(log: EventLog, folder: Path) -> None:
    name, entries = f"arrays-{uuid.uuid4().hex[:16]}", {}
    # The manifest is drafted before the arrays appear, so that a full disk strikes while both are still drafts.
    with atomic_file(folder / MANIFEST) as manifest_draft, atomic_folder(folder / name) as draft:
        for key, array in _arrays_of(log).items():
            data = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
            content = data.reshape(-1).view(np.uint8)
            (draft / f"{key}.bin").write_bytes(content.data)
            entries[key] = {"dtype": data.dtype.str, "shape": data.shape, "checksum": _checksum(content)}
        manifest = {
            "format_version": FORMAT_VERSION,
            "folder": name,
            "features": list(log.features),
            "column_names": log.column_names,
            "left_out": log.left_out,
            "arrays": entries,
        }
        manifest_draft.write_text(json.dumps({**manifest, "checksum": _manifest_checksum(manifest)}, indent=1), "utf-8")


def _arrays_of(log: EventLog) -> dict[str, np.ndarray]:
    arrays = {name: getattr(log, name) for name in COLUMNS}
    if log.rows is not None:
        arrays |= {f"rows.{name}": array for name, array in vars(log.rows).items() if array is not None}
    vocabularies = {name: getattr(log, name) for name in VOCABULARIES}
    vocabularies |= {f"feature{i}": vocabulary for i, vocabulary in enumerate(log.features.values())}
    for name, vocabulary in vocabularies.items():
        offsets, text = text_buffers(vocabulary.ids)
        arrays[f"{name}.offsets"], arrays[f"{name}.text"] = offsets, text[: offsets[-1]]
    return arrays


def _checksum(content: np.ndarray) -> int:
    """A CRC of each block's sum. It runs at the memory's speed, several times that of a CRC of every byte."""
    whole = len(content) - len(content) % CHECKSUM_BLOCK
    sums = content[:whole].view("<u8").reshape(-1, CHECKSUM_BLOCK // 8).sum(axis=1)
    return zlib.crc32(content[whole:].data, zlib.crc32(sums.astype("<u8").data))


def _manifest_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def open_store(folder: Path, verify: bool) -> EventLog:
    """See `EventLog.open`."""
    manifest = _read_manifest(folder)
    arrays = {
        key: _map_array(folder, f"{manifest['folder']}/{key}.bin", entry, verify)
        for key, entry in manifest["arrays"].items()
    }

    def vocabulary(name: str) -> Vocabulary:
        offsets, text = arrays[f"{name}.offsets"], arrays[f"{name}.text"]
        return Vocabulary(pa.Array.from_buffers(TEXT, len(offsets) - 1, [None, *map(pa.py_buffer, (offsets, text))]))

    rows = {field.name: arrays.get(f"rows.{field.name}") for field in fields(Samples)}
    return EventLog(
        **{name: vocabulary(name) for name in VOCABULARIES},  # type: ignore[arg-type]
        **{name: arrays[name] for name in COLUMNS},  # type: ignore[arg-type]
        features={name: vocabulary(f"feature{i}") for i, name in enumerate(manifest["features"])},
        rows=Samples(**rows) if "rows.user" in arrays else None,  # type: ignore[arg-type]
        left_out=manifest["left_out"],
        column_names=manifest["column_names"],
        origin=(folder.resolve(), manifest["folder"]),
    )


def reopen_store(folder: Path, arrays_folder: str) -> EventLog:
    """Open, in another process, the very store that this one has verified."""
    log = open_store(folder, verify=False)
    if log.origin != (folder, arrays_folder):
        raise LogError(f"{folder} was prepared again while it was in use: start again")
    return log


def _damaged(folder: Path, cause: str) -> LogError:
    return LogError(f"the prepared log {folder} is damaged: {cause}. Run `fastrec prepare` again")


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not is_store(folder):
        cause = f"it holds no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise LogError(f"{folder} is not a prepared log: {cause}")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
    except FileNotFoundError:
        raise _damaged(folder, f"{MANIFEST} is missing") from None
    except (ValueError, KeyError, TypeError):
        raise _damaged(folder, f"{MANIFEST} cannot be read") from None
    if newer:
        raise LogError(
            f"{folder} was prepared by a newer fastrec, in format version {manifest['format_version']}, "
            f"and this one reads up to {FORMAT_VERSION}: upgrade fastrec, or prepare the log again"
        )
    if manifest.pop("checksum", None) != _manifest_checksum(manifest):
        raise _damaged(folder, f"{MANIFEST} does not match its checksum")
    return manifest


def _map_array(folder: Path, name: str, entry: dict[str, Any], verify: bool) -> np.ndarray:
    path, dtype = folder / name, np.dtype(entry["dtype"])
    if not path.is_file():
        raise _damaged(folder, f"{name} is missing")
    size, expected = path.stat().st_size, int(np.prod(entry["shape"])) * dtype.itemsize
    if size != expected:
        raise _damaged(folder, f"{name} has {size:,} bytes, not {expected:,}")
    with path.open("rb") as file:
        content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b"", np.uint8)
    if verify and _checksum(content) != entry["checksum"]:
        raise _damaged(folder, f"{name} does not match its checksum")
    return content.view(dtype).reshape(entry["shape"])
