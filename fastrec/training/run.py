"""The run folder: data and no code, each file replaced atomically. docs/training.md gives the format."""

import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from fastrec import __version__
from fastrec.files import PathLike, atomic_file, atomic_folder

Stored = TypeVar("Stored")

FORMAT = "fastrec-run"
FORMAT_VERSION = 1
MANIFEST, WEIGHTS, CHECKPOINT, HISTORY = "run.json", "model.safetensors", "checkpoint.safetensors", "history.json"


@dataclass(frozen=True)
class Run:
    path: Path
    model: str  # naml, din, edin or dinmp
    config: dict[str, Any]  # the task's own description of its model and data
    training: dict[str, Any]  # the settings that a resumed run must repeat

    @classmethod
    def create(
        cls,
        path: PathLike,
        model: str,
        config: dict[str, Any],
        training: dict[str, Any],
        write_assets: Callable[[Path], None],
    ) -> "Run":
        manifest = {"format": FORMAT, "version": FORMAT_VERSION, "written_by": f"fastrec {__version__}"}
        with atomic_folder(path) as folder:
            write_json(folder / MANIFEST, manifest | {"model": model, "config": config, "training": training})
            write_assets(folder)
        return cls.open(path)

    @classmethod
    def open(cls, path: PathLike) -> "Run":
        path = Path(path)
        if not cls.exists(path):
            cause = f"it has no {MANIFEST}" if path.is_dir() else "there is no such folder"
            raise FileNotFoundError(f"{path} is not a run: {cause}. Give the --out of `fastrec train`")
        with reading_json(path / MANIFEST) as manifest:
            if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
                raise ValueError(f"{path / MANIFEST} does not describe a fastrec run")
            if manifest["version"] > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has run format {manifest['version']}, and this release reads up to {FORMAT_VERSION}: "
                    "upgrade fastrec"
                )
            return cls(path, manifest["model"], {**manifest["config"]}, {**manifest["training"]})

    @staticmethod
    def exists(path: PathLike) -> bool:
        return (Path(path) / MANIFEST).is_file()

    def stored(self, name: str, kind: Callable[..., Stored]) -> Stored:
        """Rebuild a part of `config`."""
        with reading_json(self.path / MANIFEST) as manifest:
            return kind(**manifest["config"][name])

    @property
    def history(self) -> list[dict[str, float]]:
        """One record per validation: step, epoch, mean training loss and the task's metrics."""
        if not (self.path / HISTORY).exists():
            return []
        with reading_json(self.path / HISTORY) as records:
            return [{name: math.nan if value is None else value for name, value in row.items()} for row in records]

    def save_history(self, history: list[dict[str, float]]) -> None:
        """JSON has no NaN, so a metric that is undefined becomes null."""
        records = [{name: value if math.isfinite(value) else None for name, value in row.items()} for row in history]
        write_json(self.path / HISTORY, records)

    def save_weights(self, model: nn.Module) -> None:
        write_tensors(self.path / WEIGHTS, distinct_state(model))

    def load_weights(self, model: nn.Module) -> None:
        if not (self.path / WEIGHTS).exists():
            raise FileNotFoundError(f"{self.path} has no {WEIGHTS} yet: continue its training with --resume")
        _restore(distinct_state(model), self.path / WEIGHTS)

    def save_checkpoint(self, tensors: Mapping[str, Tensor], progress: dict[str, Any]) -> None:
        # One file, so that weights, optimiser and position can never be of different steps.
        write_tensors(self.path / CHECKPOINT, tensors, {"progress": json.dumps(progress)})

    def load_checkpoint(self, tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
        """Fill `tensors` and return the saved progress, or None if the run ended before its first checkpoint."""
        if (self.path / CHECKPOINT).exists():
            return json.loads(_restore(tensors, self.path / CHECKPOINT)["progress"])
        if (self.path / HISTORY).exists():
            raise FileNotFoundError(f"{self.path} cannot be resumed: its {CHECKPOINT} was removed")
        return None


def checksum(*arrays: np.ndarray) -> int:
    """A CRC of training data, by which a resumed run knows that it is the same."""
    crc = 0
    for array in arrays:
        crc = zlib.crc32(np.ascontiguousarray(array).ravel().data, crc)
    return crc


def distinct_state(model: nn.Module) -> dict[str, Tensor]:
    """The model's state, with a shared parameter under its first name only."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(value), (name, value.detach()))
    return dict(first_names.values())


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dictionaries as one, with dotted keys."""
    flat = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def write_json(path: Path, value: Any) -> None:
    with atomic_file(path) as draft:
        draft.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


@contextmanager
def reading_json(path: Path) -> Iterator[Any]:
    """Yield the file's content. Whatever shows inside the block that it has the wrong shape is blamed on the file."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    try:
        yield content
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or from a newer release: {error!r}") from None


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with atomic_file(path) as draft:
        try:
            save_file({name: value.cpu().contiguous() for name, value in tensors.items()}, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from None
        draft.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private to their owner


def _restore(tensors: Mapping[str, Tensor], path: Path) -> dict[str, str]:
    """Copy a file's tensors into `tensors`, one at a time, and return its metadata."""
    try:
        with safe_open(path, framework="pt") as stored:
            for name, target in tensors.items():
                value = stored.get_tensor(name)
                if value.shape != target.shape:
                    raise ValueError(f"{path} does not fit its run: {name} is {value.shape}, not {target.shape}")
                target.copy_(value)
            return stored.metadata()
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
